import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import VARIANTS, random_model
from references import Equations

from model import GPT, Config
from nanopause.configurator import fill, read_configs
from nanopause.decode.cache import Cache, prefill
from nanopause.devices.batches import documents
from nanopause.errors import UserError
from nanopause.runs.flops import flops_per_token, format_1_flops_per_token
from nanopause.runs.start import switched
from train import Settings

CPU = torch.device("cpu")
every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


def random_shape(seed, variant):
    rng = random.Random(seed)
    n_kv_head = rng.choice([1, 2, 3])
    n_layer = rng.randint(1, 4) + ("state_layers" in variant)
    return variant | dict(
        n_layer=n_layer,
        state_layers=rng.randint(1, n_layer - 1) if "state_layers" in variant else 0,
        context=rng.choice([0, 0, 12, 300]),
        qkv_bias=rng.random() < 0.3,
        n_kv_head=n_kv_head,
        n_head=n_kv_head * rng.randint(1, 3),
        window=rng.choice([1, 4, 9, 500]),
        full_every=rng.randint(1, 3),
        seq_len=rng.choice([7, 20, 150]),
        rope_fraction=rng.choice([0, 0.25, 0.5, 1]),
        qk_norm=rng.random() < 0.7,
        tie_embeddings=rng.random() < 0.7,
        vocab_size=rng.choice([11, 128]),
    )


@every_variant
@pytest.mark.parametrize("seed", range(6))
def test_loss_and_gradients_equal_both_references(variant, seed):
    model = random_model(seed, **random_shape(seed, variant))
    tokens, targets = torch.randint(model.config.vocab_size, (2, 2, model.config.seq_len))
    loss = model(tokens, targets, documents(tokens == 0, CPU))
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    for form in ("two_passes", "interleaved"):
        expected = F.cross_entropy(Equations(model, tokens, 0).logits(form).mT, targets)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            gradients, torch.autograd.grad(expected, list(model.parameters())), atol=2e-5, rtol=1e-3
        )


@every_variant
def test_no_position_sees_the_future_or_another_document(variant):
    model = random_model(**variant)
    tokens = torch.randint(1, 257, (1, 32))
    tokens[0, 10] = 0
    other = tokens.clone()
    other[0, :10], other[0, 20:] = 7, 9
    one, two = (model(t, span=documents(t == 0, CPU))[0] for t in (tokens, other))
    assert (one != two).any(dim=1).tolist() == [True] * 10 + [False] * 10 + [True] * 12


def test_the_pause_adds_one_tensor_and_leaves_keys_and_values_alone():
    control = random_model()
    pause = switched(control, True, 0, CPU)
    assert pause.state_dict().keys() ^ control.state_dict().keys() == {"predict_embedding"}
    tokens, caches = torch.randint(257, (2, 20)), [Cache(control, 2), Cache(pause, 2)]
    with torch.no_grad():
        assert not torch.allclose(control(tokens, cache=caches[0]), pause(tokens, cache=caches[1]), atol=0.1)
    for (one,), (two,) in zip(caches[0].layers, caches[1].layers, strict=True):
        torch.testing.assert_close((one.k, one.v), (two.k, two.v))


def test_the_token_start_computes_the_same_function_across_the_switch():
    before, tokens = random_model(pause_from_token=True), torch.randint(257, (2, 32))
    after = switched(before, True, 0, CPU)
    assert after.config.free_pause
    torch.testing.assert_close(after(tokens), before(tokens))


