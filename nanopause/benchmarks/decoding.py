"""Decoding speed, beside the floor that memory bandwidth sets and beside transformers' generate."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch

from nanopause.benchmarks.baselines import qwen3
from nanopause.benchmarks.measure import Options, Row, once, profile, start_afresh, timed
from nanopause.benchmarks.training import variants
from nanopause.data.tokenizer import Tokenizer
from nanopause.decode.decoder import Decoder, Sampling
from nanopause.decode.generation import for_inference
from nanopause.devices.hardware import Hardware, Runtime
from nanopause.errors import say
from nanopause.model import GPT, Config

Times = tuple[float, float]  # the seconds of a prefill and of a step


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, in a copy far larger than any cache."""
    source = torch.ones(2**27, device=device)
    return 2 * source.nbytes / timed(partial(torch.empty_like(source).copy_, source), device, 0.5)


def ours(decoder: Decoder, prompts: list[list[int]]) -> Times:
    prefill = once(partial(decoder.prefill, prompts), decoder.device)
    return prefill, once(partial(list, decoder.steps()), decoder.device) / decoder.sampling.max_new_tokens


def theirs(model: Any, prompts: list[list[int]], new_tokens: int, compiled: bool) -> Times:
    """A long generation less a short one. With a static cache, generate compiles itself on CUDA."""
    tokens = torch.tensor(prompts, device=model.device)
    cache = dict(cache_implementation="static", max_cache_len=tokens.size(1) + new_tokens + 1) if compiled else {}

    def generate(count: int) -> float:
        keys = dict(max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0, **cache)
        return once(partial(model.generate, tokens, attention_mask=torch.ones_like(tokens), **keys), model.device)

    long, short = generate(new_tokens + 1), generate(1)
    return short, (long - short) / new_tokens


def bench_decode(config: Config, hardware: Hardware, options: Options) -> Iterator[Row]:
    runtime = Runtime(hardware, config, training=False)
    device, bandwidth, count = runtime.device, copy_bandwidth(runtime.device), options.new_tokens
    say(f"copy bandwidth {bandwidth / 1e9:,.1f} GB/s. The floor is weights plus cache over that.")
    with device:
        standard, pause, shared = (for_inference(GPT(c), runtime.dtype) for c in list(variants(config).values())[:3])
    forms = {"standard": standard, "pause": pause, "shared FFN": shared, "pause, top-p": pause}
    longest = max(options.contexts) + count + 1
    baseline = qwen3(config, device, False, longest).to(runtime.dtype).eval() if options.baselines else None
    any_id = Tokenizer({}, [b"x"] * config.vocab_size, lambda texts: [], 0, ())

    def measure(batch: int, context: int) -> list[Row]:
        prompts, decoders = torch.randint(1, config.vocab_size, (batch, context)).tolist(), {}
        for name, model in forms.items():
            sampling = Sampling(count, top_p=0.9) if "top-p" in name else Sampling(count, temperature=0)
            decoders[name] = Decoder(model, any_id, batch, context + count, sampling, hardware.compile)
        calls = {name: partial(ours, decoder, prompts) for name, decoder in decoders.items()}
        if baseline:
            calls["transformers"] = partial(theirs, baseline, prompts, count, runtime.compile)
        # The forms take turns, so that a drifting clock or a busy machine touches them alike. One round warms up.
        rounds = [{name: call() for name, call in calls.items()} for _ in range(options.rounds + 1)][1:]

        rows = []
        for name in calls:
            prefill, step = (median(times[name][part] for times in rounds) for part in (0, 1))
            row: Row = dict(form=name, batch=batch, context=context, ms=1e3 * step)
            row["prefill_tokens_per_s"] = batch * context / prefill
            if decoder := decoders.get(name):
                weights, cache = sum(p.nbytes for p in forms[name].parameters()), decoder.cache.nbytes()
                row |= dict(cache_bytes=cache, share_of_floor=(weights + cache) / bandwidth / step)
                for key, part in (("over_standard", 1), ("prefill_over_standard", 0)):
                    row[key] = median(times[name][part] / times["standard"][part] for times in rounds)
                if baseline:
                    row["vs_transformers"] = median(times["transformers"][1] / times[name][1] for times in rounds)
                if options.profile:
                    decoder.prefill(prompts)
                    profile(partial(list, decoder.steps()), device, f"{name} {batch}x{context}")
            rows.append(row)
        return rows

    for batch, context in product(options.batches, options.contexts):
        start_afresh(device)
        try:
            yield from measure(batch, context)
        except torch.OutOfMemoryError:
            say(f"out of memory at batch {batch} and context {context}")
