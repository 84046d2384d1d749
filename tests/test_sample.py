import pytest
import torch
from helpers import VARIANTS, call, finish, random_model, refusal, run, run_json, save_model, spawn
from torch._subclasses import FakeTensorMode

from model import GPT, Config
from nanopause.data.tokenizer import get_tokenizer
from nanopause.decode import Decoder, Sampling
from nanopause.decode.generation import stream
from nanopause.decode.sampling import choose, draw
from sample import Sample, generate, load

BYTES = get_tokenizer("bytes")


def scripted(monkeypatch, rows):
    steps = [([row[min(i, len(row) - 1)] for row in rows], [-1.0] * len(rows)) for i in range(20)]
    monkeypatch.setattr(Decoder, "steps", lambda self: iter(steps[: self.sampling.max_new_tokens]))


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_a_batch_equals_each_prompt_alone_and_the_uncached_model(variant):
    model, prompts = random_model(**variant), ["", "é", "a prompt that is longer than the seq_len of 32 tokens"]
    for sample in generate(model, BYTES, prompts, max_new_tokens=45, temperature=0):
        (alone,) = generate(model, BYTES, sample.prompt, max_new_tokens=45, temperature=0)
        tokens = torch.tensor([[256, *sample.prompt.encode(), *sample.tokens[:-1]]])
        best = model(tokens)[0, -len(sample.tokens) :].log_softmax(-1).max(-1)
        assert sample.tokens == alone.tokens == best.indices.tolist()
        assert sample.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("prompt", ["", "one prompt that is longer than seq_len"])
def test_samples_of_one_prompt_differ_repeat_by_seed_and_keep_the_models_logprobs(prompt):
    model, keys = random_model(**VARIANTS["all"]), dict(max_new_tokens=9, temperature=2.0, top_k=50, top_p=0.9)
    samples = generate(model, BYTES, prompt, 3, **keys)
    assert samples == generate(model, BYTES, prompt, 3, **keys) != generate(model, BYTES, prompt, 3, seed=1, **keys)
    assert len({sample.text for sample in samples}) == 3
    for sample in samples:
        logprobs = model(torch.tensor([[256, *prompt.encode(), *sample.tokens]]))[0, len(prompt) :].log_softmax(-1)
        assert sample.logprobs == pytest.approx([logprobs[i, t].item() for i, t in enumerate(sample.tokens)], abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        (dict(temperature=0.5), [1, 16, 4, 9]),
        (dict(top_k=2), [0, 4, 0, 3]),
        (dict(top_p=0.75), [0, 4, 2, 3]),
        (dict(top_p=0.01), [0, 1, 0, 0]),
        (dict(top_k=3, top_p=0.75), [0, 4, 0, 3]),
    ],
)
def test_the_distribution_that_is_sampled(keys, weights):
    drawn = choose(torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(40_000, -1), Sampling(**keys), torch.Generator())
    shares = (drawn[:, 0].bincount(minlength=4) / len(drawn)).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.01)
    assert [share == 0 for share in shares] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
def test_the_sortless_draw_equals_sorting(top_p):
    scores, noise = 2 * torch.randn(2, 200, 500, generator=torch.Generator().manual_seed(0))
    ordered, ids = scores.softmax(1).sort(descending=True)
    outside = torch.zeros_like(scores, dtype=torch.bool).scatter(1, ids, ordered.cumsum(1) - ordered >= top_p)
    assert torch.equal(draw(scores, scores + noise, top_p)[:, 0], (scores + noise).masked_fill(outside, -1e9).argmax(1))


def test_only_ids_that_decode_are_sampled(tiktoken_encoding):
    tokenizer = get_tokenizer("cl100k_base")
    samples = generate(random_model(vocab_size=100_352), tokenizer, "x", 4, max_new_tokens=8, temperature=100.0)
    assert all(token < 269 or token == 100_257 for sample in samples for token in sample.tokens)


def test_each_row_ends_on_its_own_and_no_character_is_split(monkeypatch):
    scripted(monkeypatch, [[*"世a".encode(), 256, 65], [66, 256, 65]])
    samples = [Sample("x"), Sample("y")]
    seen = [samples[0].text for _ in stream(random_model(), BYTES, samples, Sampling(10))]
    assert seen == ["", "", "世", "世a", "世a"]
    assert (samples[1].text, samples[1].tokens, samples[1].logprobs) == ("B", [66, 256], [-1, -1])


def test_a_decoder_serves_prompts_of_any_length_from_the_same_memory():
    model = random_model(**VARIANTS["window"])
    decoder = Decoder(model, BYTES, 2, 400, Sampling(320, temperature=0))

    def places():
        rings = [x for layer in decoder.cache.layers for ring in layer for x in (ring.k, ring.v)]
        return [x.data_ptr() for x in (*rings, decoder.token, decoder.cache.position, decoder.cache.padding)]

    before = places()
    for prompts in (["a" * 70, "b"], ["c", "c"], ["", "de"]):
        decoder.prefill([[256, *prompt.encode()] for prompt in prompts])
        found, expected = (
            [tokens[1] for tokens, _ in decoder.steps()],
            generate(model, BYTES, prompts[1], temperature=0),
        )
        assert found[: len(expected[0].tokens)] == expected[0].tokens and places() == before


def test_a_step_never_asks_the_host():
    with FakeTensorMode():  # which raises on any read of a value
        decoder = Decoder(GPT(Config(**VARIANTS["all"])), BYTES, 2, 50, Sampling(top_k=5))
        decoder.step(decoder.forward_of(decoder.model))
    assert decoder.cache.length == 1


def test_prompts_from_a_flag_a_file_and_standard_input(trained, tmp_path):
    (tmp_path / "a prompt.txt").write_bytes("\ufeffnaïve\r\n<|endoftext|>".encode())
    text, keys = "naïve\n<|endoftext|>", [trained, "--max_new_tokens=5", "--device=cpu"]
    expected = run_json("sample", *keys, "--prompt", text)
    assert expected == run_json("sample", *keys, "--prompt_file", tmp_path / "a prompt.txt")
    assert expected == run_json("sample", *keys, stdin=text.encode())
    assert expected[0]["tokens"] == generate(*load(trained, "cpu"), text, max_new_tokens=5)[0].tokens
    status, out, err = call("sample", *keys, "--prompt", text)
    assert (status, out) == (0, text + expected[0]["text"] + "\n") and "tokens/s" in err and "first token" in err
    assert run("sample", *keys, "--prompt=007", "--prompt", "None", "--max_new_tokens=0") == "007\n---\nNone\n"


def test_the_script_says_nothing_after_its_speed(trained):
    _, err = finish(spawn("sample.py", trained, "--max_new_tokens=5", "--device=cpu"))
    assert err.endswith(" tokens/s\n")


@pytest.mark.parametrize("flag", ["--top_p=0", "--temperature=-1", "--num_samples=0", "--prompt_file=nowhere"])
def test_bad_input_is_refused(tmp_path, flag):
    assert flag[2:].replace("prompt_file=", "").split("=")[0] in refusal(
        "sample", save_model(random_model(), tmp_path), flag
    )
