import os
import random
from functools import partial

import emulation
import pytest
import torch
import torch.nn.functional as F
from helpers import SHAPE, VARIANTS, random_model
from torch._dynamo.testing import CompileCounterWithBackend

import train_kernels
from model import Config
from nanopause.data.loader import Rows, validation_rows
from nanopause.data.text import text_dataset
from nanopause.data.tokenizer import get_tokenizer
from nanopause.decode.thin import aligned
from nanopause.devices import batches, device, fast_path, kernel_checks
from nanopause.devices.batches import on_device
from nanopause.devices.fast_path import DeviceSettings, FastPath
from nanopause.devices.kernel_checks import attention_error, choose_attention, choose_matmul, relative_error
from nanopause.devices.precisions import Plain
from nanopause.devices.step_weights import StepMatmul
from nanopause.errors import UserError
from nanopause.runs.start import switched
from train_kernels import chunked_mean, in_chunks, linear

CPU = torch.device("cpu")
FP32 = CPU, torch.float32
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
    return on_device(Rows(rows[:, :-1].numpy(), rows[:, 1:].numpy().copy(), rows[:, :-1].numpy() == 0), CPU)


def gradient(model, inputs):
    return torch.cat([g.flatten() for g in torch.autograd.grad(model(*inputs), list(model.parameters()))])


def is_banded(q, k, v, window):
    return train_kernels.fastest_way(q, [train_kernels.Keys(k, v, window)]).func is train_kernels.banded_attention


def compile_with(monkeypatch, backend):
    compile = torch.compile
    monkeypatch.setattr(fast_path, "compiler_works", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda f, **keys: compile(f, backend=backend, fullgraph=True, dynamic=False))


def applied(keys, recompute=False, **settings):
    model = random_model(**keys)
    return FastPath(DeviceSettings("cpu", **settings), model.config).apply(model, recompute)


@pytest.mark.parametrize("backend", ["fa4", "varlen"])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_flash_back_ends_give_the_references_gradients(flash, backend, variant):
    model, reference = applied(variant, attention=backend), applied(variant, attention="sdpa")
    assert model.blocks[0].attn.attend.__self__.attention == backend
    for documents in (0, 7, 66):
        assert relative_error(gradient(model, batch(documents)), gradient(reference, batch(documents))) < 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_banded_attention_is_the_definition(seed):
    rng = random.Random(seed)
    length, window = rng.choice([(64, 1), (64, 2), (64, 32), (96, 33), (96, 34), (160, 65), (128, 64)])
    streams, rows, group = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 3])
    opens = torch.rand(rows, length, generator=torch.Generator().manual_seed(seed)) < rng.choice([0, 0.03, 0.5])
    shapes = [(streams, rows, length, 2 * group, 8), *[(rows, length, 2, 8)] * 2]

    def through(attend, q, k, v):
        assert is_banded(q, k, v, window)
        return attend(q, [train_kernels.Keys(k, v, window)], batches.documents(opens, CPU))

    both = [partial(through, attend) for attend in (train_kernels.attention, kernel_checks.plain_attention)]
    assert kernel_checks.worst_error(*both, shapes, *FP32) < 1e-5


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("way", "lengths"), [("grouped_attention", [2, 65, 192, 257]), ("one_dnn_attention", [512, 513, 600])]
)
@torch.no_grad()
def test_a_prompts_attention_is_the_definition(monkeypatch, way, lengths, seed):
    if way == "one_dnn_attention" and not train_kernels.X86:
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(train_kernels, "AVX512", True)
    rng = random.Random(seed)
    length, window, streams, rows = rng.choice(lengths), rng.choice([512, 9999]), *rng.choices([1, 2], k=2)
    torch.manual_seed(seed)
    q, (k, v) = torch.randn(streams, rows, length, 4, 64), torch.randn(2, rows, length, 2, 64)
    keys = [train_kernels.Keys(k, v, window), train_kernels.Keys(v, k, 3)][: rng.choice([1, 2])]
    span = batches.documents(torch.rand(rows, length) < rng.choice([0, 0.02]), CPU)
    assert train_kernels.fastest_way(q.unflatten(3, (2, 2)), keys).keywords["attend"].__name__ == way
    assert relative_error(train_kernels.attention(q, keys, span), kernel_checks.plain_attention(q, keys, span)) < 1e-5


def test_a_mask_is_shared_only_by_layers_that_read_alike():
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 2, 20, 4, 8), torch.randn(2, 2, 20, 2, 8)
    rows = train_kernels.Span.of_rows(torch.zeros(2, 20, dtype=torch.long))
    cut = rows._replace(document_start=rows.document_start + 9 * (rows.position >= 9))
    for span, window in [(rows, 3), (rows, 7), (cut, 7)] * 2:
        keys = [train_kernels.Keys(k, v, window)]
        torch.testing.assert_close(train_kernels.attention(q, keys, span), kernel_checks.plain_attention(q, keys, span))
    assert len(rows.masks) == 3


