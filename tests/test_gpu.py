"""These need a CUDA GPU, and are skipped without one."""

import math

import pytest
import torch
from helpers import VARIANTS, random_model, run, run_json, said

from model import Config
from nanopause.data.tokenizer import get_tokenizer
from nanopause.decode.decoder import Decoder, Sampling
from nanopause.devices.kernel_checks import ATTENTION_TOLERANCE, attention_error
from nanopause.runs.log import read_log

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(("backend", "capability"), [("fa4", 9), ("varlen", 8), ("sdpa", 8)])
def test_each_back_end_against_the_reference(backend, capability):
    if torch.cuda.get_device_capability()[0] < capability:
        pytest.skip("this GPU is too old")
    if backend == "fa4":
        pytest.importorskip("flash_attn.cute.interface")
    config = Config(n_head=16, n_kv_head=8, head_dim=96, pause_window=64)
    assert attention_error(backend, config, torch.device("cuda"), torch.bfloat16) < ATTENTION_TOLERANCE


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_one_cuda_graph_serves_every_prompt(variant, capsys):
    model, sampling = random_model(**variant).requires_grad_(False).cuda(), Sampling(50, top_p=0.9)
    fast, plain = (Decoder(model, get_tokenizer("bytes"), 2, 100, sampling, on) for on in (True, False))
    for prompts in ([[256], [256, 1, 2]], [[256] + [5] * 40] * 2):
        for decoder in (fast, plain):
            decoder.prefill(prompts)
        torch.testing.assert_close(list(fast.steps()), list(plain.steps()), atol=1e-3, rtol=0)
    assert fast.graph and "without" not in capsys.readouterr().err


def test_the_1b_trains_through_the_switch_and_samples(tmp_path):
    pytest.importorskip("flash_attn.cute.interface")
    run("prepare", "--out", tmp_path / "data")
    keys = ["--steps=12", "--batch_tokens=16384", "--micro_batch=1", "--eval_tokens=8192", "--precision=bf16"]
    keys += ["--attention=fa4", f"--data={tmp_path / 'data'}", f"--out={tmp_path / 'run'}", "--warmup_steps=4"]
    run("train", "config/paper_1b.py", "config/switch_42.py", "config/token_start.py", *keys)
    assert read_log(tmp_path / "run")[-1]["val_loss"] < math.log(257)
    assert "decoding with" not in said("sample", tmp_path / "run", "--prompt=def ")
    assert run_json("sample", tmp_path / "run", "--max_new_tokens=1")[0]["logprobs"][0] < 0
