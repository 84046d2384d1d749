"""The Triton kernels against their plain twins: on a GPU if there is one, otherwise in Triton's interpreter."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import VARIANTS, finish, random_model, spawn

import model as plain
from nanopause import source
from nanopause.data.tokenizer import get_tokenizer
from nanopause.decode import Decoder, Sampling
from nanopause.decode.sampling import draw

pytest.importorskip("triton", None if torch.cuda.is_available() else "3.8")  # 3.6's interpreter fails on new numpy
from nanopause.decode import fused

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def small(**keys):
    return random_model(**dict(n_layer=2, n_head=2, n_kv_head=1) | keys).requires_grad_(False).to(DEVICE)


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    monkeypatch.setattr(fused, "PROGRAMS", 4)  # the interpreter runs them one after another


@pytest.mark.parametrize(
    ("keys", "batch", "capacity"),
    [
        (VARIANTS["control"] | dict(qk_norm=False, rope_fraction=0), 1, 1),
        (VARIANTS["pause"] | dict(d_model=72, d_ffn=50, head_dim=24, seq_len=200, window=70), 1, 333),
        (VARIANTS["pause"] | dict(n_head=6, n_kv_head=2, seq_len=100), 3, 45),
        (VARIANTS["shared"] | dict(n_head=9, window=1), 2, 40),
        (VARIANTS["split"], 2, 40),
        (VARIANTS["token"], 33, 9),
    ],
)
def test_each_block_equals_its_twin(keys, batch, capacity):
    assert fused.kernel_error(small(**keys), batch, capacity, torch.float32) < 2e-5


@pytest.mark.parametrize("name", ["pause", "shared"])
def test_fused_decoding_equals_plain_past_the_window(name, capsys):
    model, outputs = small(**VARIANTS[name], seq_len=6, window=3), []
    for kernels in (False, True):
        decoder = Decoder(model, get_tokenizer("bytes"), 2, 12, Sampling(7, temperature=2.0, top_p=0.8), fast=False)
        if kernels:
            twin, decoder.draw = fused.checked_model(model, 2, 12), fused.checked_draw(draw, 257, DEVICE)
            decoder.speed_up = partial(setattr, decoder, "forward", decoder.forward_of(twin))
        decoder.prefill([[256], [256, 1, 2, 3]])
        outputs.append(list(decoder.steps()))
    assert capsys.readouterr().err == "" and decoder.draw is fused.draw
    assert decoder.forward.args[0].blocks[0].forward.func is fused.fused_block
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.95])
def test_the_draw_equals_its_twin(top_p):
    scores, noise = 3 * torch.randn(2, 3, 9000, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    scores[:, ::3] = -torch.inf
    assert torch.equal(fused.draw(scores, scores + noise, top_p), draw(scores, scores + noise, top_p))


def clamped(self, x):
    return self.down((F.silu(self.gate(x)) * self.up(x)).clamp(max=1e4))


@pytest.mark.parametrize("edit", ["method", "instance", "subclass", "hook", "source", "kernel"])
def test_an_edit_is_never_bypassed_however_rarely_it_matters(monkeypatch, capsys, edit):
    model = small(**VARIANTS["pause"], n_layer=1)
    ffn = model.blocks[0].ffn
    if edit == "method":
        monkeypatch.setattr(plain.FeedForward, "forward", clamped)
    elif edit == "instance":
        ffn.forward = lambda x: clamped(ffn, x)
    elif edit == "subclass":
        ffn.__class__ = type("Mine", (plain.FeedForward,), {"forward": clamped})
    elif edit == "hook":
        ffn.up.register_forward_hook(lambda module, inputs, output: output.clamp(max=1e4))
    elif edit == "source":
        monkeypatch.setattr(source, "STOCK", "another")
    else:
        monkeypatch.setattr(fused, "add_product", lambda residual, layer, x: residual + 1.001 * layer(x))
    assert fused.checked_model(model, 1, 40) is None
    assert "not the fused ones" in capsys.readouterr().err


def test_the_kernels_compile_for_hopper_and_fit_its_shared_memory():
    out, _ = finish(spawn("tests/compile_for_gpu.py", 90, 1, env=os.environ | {"TRITON_INTERPRET": "0"}))
    kernels = [line.split() for line in out.splitlines()]
    assert {name.removesuffix("_kernel") for name, _ in kernels} == {
        "qkv",
        "attention",
        "merge",
        "linear",
        "mix",
        "draw",
    }
    assert max(int(size) for _, size in kernels) <= 227 * 1024
