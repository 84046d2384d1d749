"""A prompt's first prediction, made in the same pass as its keys, against the full forward."""

import random

import pytest
import torch
from helpers import VARIANTS, random_model

from model import Block
from nanopause.data.tokenizer import get_tokenizer
from nanopause.decode import Decoder, Sampling, cache, one_pass
from nanopause.decode.cache import Cache
from nanopause.decode.generation import for_inference
from nanopause.devices.kernel_checks import relative_error

BYTES = get_tokenizer("bytes")
SUITED = {name: VARIANTS[name] for name in ("control", "pause", "token", "split")}
SHAPES = [{}, dict(n_layer=2, qkv_bias=True, qk_norm=False), dict(n_layer=5, tie_embeddings=False, context=9)]


def last_logits(model, rows):
    return torch.cat([model(torch.tensor([row]))[:, -1] for row in rows])


def first_logprob(model, prompt):
    decoder = Decoder(model, BYTES, 1, 50, Sampling(1, temperature=0))
    decoder.prefill([prompt])
    return next(decoder.steps())[1][0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("variant", SUITED.values(), ids=SUITED)
@torch.no_grad()
def test_one_pass_gives_the_forwards_logits_and_a_cache_that_steps_can_use(monkeypatch, variant, seed):
    for module in (cache, one_pass):
        monkeypatch.setattr(module, "chunk_size", lambda batch: 16)
    rng, model = random.Random(seed), random_model(seed, **variant | SHAPES[seed % 3])
    longest = [1, 2, 16, 17, 18, 45][seed]
    rows = [rng.choices(range(257), k=length) for length in (longest, rng.randint(1, longest), 1)]
    held = Cache(model, 3)
    logits = one_pass.prefill_and_predict(model, held.start(rows), held)
    for _ in range(3):
        torch.testing.assert_close(logits.log_softmax(1), last_logits(model, rows).log_softmax(1), atol=1e-4, rtol=0)
        rows = [[*row, rng.randrange(257)] for row in rows]
        logits = model(torch.tensor([row[-1:] for row in rows]), cache=held)[:, 0]


@pytest.mark.parametrize("name", ["control", "pause", "token"])
def test_a_model_of_one_block(name):
    model, prompt = random_model(**VARIANTS[name], n_layer=1), [256, 3, 4, 5, 6, 7, 8]
    assert first_logprob(model, prompt) == pytest.approx(last_logits(model, [prompt]).log_softmax(1).max().item(), 1e-4)


@pytest.mark.parametrize("variant", SUITED.values(), ids=SUITED)
@torch.no_grad()
def test_in_bf16(variant):
    model, rows = for_inference(random_model(**variant), torch.bfloat16), [list(range(20)), [5, 6]]
    held = Cache(model, 2)
    assert relative_error(one_pass.prefill_and_predict(model, held.start(rows), held), last_logits(model, rows)) < 0.02


def test_the_first_token_reads_each_feed_forward_once_and_leaves_the_model_alone():
    model, rows = random_model(**VARIANTS["pause"]), []
    attend = model.blocks[0].attn.attend
    for block in model.blocks:
        block.ffn.up.matmul = lambda x, weight: rows.append(x[..., 0].numel()) or x @ weight.T
    first_logprob(model, list(range(10)))
    assert [count for count in rows if count] == [11, 11, 1]
    assert model.blocks[0].attn.attend is attend


@pytest.mark.parametrize("edit", ["hook", "instance", "class", "predict"])
def test_an_edit_that_tells_the_streams_apart_gets_the_plain_forward(monkeypatch, edit):
    model, prompt, forward = random_model(**VARIANTS["pause"]), list(range(10)), Block.forward
    stock = first_logprob(model, prompt)

    def steered(x):
        return torch.stack([x[0], x[1].flip(-1)]) if len(x) == 2 else x

    if edit == "hook":
        model.blocks[0].register_forward_hook(lambda module, inputs, x: steered(x))
    elif edit == "instance":
        model.blocks[0].forward = lambda *inputs: steered(forward(model.blocks[0], *inputs))
    elif edit == "class":
        monkeypatch.setattr(Block, "forward", lambda *inputs: steered(forward(*inputs)))
    else:
        predict = type(model).predict
        monkeypatch.setattr(type(model), "predict", lambda *inputs, **keys: predict(*inputs, **keys).flip(-1))
    expected = last_logits(model, [prompt]).log_softmax(1).max().item()
    assert first_logprob(model, prompt) == pytest.approx(expected, abs=1e-4) != stock


@pytest.mark.parametrize("keys", [dict(window=500, seq_len=500), {}], ids=["whole", "wrapped"])
@pytest.mark.parametrize("variant", SUITED.values(), ids=SUITED)
def test_a_conversation_may_stop_after_any_token_and_change_its_past(variant, keys):
    model, rng, history = random_model(**variant | keys), random.Random(0), [256]
    talker = Decoder(model, BYTES, 1, 1, Sampling(4, temperature=0))
    for taken, dropped, added in [(0, 0, 0), (4, 0, 3), (0, 0, 2), (1, 0, 0), (1, 0, 0), (2, 3, 1), (4, 0, 9)]:
        history = history[: len(history) - dropped] + rng.choices(range(256), k=added)
        talker.extend(history)
        for _, (tokens, logprobs) in zip(range(taken), talker.steps(), strict=False):
            assert logprobs[0] == pytest.approx(last_logits(model, [history]).log_softmax(1).max().item(), abs=1e-4)
            history = history + tokens
