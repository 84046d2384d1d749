"""Weights that are cast once a step, and gradients that are added in place."""

import pytest
import torch
import torch.nn.functional as F
from helpers import VARIANTS, finish, random_model, run, tensors, torchrun
from test_train_kernels import WIDE, applied, batch, compile_with
from torch._dynamo.testing import CompileCounterWithBackend

from nanopause.devices import precisions
from nanopause.devices.fast_path import DeviceSettings, FastPath, compile_loss
from nanopause.devices.kernel_checks import relative_error
from nanopause.devices.step_weights import weights_fixed
from nanopause.runs.log import read_log


def gradients(model, fixed=True):
    """Over two micro-batches of unequal weight."""
    model.zero_grad()
    with weights_fixed(model if fixed else torch.nn.Identity()):
        for seed, share in enumerate((0.25, 0.75)):
            (model(*batch(4, seed)) * share).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in expected) < tolerance


@pytest.mark.parametrize("precision", ["bf16", "fp8", "mxfp8"])
@pytest.mark.parametrize("tied", [True, False])
def test_fixed_weights_give_the_gradients_of_casting_each_time(monkeypatch, precision, tied):
    model = applied(VARIANTS["shared"] | WIDE | dict(tie_embeddings=tied), precision=precision)
    for _ in range(2):  # the copies follow the weights
        expected = gradients(model, fixed=False)
        with monkeypatch.context() as patch:
            for kind in (precisions.Plain, precisions.Fp8):
                patch.setattr(kind, "__call__", None)  # nothing is cast on a call
            assert_near(gradients(model), expected, 0.01)
        for p in model.parameters():
            p.data *= 0.7


@pytest.mark.parametrize(("precision", "recompute"), [("bf16", True), ("fp8", False)])
def test_compiled_blocks_add_every_gradient_once(monkeypatch, precision, recompute):
    """Also where a fork makes the same call twice, freezes what comes before a matrix, or hooks a gradient."""
    torch._dynamo.reset()
    compile_with(monkeypatch, "aot_eager_decomp_partition")
    found, hooked = [], []
    for compile in (True, False):
        model = random_model(**VARIANTS["pause"] | WIDE | dict(n_layer=1))
        ffn = model.blocks[0].ffn
        ffn.forward = lambda x, ffn=ffn: ffn.down(ffn.gate(x) + ffn.gate(x))
        for name, p in model.named_parameters():
            p.requires_grad_("norm" not in name and "embed" not in name and "attn.k" not in name)
        model.blocks[0].attn.o.weight.register_hook(lambda grad: hooked.append(grad) or 2 * grad)
        FastPath(DeviceSettings("cpu", precision, compile=compile), model.config).apply(model, recompute)
        found.append(gradients(model, fixed=compile))
    assert_near(*found, 0.05 if precision == "bf16" else 0.3)
    assert len(hooked) == 4


@pytest.mark.parametrize("breaks", [False, True])
def test_a_forks_loss_is_compiled_with_its_gradients_or_else_apart_from_them(breaks):
    """The head is padded, as on a GPU, and the loss has a parameter of its own."""
    torch._dynamo.reset()
    found, counter = [], CompileCounterWithBackend("aot_eager")
    for compile in (True, False):
        model = applied(VARIANTS["pause"] | WIDE | dict(n_layer=1), precision="bf16")
        model.matmul.multiple, model.heat = 128, torch.nn.Parameter(torch.tensor(0.7))

        def losses(prediction, targets, model=model):
            logits = model.logits(prediction).float() * model.heat
            if breaks:
                torch._dynamo.graph_break()
            return F.cross_entropy(logits, targets, reduction="none") + 0.01 * logits.logsumexp(dim=-1) ** 2

        model.losses = losses
        if compile:
            compile_loss(model, backend=counter)
        found.append(gradients(model, fixed=compile))
    assert_near(*found, 0.02)
    assert "heat" in found[0] and (counter.frame_count == 1) != breaks


# train.py, with graphs that are traced and then run op by op, which spares the minute that C++ takes.
TRACED = """
import sys, torch
sys.path.insert(0, ".")
compile = torch.compile
torch.compile = lambda function, **keys: compile(function, backend="aot_eager", dynamic=False)
import train
train.main()
"""


def test_ranks_average_the_gradients_that_are_added_in_place(flags, tmp_path):
    (tmp_path / "traced.py").write_text(TRACED)
    keys = [*flags, "--n_layer=1", "--steps=3", "--pause_start=0", "--head_dim=16", "--precision=bf16"]
    finish(torchrun(2, tmp_path / "traced.py", *keys, "--micro_batch=1", "--compile", f"--out={tmp_path / 'two'}"))
    run("train", *keys, f"--out={tmp_path / 'one'}")
    norms = [[line["grad_norm"] for line in read_log(tmp_path / name)] for name in ("two", "one")]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)
    torch.testing.assert_close(tensors(tmp_path / "two"), tensors(tmp_path / "one"), rtol=0, atol=0.03)


def test_where_adding_in_place_is_wrong_weights_are_cast_each_time(monkeypatch, capsys):
    monkeypatch.setattr(precisions, "addmm_gradient", lambda *_: None)
    model = applied(VARIANTS["pause"] | WIDE, precision="bf16")
    assert "cast for each micro-batch" in capsys.readouterr().err
    assert_near(gradients(model), gradients(model, fixed=False), 1e-9)


@pytest.mark.parametrize("size", [1e-20, 1, 1e10])
def test_fp8_takes_rows_of_any_size_and_rows_of_zeros(size):
    scales = size * torch.logspace(-3, 3, 64)[:, None] * (torch.arange(64) % 7 > 0)[:, None]

    def through(matmul):
        return lambda x, weight: matmul((x * scales).to(x.dtype), weight).float() / scales.clamp(min=size * 1e-3)

    shapes = [(64, 96), (32, 96)]
    product = through(precisions.Fp8())
    x, weight = (torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16() for shape in shapes)
    assert relative_error(product(x, weight), through(torch.nn.functional.linear)(x.float(), weight.float())) < 0.05
