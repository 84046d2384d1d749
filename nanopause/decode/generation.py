"""From a checkpoint to text: loading a model for inference, and generating from prompts."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from nanopause import source
from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.cache import Cache, prefill
from nanopause.decode.decoder import Decoder
from nanopause.decode.sampling import Sampling
from nanopause.decode.thin import aligned
from nanopause.devices.device import open_device
from nanopause.devices.fast_path import choose_speed
from nanopause.devices.kernel_checks import LOW_PRECISIONS, relative_error
from nanopause.errors import UserError, say
from nanopause.model import GPT
from nanopause.runs.checkpoint import open_checkpoint

IDLE: WeakKeyDictionary[GPT, Decoder] = WeakKeyDictionary()  # a decoder goes when its model does


@dataclass
class Sample:
    prompt: str
    text: str = ""  # what follows the prompt
    tokens: list[int] = field(default_factory=list)  # the new ones, with end-of-text if it came
    logprobs: list[float] = field(default_factory=list)  # under the model, before temperature and truncation


@torch.no_grad()
def cache_error(model: GPT, length: int = 12) -> float:
    """How far a prefill and cached steps are from the full forward, for two prompts of unequal length."""
    length = min(length, model.config.seq_len)
    tokens = [(7919 * i + 13) % model.config.vocab_size for i in range(length)]
    rows, steps = [tokens, tokens[length // 4 :]], max(1, length // 2)
    cache = Cache(model.eval(), 2)
    padded = cache.start(rows)
    prefill(model, padded[:, :-steps], cache)
    cached = torch.cat([model(token, cache=cache) for token in padded[:, -steps:].split(1, dim=1)], dim=1)
    return relative_error(cached, torch.cat([model(padded.new_tensor([row]))[:, -steps:] for row in rows]))


def for_inference(model: GPT, dtype: torch.dtype) -> GPT:
    """Drop the fp32 master weights."""
    model.dtype = dtype
    return model.eval().requires_grad_(False).to(dtype)


def load(run: str | Path, device: str = "auto", precision: str = "auto") -> tuple[GPT, Tokenizer]:
    """A run's newest checkpoint, or one checkpoint, ready for inference."""
    checkpoint, where = open_checkpoint(run), open_device(device)
    if precision in LOW_PRECISIONS:
        say(f"{precision} is for training: this runs in bf16")
    model = checkpoint.model()
    if not source.is_stock() and cache_error(model) > 1e-3:
        raise UserError(
            "this edit of model.py gives other logits with a cache than without, so its samples would be wrong: "
            "positions may meet only in `attend`, and `python bench.py fork` says more"
        )
    dtype = torch.float32 if choose_speed(where, precision, False)[0] == "fp32" else torch.bfloat16
    model.keeps_fp32 = precision == "fp32"  # type: ignore[assignment]  # asked for by name, so a decoder packs nothing
    if where.type == "cuda":
        (model.head or model).matmul = aligned
    return for_inference(model, dtype).to(where), checkpoint.tokenizer()


def stream_tokens(decoder: Decoder, tokenizer: Tokenizer, samples: list[Sample]) -> Iterator[None]:
    """Extend the samples from a prefilled decoder, pausing after each step. No character is split."""
    running = {row: codecs.getincrementaldecoder("utf-8")("replace") for row in range(len(samples))}
    for step, (tokens, logprobs) in enumerate(decoder.steps(), 1):
        for row, characters in list(running.items()):
            ends = tokens[row] in tokenizer.stops or step == decoder.sampling.max_new_tokens
            samples[row].text += characters.decode(tokenizer.decode_bytes([tokens[row]]), final=ends)
            samples[row].tokens.append(tokens[row])
            samples[row].logprobs.append(logprobs[row])
            if ends:
                del running[row]
        yield
        if not running:
            return


@contextmanager
def decoder_for(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    fast: bool | None = None,
    quantize: str | None = None,
    exact: bool = False,
) -> Iterator[Decoder]:
    """The model's decoder from its last call, with its packed weights and its graph, prefilled with these prompts."""
    sizes = len(prompts), max(map(len, prompts)) + sampling.max_new_tokens
    decoder, wanted = IDLE.pop(model, None), (model.embed.weight.device, fast, quantize, exact)
    if decoder and (decoder.device, decoder.fast, decoder.quantize, decoder.exact) == wanted:
        decoder.reuse(model, tokenizer, *sizes, sampling)
    else:
        decoder = Decoder(model, tokenizer, *sizes, sampling, fast, quantize, exact)
    decoder.prefill(prompts)
    try:
        yield decoder
    finally:
        IDLE[model] = decoder


def stream(
    model: GPT,
    tokenizer: Tokenizer,
    samples: list[Sample],
    sampling: Sampling,
    fast: bool | None = None,
    quantize: str | None = None,
    exact: bool = False,
) -> Iterator[None]:
    """Extend the samples as one batch, pausing after each step."""
    prompts = [[tokenizer.eot, *tokenizer.encode(sample.prompt)] for sample in samples]
    with decoder_for(model, tokenizer, prompts, sampling, fast, quantize, exact) as decoder:
        yield from stream_tokens(decoder, tokenizer, samples)


def generate(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: str | list[str],
    num_samples: int = 1,
    compile: bool | None = None,
    quantize: str | None = None,
    **sampling: Any,
) -> list[Sample]:
    """`num_samples` samples of each prompt. `sampling` is max_new_tokens, temperature, top_k, top_p and seed."""
    samples = [Sample(p) for p in ([prompts] if isinstance(prompts, str) else prompts) for _ in range(num_samples)]
    if samples:
        for _ in stream(model, tokenizer, samples, Sampling(**sampling), compile, quantize):
            pass
    return samples