BANDED = [(64, 8), (128, 64), (96, 64), (256, 1000), (320, 130), (288, 130)]
IN_BLOCKS = [(33, 8), (600, 300), (544, 999)]


@pytest.mark.parametrize(("length", "window"), BANDED + IN_BLOCKS)
@pytest.mark.parametrize("size", [1, 30])
def test_explicit_attention_in_bf16_does_not_round_its_scores(length, window, size):
    """Models without QK-norm have large scores, of which bf16 would keep too little for a softmax."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 2, length, 4, 8).bfloat16(), torch.randn(2, 2, length, 2, 8).bfloat16()
    k, span = k + size, batches.documents(torch.rand(2, length) < 0.03, CPU)
    assert is_banded(q, k, v, window) == ((length, window) in BANDED)
    results = []
    for attend, dtype in [(train_kernels.attention, torch.bfloat16), (kernel_checks.plain_attention, torch.float32)]:
        ours = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        out = attend(ours[0], [train_kernels.Keys(*ours[1:], window)], span)
        results.append([out, *torch.autograd.grad(out, ours[1:], q.to(dtype))])
    for ours, right in zip(*results, strict=True):
        assert (ours - right).norm() < 0.01 * right.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_training_in_bf16_keeps_no_scores_of_a_long_reach():
    q, k = torch.randn(1, 1, 512, 2, 8).bfloat16().requires_grad_(), torch.randn(1, 512, 1, 8).bfloat16()
    span, kept = batches.documents(torch.zeros(1, 512, dtype=torch.bool), CPU), []

    def keep(x):
        kept.append(x.nbytes)
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        train_kernels.attention(q, [train_kernels.Keys(k, k, 512)], span)
    assert 0 < sum(kept) < 512 * 512 * 2


@pytest.mark.parametrize("seed", range(8))
def test_a_chunk_reads_the_keys_before_its_own(seed):
    rng = random.Random(seed)
    length, earlier, window = rng.choice([2, 32, 150, 290]), rng.choice([1, 32, 170]), rng.choice([1, 16, 140, 999])
    torch.manual_seed(seed)
    q, (k, v) = torch.randn(2, 2, earlier + length, 4, 8), torch.randn(2, 2, earlier + length, 2, 8)
    span, keys = batches.documents(torch.rand(2, earlier + length) < 0.01, CPU), [train_kernels.Keys(k, v, window)]
    chunk = train_kernels.Span(span.position[earlier:], span.document_start[:, earlier:])
    expected = kernel_checks.plain_attention(q, keys, span)[:, :, earlier:]
    torch.testing.assert_close(train_kernels.attention(q[:, :, earlier:], keys, chunk), expected)


def test_auto_takes_the_fastest_back_end_that_is_right(flash, monkeypatch, capsys):
    assert choose_attention("auto", Config(**SHAPE), *FP32) == "fa4"
    emulation.install_fa4(monkeypatch, off_by=1)
    assert choose_attention("auto", Config(**SHAPE), *FP32) == "varlen"
    assert "not fa4" in capsys.readouterr().err
    with pytest.raises(UserError, match="attention=fa4 does not work here"):
        choose_attention("fa4", Config(**SHAPE), *FP32)


@pytest.mark.parametrize("wrong_for", ["one stream", "many documents", "sdpa"])
def test_the_check_meets_each_kernel_that_training_will(flash, monkeypatch, wrong_for):
    def attention(q, sources, span, backend):
        wrong = {"one stream": len(q) == 1, "many documents": len(span.starts) > 257, "sdpa": backend == "sdpa"}
        return train_kernels.attention(q, sources, span, backend) * (1.1 if wrong[wrong_for] else 1)

    monkeypatch.setattr(kernel_checks, "attention", attention)
    assert attention_error("sdpa", Config(**SHAPE | dict(n_head=2)), *FP32) > 0.05


def test_a_back_end_that_fails_at_launch_is_passed_over():
    assert choose_attention("auto", Config(**SHAPE), *FP32) == "sdpa"


@pytest.mark.parametrize(("backend", "name"), [("fa4", "pause"), ("varlen", "all"), ("sdpa", "shared")])
def test_blocks_compile_whole_and_once_whatever_the_documents(flash, monkeypatch, backend, name):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compile_with(monkeypatch, counter)
    keys = VARIANTS[name] | dict(n_layer=4, full_every=4)
    model, eager = applied(keys, name == "pause", attention=backend, compile=True), applied(keys, attention="sdpa")
    for documents in (3, 0, 1, 30, 66):
        inputs = batch(documents)
        assert relative_error(gradient(model, inputs), gradient(eager, inputs)) < 1e-4
        with torch.no_grad():
            model(*inputs)
        assert counter.frame_count == 8  # sliding block, last block, norm and loss, in training and in evaluation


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
    compile_with(monkeypatch, "aot_eager")
    keys = VARIANTS["pause"] | WIDE | dict(n_layer=1)
    compiled, eager = (applied(keys, precision=precision, compile=on) for on in (True, False))
    assert relative_error(gradient(compiled, batch(4)), gradient(eager, batch(4))) < 0.2


def test_low_precision_that_is_wrong_is_refused(monkeypatch):
    monkeypatch.setattr(kernel_checks, "matmul_in", lambda *_, **__: lambda x, w: 1.2 * linear(x, w))
    with pytest.raises(UserError, match=r"off by 20.0%.*--precision=bf16"):
        choose_matmul("mxfp8", Config(**SHAPE | WIDE), CPU)


@pytest.mark.parametrize(("capability", "instead"), [((9, 0), "fp8"), ((8, 0), "bf16")])
def test_a_gpu_without_mxfp8_names_the_flag_to_use(monkeypatch, capability, instead):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    with pytest.raises(UserError, match=f"a GPU has no mxfp8: use --precision={instead}"):
        choose_matmul("mxfp8", Config(), torch.device("cuda"))


def test_mfu_is_shown_for_known_devices_only(monkeypatch):
    for name, expected in (("NVIDIA H200", 0.5), ("NVIDIA H200 NVL", 494.5 / 835), ("NVIDIA H2000", None)):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device, name=name: name)
        assert device.mfu(494.5e12, torch.device("cuda")) == pytest.approx(expected)


def test_the_chunked_loss_equals_cross_entropy_for_any_head_and_keeps_no_logits():
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 150, 4, requires_grad=True), torch.randn(14_001, 4, requires_grad=True)
    one, other, unused = (torch.ones((), requires_grad=True) for _ in range(3))
    targets, inputs = torch.randint(-1, len(weight), (2, 150)), (hidden, weight, one, other)

    def losses(hidden, targets):
        return F.cross_entropy(linear(hidden, weight) * (one + other), targets, reduction="none", ignore_index=-1)

    assert len(list(in_chunks(hidden, targets, len(weight)))) == 2
    found = chunked_mean(losses, hidden, targets, [weight, one, other, unused], len(weight))
    expected = F.cross_entropy(((one + other) * hidden @ weight.T).mT, targets, ignore_index=-1)
    kept = [x for x in found.grad_fn.next_functions[0][0].saved_tensors if x is not None]
    assert sum(x.numel() for x in kept) == sum(x.numel() for x in inputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, inputs) for x in (found, expected)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("rows", [0, 1, 2, 4, 5, 70])
@pytest.mark.parametrize("width", [256, 257])
def test_every_cpu_path_of_linear(rows, width):
    x, weight = torch.randn(1, rows, 256)[..., ::2].requires_grad_(), torch.randn(width, 128, requires_grad=True)
    with torch.no_grad():
        torch.testing.assert_close(linear(x, weight), x @ weight.T, atol=1e-4, rtol=0)
    found, expected = (torch.autograd.grad(y.square().sum(), (x, weight)) for y in (linear(x, weight), x @ weight.T))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-4)


def test_the_switch_draws_on_the_device_and_nothing_on_the_host(monkeypatch):
    model, drawn, normal = random_model(), set(), torch.nn.init.normal_
    monkeypatch.setattr(
        torch.nn.init, "normal_", lambda tensor, **k: drawn.add(tensor.device.type) or normal(tensor, **k)
    )
    with pytest.warns(UserWarning, match="meta"):
        assert switched(model, True, 0, torch.device("meta")).config.free_pause
    assert drawn == {"meta"}


def test_flash_attention_keeps_its_compiled_kernels(monkeypatch):
    monkeypatch.delenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", raising=False)
    choose_attention("auto", Config(**SHAPE), *FP32)
    assert os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] == "1"


def test_padding_is_no_document_when_end_of_text_is_id_0(tmp_path, bpe):
    (tmp_path / "a.txt").write_text("the cat")
    with text_dataset(tmp_path / "a.txt", get_tokenizer(str(bpe)), "utf-8") as data:
        rows = validation_rows(data, 16, len(data.val) - 1, 0, 2)
        assert data.tokenizer.eot == 0 and on_device(rows, CPU)[2].starts.tolist() == [0, 16, 32]


@pytest.mark.parametrize("size", [5, 16, 277])
def test_a_head_of_any_size_goes_through_aligned_products(size):
    x, weight = torch.randn(2, 3, 8), torch.randn(size, 8)
    torch.testing.assert_close(aligned(x, weight), x @ weight.T)
    assert relative_error(StepMatmul(None, Plain(), Plain().copies, 128)(x, weight), x @ weight.T) < 0.01
