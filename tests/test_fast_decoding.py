"""The quick decode step against the full forward: compiled, packed, quantised, reused and captured."""

import copy
import gc
from types import SimpleNamespace

import emulation
import pytest
import torch
from helpers import VARIANTS, random_model, save_model
from torch._dynamo.testing import CompileCounterWithBackend

from nanopause.data.tokenizer import get_tokenizer
from nanopause.decode import Decoder, Sampling, decoder, generation, replay, stepper, thin
from nanopause.devices import fusion
from nanopause.train_kernels import Keys, Span, attention
from sample import generate, load

BYTES = get_tokenizer("bytes")
WIDE = dict(d_model=64, head_dim=16, n_layer=2)  # so that there are matrices large enough to pack
PROMPTS = ["", "a prompt that is longer than the seq_len of 32 tokens"]
has_fbgemm = pytest.mark.skipif(not thin.has_fbgemm(), reason="this torch or processor has no FBGEMM")


@pytest.fixture(autouse=True)
def always_pack(monkeypatch):
    monkeypatch.setattr(decoder, "WORTH_PACKING", 0)
    monkeypatch.setattr(decoder, "REPAYS_PACKING", 0)


@pytest.fixture
def compilations(monkeypatch):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(stepper.call, backend=counter, fullgraph=True, dynamic=False)
    monkeypatch.setattr(stepper, "compiled_call", lambda on_gpu: compiled)
    monkeypatch.setattr(decoder, "compiler_works", lambda device: True)
    with torch._dynamo.config.patch(recompile_limit=256):
        yield counter


@torch.no_grad()
def worst_error(model, samples):
    errors = []
    for sample in samples:
        tokens = torch.tensor([[256, *sample.prompt.encode(), *sample.tokens]])
        expected = model(tokens[:, :-1])[0].log_softmax(1).gather(1, tokens[0, 1:, None])[-len(sample.tokens) :, 0]
        errors.append((expected - torch.tensor(sample.logprobs)).abs().max().item())
    return max(errors)


def in_fp16(model):
    """So that packing changes no weight."""
    return model.half().float()


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_the_compiled_step_is_the_forward_and_no_position_prompt_or_setting_compiles_it_again(compilations, variant):
    model = in_fp16(random_model(**WIDE | variant))
    assert worst_error(model, generate(model, BYTES, ["a", "bc"], compile=True, max_new_tokens=3)) < 1e-4
    graphs = compilations.frame_count
    for prompts, keys in ((PROMPTS, dict(top_p=0.9)), (["ab", ""], dict(top_k=9, temperature=3.0))):
        assert worst_error(model, generate(model, BYTES, prompts, compile=True, max_new_tokens=40, **keys)) < 1e-4
    assert 0 < graphs == compilations.frame_count


