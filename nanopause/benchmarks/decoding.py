"""Decoding speed, beside the floor that memory bandwidth sets and beside transformers and llama.cpp."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import torch

from nanopause.benchmarks.baselines import qwen3
from nanopause.benchmarks.llama_cpp_peer import LlamaCpp
from nanopause.benchmarks.measure import Options, Row, once, profile, start_afresh, timed
from nanopause.benchmarks.training import variants
from nanopause.data.tokenizer import Tokenizer
from nanopause.decode import Decoder, Sampling
from nanopause.decode.generation import for_inference
from nanopause.devices.device import open_device
from nanopause.devices.fast_path import DeviceSettings, choose_speed
from nanopause.errors import UserError, say
from nanopause.model import GPT, Config

Times = tuple[float, float]  # the seconds of a prefill and of a step
Ways = dict[str, list[Callable[[], Times]]]  # to run each form: llama.cpp has two


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, in a copy far larger than any cache."""
    source, target = torch.ones(2, 2**26, device=device)
    return 2 * source.nbytes / timed(partial(target.copy_, source), device, 0.2)


def ours(decoder: Decoder, prompts: list[list[int]]) -> Times:
    """The first token counts as prefill. The second, before which the decoder gets ready, counts as neither."""
    steps = decoder.steps()
    prefill = once(lambda: (decoder.prefill(prompts), next(steps)), decoder.device)
    next(steps)
    queued = 4 if decoder.graph else 0  # these were launched before the clock starts
    return prefill, once(partial(list, steps), decoder.device) / max(1, decoder.sampling.max_new_tokens - 2 - queued)


def theirs(model: Any, prompts: list[list[int]], new_tokens: int, compiled: bool) -> Times:
    """A long generation less a short one. With a static cache, generate compiles itself on CUDA."""
    tokens = torch.tensor(prompts, device=model.device)
    cache = dict(cache_implementation="static", max_cache_len=tokens.size(1) + new_tokens + 1) if compiled else {}

    def generate(count: int) -> float:
        keys = dict(max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0, **cache)
        return once(partial(model.generate, tokens, attention_mask=torch.ones_like(tokens), **keys), model.device)

    long, short = generate(new_tokens + 1), generate(1)
    return short, (long - short) / new_tokens


def in_turns(ways: Ways, rounds: int) -> dict[str, list[list[float]]]:
    """Each form's prefills and steps, each in the way whose median is least.

    They take turns, so that a drifting clock or a busy machine touches them alike. One round warms up.
    """
    found = [{name: [call() for call in calls] for name, calls in ways.items()} for _ in range(rounds + 1)][1:]

    def fastest(name: str, part: int) -> list[float]:
        return min(([times[name][way][part] for times in found] for way in range(len(ways[name]))), key=median)

    return {name: [fastest(name, 0), fastest(name, 1)] for name in ways}


class Form(NamedTuple):
    config: Config
    top_p: float = 1.0
    quantize: str | None = None


def forms_of(config: Config, device: torch.device) -> dict[str, Form]:
    shapes = variants(config)
    forms = {"standard": Form(shapes.pop("control"))} | {name: Form(shape) for name, shape in shapes.items()}
    forms |= {"pause, top-p": Form(shapes["pause"], top_p=0.9), "pause, int8": Form(shapes["pause"], quantize="int8")}
    return forms | ({"pause, edited": Form(shapes["pause"])} if device.type == "cuda" else {})


def bytes_read(decoder: Decoder) -> int:
    """In a step: the weights as the decoder holds them, and the cache."""
    size = 1 if decoder.quantize else 2 if decoder.wants_packing() else decoder.model.dtype.itemsize
    return size * sum(p.numel() for p in decoder.model.parameters()) + decoder.cache.nbytes()


def bench_decode(config: Config, hardware: DeviceSettings, options: Options) -> Iterator[Row]:
    device, count, compile = open_device(hardware.device), options.new_tokens, hardware.compile is not False
    dtype = torch.float32 if choose_speed(device, hardware.precision, False)[0] == "fp32" else torch.bfloat16
    bandwidth = copy_bandwidth(device)
    say(f"copy bandwidth {bandwidth / 1e9:,.1f} GB/s. The floor is weights plus cache over that.")
    any_id = Tokenizer({}, [b"x"] * config.vocab_size, lambda texts: [], 0, ())
    peers = ["transformers"] + (["llama.cpp F16", "llama.cpp Q8_0"] if device.type == "cpu" else [])
    forms = forms_of(config, device)
    names = [name for name in [*forms, *(peers if options.baselines else [])] if name in (options.forms or [name])]

    def decoder_for(name: str, batch: int, context: int) -> Decoder:
        shape, top_p, quantize = forms[name]
        with device:
            model = for_inference(GPT(shape), dtype)
        if name == "pause, edited":  # as for any fork, the fused block steps aside
            model.register_forward_hook(lambda *_: None)
        sampling = Sampling(count + 2, temperature=float(top_p < 1), top_p=top_p)
        exact = hardware.precision == "fp32"
        return Decoder(model, any_id, batch, context + count + 2, sampling, compile, quantize, exact)

    def measure(batch: int, context: int, cleanup: ExitStack) -> Iterator[Row]:
        prompts = torch.randint(1, config.vocab_size, (batch, context)).tolist()
        decoders = {name: decoder_for(name, batch, context) for name in names if name in forms}
        ways: Ways = {name: [partial(ours, decoders[name], prompts)] for name in decoders}
        for name in [name for name in names if name in peers]:
            try:
                if name == "transformers":
                    model = qwen3(config, device, False, context + count + 1).to(dtype).eval()
                    ways[name] = [partial(theirs, model, prompts, count, compile and device.type == "cuda")]
                else:
                    peer = cleanup.enter_context(closing(LlamaCpp(config, name.split()[1], batch, context + count)))
                    ways[name] = [partial(peer.times, way, prompts, count) for way in peer.contexts]
            except UserError as absent:
                yield dict(form=name, batch=batch, context=context, result=f"skipped: {absent}")
        seconds = in_turns(ways, options.rounds)

        def ratio(name: str, other: str, part: int) -> float | None:
            if name not in ways or other not in ways:
                return None
            return median(a / b for a, b in zip(seconds[name][part], seconds[other][part], strict=True))

        for name in ways:
            prefill, step = map(median, seconds[name])
            row: Row = dict(form=name, batch=batch, context=context, ms=1e3 * step)
            row["prefill_tokens_per_s"] = batch * context / prefill
            if decoder := decoders.get(name):
                rival = "llama.cpp Q8_0" if decoder.quantize else "llama.cpp F16"
                row |= dict(cache_bytes=decoder.cache.nbytes(), share_of_floor=bytes_read(decoder) / bandwidth / step)
                row |= dict(over_standard=ratio(name, "standard", 1), prefill_over_standard=ratio(name, "standard", 0))
                row |= dict(vs_llama_cpp=ratio(rival, name, 1), prefill_vs_llama_cpp=ratio(rival, name, 0))
                row["vs_transformers"] = ratio("transformers", name, 1)
                if options.profile:
                    decoder.prefill(prompts)
                    profile(partial(list, decoder.steps()), device, f"{name} {batch}x{context}")
            yield row

    for batch, context in product(options.batches, options.contexts):
        start_afresh(device)
        try:
            with ExitStack() as cleanup:
                yield from measure(batch, context, cleanup)
        except torch.OutOfMemoryError:
            yield dict(batch=batch, context=context, result="skipped: out of memory")
