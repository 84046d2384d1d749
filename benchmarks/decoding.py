"""Decoding speed, beside the floor that memory bandwidth sets and beside transformers' generate."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch

from benchmarks.baselines import qwen3
from benchmarks.measure import Options, Row, once, profile, start_afresh, timed
from benchmarks.training import VARIANTS, variant
from data.tokenizer import Tokenizer
from decode import Decoder, Sampling
from errors import say
from hardware import Hardware, Runtime
from model import GPT, Config

ROUNDS = 3


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, in a copy far larger than any cache."""
    source = torch.ones(2**27, device=device)
    return 2 * source.nbytes / timed(partial(torch.empty_like(source).copy_, source), device, 0.5)


def ours(
    model: GPT, prompts: list[list[int]], sampling: Sampling, hardware: Hardware, options: Options, name: str
) -> Row:
    device = model.embed.weight.device
    any_id = Tokenizer({}, [b"x"] * model.config.vocab_size, lambda texts: [], 0, ())
    decoder = Decoder(
        model, any_id, len(prompts), len(prompts[0]) + sampling.max_new_tokens, sampling, hardware.compile
    )
    prefills, steps = [], []
    for _ in range(ROUNDS):
        prefills.append(once(partial(decoder.prefill, prompts), device))
        steps.append(once(lambda: list(decoder.steps()), device) / sampling.max_new_tokens)
    if options.profile:
        decoder.prefill(prompts)
        profile(lambda: list(decoder.steps()), device, f"{name} {len(prompts)}x{len(prompts[0])}")
    tokens = len(prompts) * len(prompts[0])
    return dict(
        ms=1e3 * median(steps), prefill_tokens_per_s=tokens / median(prefills), cache_bytes=decoder.cache.nbytes()
    )


def theirs(model: Any, prompts: list[list[int]], new_tokens: int, compiled: bool) -> float:
    """Milliseconds a step: a long generation less a short one. With a static cache it compiles itself on CUDA."""
    tokens = torch.tensor(prompts, device=model.device)
    cache = dict(cache_implementation="static", max_cache_len=tokens.size(1) + new_tokens + 2) if compiled else {}

    def generate(count: int) -> float:
        keys = dict(max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0, **cache)
        return once(partial(model.generate, tokens, attention_mask=torch.ones_like(tokens), **keys), model.device)

    generate(new_tokens + 2)
    return 1e3 * median(generate(new_tokens + 2) - generate(2) for _ in range(ROUNDS)) / new_tokens


def bench_decode(config: Config, hardware: Hardware, options: Options) -> Iterator[Row]:
    runtime = Runtime(hardware, config, training=False)
    device, bandwidth = runtime.device, copy_bandwidth(runtime.device)
    say(f"copy bandwidth {bandwidth / 1e9:,.1f} GB/s. The floor is weights plus cache over that.")
    with device:
        models = {name: GPT(variant(config, name)).requires_grad_(False).to(runtime.dtype) for name in VARIANTS}
    longest = max(options.contexts) + options.new_tokens + 2
    baseline = qwen3(config, device, False, longest).to(runtime.dtype).eval() if options.baselines else None
    torch._dynamo.config.recompile_limit = 256

    for batch, context in product(options.batches, options.contexts):
        prompts = torch.randint(1, config.vocab_size, (batch, context)).tolist()
        place, reference, standard = dict(batch=batch, context=context), None, None
        start_afresh(device)
        try:
            reference = baseline and theirs(baseline, prompts, options.new_tokens, runtime.compile)
        except torch.OutOfMemoryError:
            say(f"transformers is out of memory at batch {batch} and context {context}")
        if reference:
            yield dict(form="transformers", **place, ms=reference)
        for name, top_p in [*((name, None) for name in VARIANTS), ("pause", 0.9)]:
            model = models[name]
            model.dtype = runtime.dtype
            name = "standard" if name == "control" else f"{name}, top-p" if top_p else name
            sampling = Sampling(options.new_tokens, temperature=1.0 if top_p else 0.0, top_p=top_p or 1.0)
            start_afresh(device)
            row = ours(model, prompts, sampling, hardware, options, name)
            standard = standard or row
            floor = 1e3 * (sum(p.nbytes for p in model.parameters()) + row["cache_bytes"]) / bandwidth
            row |= dict(share_of_floor=floor / row["ms"], over_standard=row["ms"] / standard["ms"])
            row |= dict(prefill_over_standard=standard["prefill_tokens_per_s"] / row["prefill_tokens_per_s"])
            yield dict(form=name, **place) | row | dict(vs_transformers=reference and reference / row["ms"])