def test_inductors_step_is_the_forward_and_is_replayed_unless_its_kernels_escape_the_recording(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(replay, "REACH", 9)
    model = in_fp16(random_model(**WIDE | VARIANTS["pause"] | dict(n_layer=1, full_every=1)))
    for prompts, replays in ((PROMPTS, True), (["a", "bc"], True), (PROMPTS, False)):
        if not replays:
            monkeypatch.setattr(replay, "RECORDING", SimpleNamespace(get=lambda: None, set=id, reset=id))
        assert worst_error(model, generate(model, BYTES, prompts, compile=True, max_new_tokens=40)) < 1e-4
        assert generation.IDLE[model].forward.works == replays


@pytest.mark.parametrize("keeps_offsets", {False, fusion.KEEPS_OFFSETS})
def test_the_compiler_stores_the_second_stream_and_not_the_first(monkeypatch, keeps_offsets):
    monkeypatch.setattr(fusion, "KEEPS_OFFSETS", keeps_offsets)
    x = torch.arange(4.0).view(2, 2)
    assert torch.compile(lambda x: fusion.stored((x @ x)[1:]) * 2)(x).tolist() == [[12, 22]]


@pytest.mark.parametrize("fault", [lambda q, *_: q, lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_a_compiled_step_that_differs_from_the_plain_one_is_left_out(compilations, monkeypatch, capsys, fault):
    monkeypatch.setattr(stepper, "thin_attention", fault)
    model = in_fp16(random_model(**WIDE | VARIANTS["pause"]))
    for _ in range(2):
        assert worst_error(model, generate(model, BYTES, PROMPTS, compile=True, max_new_tokens=9)) < 1e-4
    assert capsys.readouterr().err.count("decoding without compiling") == 1


@pytest.mark.parametrize("edit", ["branch", "selection", "list", "hook"])
def test_python_that_a_replay_would_skip_still_runs(compilations, edit):
    model, seen = in_fp16(random_model(**WIDE)), []
    embed, rare = model.embed.forward, torch.arange(257) % 8 == 5
    edits = dict(
        branch=lambda x, tokens: 2 * x if rare[tokens].any() else x,
        selection=lambda x, tokens: x * (1 + len(tokens[rare[tokens]])),
        list=lambda x, tokens: x * (1 + rare[tokens].tolist()[0][0]),
    )
    if edit == "hook":
        model.embed.register_forward_hook(lambda *_: seen.append(1))
    else:
        model.embed.forward = lambda tokens: torch.cat([edits[edit](embed(t), t) for t in tokens.split(1, 1)], 1)
    (sample,) = generate(model, BYTES, "", compile=True, max_new_tokens=60, temperature=2.0)
    assert len(seen) == len(sample.tokens) if edit == "hook" else rare[sample.tokens[3:]].any()
    assert worst_error(model, [sample]) < 1e-4


def test_a_short_sample_never_waits_for_the_compiler_and_a_long_one_only_after_its_first_token(
    compilations, monkeypatch
):
    model = random_model(**WIDE)
    monkeypatch.setitem(decoder.REPAYS_COMPILING, "cpu", 2 * 20)
    generate(model, BYTES, "a", max_new_tokens=12, temperature=0)
    steps = generation.stream(model, BYTES, [generation.Sample("a")], Sampling(12, temperature=0))
    next(steps)
    assert compilations.frame_count == 0
    next(steps)
    assert compilations.frame_count > 0


@has_fbgemm
def test_packing_leaves_the_model_alone_is_reused_and_sees_any_change(monkeypatch):
    model, packed, pack = random_model(**WIDE), [], thin.fbgemm_fp16
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(thin, "fbgemm_fp16", lambda weight: packed.append(1) or pack(weight))
    assert 1e-4 < worst_error(model, generate(model, BYTES, "a", max_new_tokens=20)) < 0.02
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and model.blocks[0].ffn.up.matmul is thin.linear

    first, count = generation.IDLE[model], len(packed)
    model.blocks[1].ffn.down.weight.data[[0, 1]] = 3 * model.blocks[1].ffn.down.weight.data[[1, 0]]
    model.blocks[0].ffn.up.weight = torch.nn.Parameter(torch.randn(64, 64))
    assert worst_error(model, generate(model, BYTES, PROMPTS, max_new_tokens=20)) < 0.02
    assert generation.IDLE[model] is first and len(packed) == count + 2
    kept = len(generation.IDLE)
    del model, first
    gc.collect()
    assert len(generation.IDLE) < kept


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_that_16_bits_cannot_hold_are_not_packed(scale):
    model = in_fp16(random_model(**WIDE))
    model.blocks[0].ffn.up.weight.data *= scale
    model.blocks[0].ffn.down.weight.data /= scale
    assert worst_error(model, generate(model, BYTES, "a", max_new_tokens=9)) < 1e-4


@has_fbgemm
def test_fp32_by_name_is_never_packed(tmp_path):
    folder = save_model(random_model(**WIDE), tmp_path)
    for precision in ("auto", "fp32"):
        model, _ = load(folder, "cpu", precision)
        assert (worst_error(model, generate(model, BYTES, "a", max_new_tokens=20)) < 1e-4) == (precision == "fp32")


def test_the_copies_follow_the_batch(compilations):
    model = in_fp16(random_model(**WIDE | VARIANTS["pause"]))
    for prompts, width in ((PROMPTS * 2, 32 if thin.AVX512 else 16), (PROMPTS, 1)):
        assert worst_error(model, generate(model, BYTES, prompts, compile=True, max_new_tokens=9)) < 1e-4
        assert generation.IDLE[model].copies.made["blocks.0.attn.q"][1].parts[0].size(-1) == width


@pytest.mark.parametrize(("streams", "group", "head_dim"), [(1, 1, 64), (2, 3, 64), (2, 2, 32), (1, 2, 96), (2, 7, 24)])
@pytest.mark.parametrize("length", [1, 64, 130])
def test_thin_attention_is_the_plain_one(streams, group, head_dim, length):
    torch.manual_seed(length)
    q, (k, v) = torch.randn(streams, 2, 1, 2 * group, head_dim), torch.randn(2, 2, length, 2, head_dim)
    keys = [Keys(k, v, 100, torch.randperm(length))]
    span = Span(torch.tensor([length - 1]), torch.tensor([[0], [length // 2]]))
    torch.testing.assert_close(thin.thin_attention(q, keys, span), attention(q, keys, span))


def test_int8_is_near(compilations):
    model = random_model(**WIDE | VARIANTS["pause"])
    assert 1e-3 < worst_error(model, generate(model, BYTES, PROMPTS, quantize="int8", max_new_tokens=30)) < 0.2


def test_without_fbgemm_the_plain_product_serves(monkeypatch):
    monkeypatch.setattr(thin, "has_fbgemm", lambda: False)
    model = random_model(**WIDE)
    assert worst_error(model, generate(model, BYTES, PROMPTS, max_new_tokens=9)) < 1e-4


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 6, 8, 9, 11, 16])
@pytest.mark.parametrize(("size", "width"), [(96, 40), (97, 128), (99, 32), (21, 2304), (9, 1100), (33, 131)])
def test_the_smaller_copies_take_any_shape_and_int8_any_scale(rows, size, width):
    torch.manual_seed(rows)
    weight, x = torch.randn(size, width), torch.randn(rows, 1, width)
    x *= min(1, 128 / width)  # so that long sums round no more than short ones
    torch.testing.assert_close(thin.Fp16(weight, rows >= 8)(x), x @ weight.half().float().T, atol=1e-4, rtol=0)
    weight[:, 3] *= 1000
    x[..., 3] /= 1000
    assert (thin.Int8(weight, rows >= 8)(x) - x @ weight.T).norm() < 0.01 * (x @ weight.T).norm()


@pytest.mark.parametrize("keys", [dict(window=500, seq_len=500), {}], ids=["whole", "wrapped"])
def test_a_conversation_computes_only_what_is_new_and_survives_a_changed_past(keys):
    model, lengths = random_model(**VARIANTS["pause"] | keys), []
    talker = Decoder(model, BYTES, 1, 1, Sampling(6, temperature=0), exact=True)
    model.embed.register_forward_hook(lambda module, inputs, output: lengths.append(inputs[0].size(1)))
    history = [256, 1, 2]
    for turn in range(4):
        if turn == 3:
            history[-12] = (history[-12] + 1) % 256
        lengths.clear()
        talker.extend(history)
        computed, steps = sum(lengths), list(talker.steps())
        answer = [tokens[0] for tokens, _ in steps]
        expected = model(torch.tensor([history + answer[:-1]]))[0, -6:].log_softmax(1).amax(1)
        assert [logprobs[0] for _, logprobs in steps] == pytest.approx(expected.tolist(), abs=1e-4)
        assert computed == [2, 3, 3, 11 if keys else len(history) - 1][turn]
        history = history + answer + [7, 8, 9]


class Captures(Decoder):
    def speed_up(self):
        self.capture_fastest(self.model)


def test_one_graph_serves_every_prompt_and_capturing_leaves_no_trace(monkeypatch):
    emulation.install_graphs(monkeypatch)
    model, graphs = random_model(**VARIANTS["all"]).requires_grad_(False), set()
    fast, plain = (kind(model, BYTES, 2, 100, Sampling(40, top_k=20), exact=True) for kind in (Captures, Decoder))
    for prompts in ([[256], [256, 1, 2]], [[256] + [5] * 40] * 2):
        for each in (fast, plain):
            each.prefill(prompts)
        torch.testing.assert_close(list(fast.steps()), list(plain.steps()), atol=1e-4, rtol=0)
        graphs.add(fast.graph)
    assert len(graphs) == 1 and fast.graph


def test_a_capture_that_fails_restores_the_stream_and_decodes_on(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    current, model = emulation.install_graphs(monkeypatch), random_model()
    monkeypatch.setattr(emulation.Graph, "__torch_dispatch__", fail)
    fast, plain = (kind(model, BYTES, 1, 20, Sampling(9), exact=True) for kind in (Captures, Decoder))
    for each in (fast, plain):
        each.prefill([[256, 1]])
    assert list(fast.steps()) == list(plain.steps()) and "without a CUDA graph" in capsys.readouterr().err
    assert current[-1] is torch.cuda.current_stream()
