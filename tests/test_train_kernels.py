import emulation
import pytest
import torch
import torch.nn.functional as F
from helpers import SHAPE, VARIANTS, random_model
from torch._dynamo.testing import CompileCounterWithBackend

from model import Config
from nanopause.devices import hardware
from nanopause.devices.hardware import Hardware, Runtime, choose_attention, choose_matmul, relative_error
from nanopause.errors import UserError
from train_kernels import HeadLoss, as_batch, in_chunks, linear

CPU, LIKE = torch.device("cpu"), torch.empty(0)
WIDE = dict(head_dim=16)  # every width divides by 32


@pytest.fixture
def flash(monkeypatch):
    emulation.install_fa4(monkeypatch)
    library = emulation.install_varlen()
    yield
    library._destroy()


def batch(documents, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(1, 257, (2, 33), generator=generator)
    rows.view(-1)[torch.randperm(66, generator=generator)[:documents]] = 0
    return as_batch(rows[:, :-1], rows[:, 1:].contiguous(), rows[:, :-1] == 0, CPU)


def gradient(model, inputs):
    return torch.cat([g.flatten() for g in torch.autograd.grad(model(*inputs), list(model.parameters()))])


def applied(keys, recompute=False, **settings):
    model = random_model(**keys)
    return Runtime(Hardware("cpu", **settings), model.config).apply(model, recompute)


@pytest.mark.parametrize("backend", ["fa4", "varlen"])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_flash_back_ends_give_the_references_gradients(flash, backend, variant):
    model, reference = applied(variant, attention=backend), applied(variant, attention="sdpa")
    assert model.blocks[0].attn.backend == backend
    for documents in (0, 7, 66):
        assert relative_error(gradient(model, batch(documents)), gradient(reference, batch(documents))) < 1e-4


def test_auto_takes_the_fastest_back_end_that_is_right(flash, monkeypatch, capsys):
    assert choose_attention("auto", Config(), LIKE) == "fa4"
    emulation.install_fa4(monkeypatch, off_by=1)
    assert choose_attention("auto", Config(), LIKE) == "varlen"
    assert "not fa4" in capsys.readouterr().err
    with pytest.raises(UserError, match="attention=fa4 does not work here"):
        choose_attention("fa4", Config(), LIKE)


def test_a_back_end_that_fails_at_launch_is_passed_over():
    assert choose_attention("auto", Config(), LIKE) == "sdpa"


@pytest.mark.parametrize(("backend", "name"), [("fa4", "pause"), ("varlen", "all"), ("sdpa", "shared")])
def test_blocks_compile_whole_and_once_whatever_the_documents(flash, monkeypatch, backend, name):
    torch._dynamo.reset()
    counter, compile = CompileCounterWithBackend("aot_eager"), torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda self, **keys: compile(self, backend=counter, **keys))
    keys = VARIANTS[name] | dict(n_layer=4, full_every=4)
    model, eager = applied(keys, name == "pause", attention=backend, compile=True), applied(keys, attention="sdpa")
    for documents in (3, 0, 1, 30, 66):
        inputs = batch(documents)
        assert relative_error(gradient(model, inputs), gradient(eager, inputs)) < 1e-4
        with torch.no_grad():
            model.loss.each(model.predict(inputs[0], inputs[2]), model.head_weight, inputs[1])
        assert counter.frame_count == 6  # sliding block, last block and loss, in training and in evaluation


def test_inductor_equals_eager(flash):
    torch._dynamo.reset()
    keys = VARIANTS["shared"] | dict(n_layer=1)
    model, eager = applied(keys, attention="fa4", compile=True), applied(keys, attention="sdpa")
    for documents in (5, 12):
        assert relative_error(gradient(model, batch(documents)), gradient(eager, batch(documents))) < 1e-4


def test_recomputation_changes_no_gradient_and_keeps_less():
    gradients, kept = [], []
    for recompute in (False, True):
        model, sizes = applied(VARIANTS["pause"], recompute), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.nbytes) or x, lambda x: x):
            gradients.append(gradient(model, batch(4)))
        kept.append(sum(sizes))
    assert torch.equal(*gradients) and kept[1] < kept[0] / 4


@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
def test_low_precision_is_near_bf16_in_training_and_is_bf16_in_evaluation(precision):
    low, bf16 = (applied(VARIANTS["shared"] | WIDE, precision=name) for name in (precision, "bf16"))
    assert 0.02 < relative_error(gradient(low, batch(4)), gradient(bf16, batch(4))) < 0.4
    torch.testing.assert_close(low.state_dict(), bf16.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(low(batch(4)[0]), bf16(batch(4)[0]))


@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
def test_low_precision_compiles_without_a_break(monkeypatch, precision):
    compile = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda self, **keys: compile(self, backend="aot_eager", **keys))
    keys = VARIANTS["pause"] | WIDE | dict(n_layer=1)
    compiled, eager = (applied(keys, precision=precision, compile=on) for on in (True, False))
    assert relative_error(gradient(compiled, batch(4)), gradient(eager, batch(4))) < 0.2


def test_low_precision_that_is_wrong_is_refused(monkeypatch):
    monkeypatch.setattr(hardware, "low_precision_linear", lambda *_, **__: lambda x, w: 1.2 * linear(x, w))
    with pytest.raises(UserError, match=r"off by 20.0%.*--precision=bf16"):
        choose_matmul("mxfp8", Config(**SHAPE | WIDE), LIKE)


@pytest.mark.parametrize(("capability", "instead"), [((9, 0), "fp8"), ((8, 0), "bf16")])
def test_a_gpu_without_mxfp8_names_the_flag_to_use(monkeypatch, capability, instead):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    like = type("OnGpu", (), dict(is_cuda=True, device=torch.device("cuda")))
    with pytest.raises(UserError, match=f"a GPU has no mxfp8: use --precision={instead}"):
        choose_matmul("mxfp8", Config(), like)


def test_mfu_is_shown_for_known_devices_only(monkeypatch):
    for name, expected in (("NVIDIA H200", 0.5), ("NVIDIA H200 NVL", 494.5 / 835), ("NVIDIA H2000", None)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device, name=name: name)
        assert hardware.mfu(494.5e12, torch.device("cuda")) == pytest.approx(expected)


def test_the_chunked_loss_equals_cross_entropy_and_gives_padding_no_probability():
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 150, 4, requires_grad=True), torch.randn(140_001, 4, requires_grad=True)
    targets = torch.randint(len(weight), (2, 150))
    padded, chunks = in_chunks(hidden, weight, targets)
    assert len(padded) > len(weight) and len(chunks) == 2
    found, expected = HeadLoss().mean(hidden, weight, targets), F.cross_entropy((hidden @ weight.T).mT, targets)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * x, (hidden, weight)) for x in (found, expected)), atol=1e-4, rtol=0
    )
    assert HeadLoss().mean(hidden * 0, weight[:3], targets % 3).item() == pytest.approx(1.0986123)


@pytest.mark.parametrize("rows", [0, 1, 2, 4, 5, 70])
@pytest.mark.parametrize("width", [256, 257])
def test_every_cpu_path_of_linear(rows, width):
    x, weight = torch.randn(1, rows, 256)[..., ::2].requires_grad_(), torch.randn(width, 128, requires_grad=True)
    with torch.no_grad():
        torch.testing.assert_close(linear(x, weight), x @ weight.T, atol=1e-4, rtol=0)
    found, expected = (torch.autograd.grad(y.square().sum(), (x, weight)) for y in (linear(x, weight), x @ weight.T))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-4)