@every_variant
@pytest.mark.parametrize("seed", range(5))
@torch.no_grad()
def test_cached_logits_equal_uncached_in_any_chunks_and_past_seq_len(variant, seed):
    model, rng = random_model(seed, **random_shape(seed, variant) | {"seq_len": 16}), random.Random(seed)
    cache = Cache(model, 3)
    for _ in range(2):  # a second call reuses the rings
        rows = [[rng.randrange(11) for _ in range(rng.randint(45, 70))] for _ in range(3)]
        tokens, at = cache.start(rows), rng.randint(0, 30)
        prefill(model, tokens[:, :at], cache)
        chunks = []
        while at < tokens.size(1):
            size = rng.choice([1, 1, 1, 2, 5, 19])
            chunks.append(model(tokens[:, at : at + size], cache=cache))
            at += size
        for row, found in zip(rows, torch.cat(chunks, dim=1), strict=True):
            count = min(len(row), len(found))
            torch.testing.assert_close(found[-count:], model(torch.tensor([row]))[0, -count:], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "slots"), [("control", 42), ("pause", 42), ("split", 42), ("shared", 42), ("window", 42 + 3 * 3)]
)
def test_the_cache_holds_each_layers_window_and_no_more(name, slots):
    cache = Cache(random_model(**VARIANTS[name]), 1)
    cache.advance(10_000)
    assert cache.nbytes() == slots * 2 * 2 * 8 * 4  # windows of 5, 32 and 5; keys and values, heads, channels, bytes


@pytest.mark.parametrize(("name", "streams"), [("pause", 1), ("token", 1), ("shared", 2), ("window", 2)])
@torch.no_grad()
def test_prefill_runs_the_state_alone_where_it_can_and_in_bounded_chunks(name, streams):
    model, shapes = random_model(**VARIANTS[name]), []
    model.blocks[0].register_forward_pre_hook(lambda block, arguments: shapes.append(arguments[0].shape[:3]))
    prefill(model, torch.zeros(1, 2100, dtype=torch.long), Cache(model, 1))
    assert shapes == [(streams, 1, 1024), (streams, 1, 1024), (streams, 1, 52)]


def shipped(name):
    return fill(Config, read_configs([f"config/{name}.py"], Config, Settings))


@pytest.mark.parametrize(("name", "millions"), [("paper_1b", 1060), ("gpt2_124m", 124), ("small_21m", 21)])
def test_the_shipped_sizes(name, millions):
    with torch.device("meta"):
        assert round(sum(p.numel() for p in GPT(shipped(name)).parameters()) / 1e6) == millions


@torch.no_grad()
def test_a_prefill_fills_the_same_cache_whether_its_last_block_stops_or_is_compiled():
    torch._dynamo.reset()
    model, tokens = random_model(**VARIANTS["pause"]), torch.arange(9)[None]
    stopped, whole = Cache(model, 1), Cache(model, 1)
    prefill(model, tokens, stopped)
    model.blocks[-1].compile(backend="eager", fullgraph=True)
    prefill(model, tokens, whole)
    assert stopped.layers[-1][0].v.any() and torch.equal(stopped.layers[-1][0].v, whole.layers[-1][0].v)


def test_prefill_with_split_depth_gives_the_upper_blocks_only_keys_to_make():
    model, streams = random_model(**VARIANTS["split"]), []
    for block in model.blocks:
        block.ffn.register_forward_pre_hook(lambda ffn, arguments: streams.append(len(arguments[0])))
    prefill(model, torch.zeros(1, 9, dtype=torch.long), Cache(model, 1))
    assert streams == [1, 0]  # and the last block stops at its keys


@pytest.mark.parametrize(
    "keys",
    [dict(state_layers=4), dict(state_layers=-1)]
    + [
        dict(state_layers=2, **other)
        for other in ({"shared_ffn": True}, {"pause_window": 2}, {"pause_from_token": True})
    ],
)
def test_a_split_that_cannot_be_is_refused(keys):
    with pytest.raises(UserError, match=r"^state_layers"):
        Config(**keys)


def test_flops_are_those_of_the_work_that_is_done():
    big = shipped("paper_1b")
    control = flops_per_token(big, False)
    assert control == pytest.approx(7.32e9, rel=1e-3) == format_1_flops_per_token(big, False)
    assert flops_per_token(replace(big, state_layers=12), True) == control
    assert format_1_flops_per_token(big, True) == pytest.approx(13.38e9, rel=1e-3)
    last_state = 6 * (2 * 1536 * 1536 + 3 * 1536 * 6656) + 12 * 1536 * 4096  # its queries, output, FFN and attention
    assert flops_per_token(big, True) == pytest.approx(format_1_flops_per_token(big, True) - last_state)
    assert flops_per_token(Config(), True) / flops_per_token(Config(), False) == pytest.approx(1.65, abs=0.01)
