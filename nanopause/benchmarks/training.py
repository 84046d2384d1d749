"""Training speed: the step that train.py runs, beside the baselines. Each row of tokens is one document."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nanopause.benchmarks import baselines
from nanopause.benchmarks.measure import Options, Row, once, peak_gib, profile, start_afresh, timed
from nanopause.devices.hardware import Runtime, mfu, open_device
from nanopause.errors import UserError, first_line, say
from nanopause.model import GPT, Config
from nanopause.train import Learner, Settings
from nanopause.train_kernels import Batch, as_batch

VARIANTS = {"control": {}, "pause": {"free_pause": True}, "shared FFN": {"free_pause": True, "shared_ffn": True}}
# In time on B200s: the full pause, and the switch at 42.5% and 75%.
PAPER_COSTS = {"pause": "1.57, 1.33, 1.14", "shared FFN": "1.35, 1.20, 1.09", "pause, window": "1.22 x the pause"}


def variant(config: Config, name: str) -> Config:
    keys: dict[str, Any] = {"free_pause": False, "shared_ffn": False, "pause_window": 0} | VARIANTS[name]
    return replace(config, **keys)


def random_batches(config: Config, size: int, count: int, device: torch.device) -> list[Batch]:
    rows = torch.randint(1, config.vocab_size, (count, 2, size, config.seq_len))
    return [as_batch(inputs, targets, inputs == 0, device) for inputs, targets in rows]


def best_micro_batch(
    model: torch.nn.Module, loss: Callable[..., Any], config: Config, settings: Settings, options: Options
) -> Row:
    """Forward and backward, at the micro-batch that suits this model best."""
    device, rows = open_device(settings.device), settings.batch_tokens // config.seq_len
    found: list[Row] = []

    def work(batches: list[Batch]) -> None:
        for batch in batches:
            loss(*batch).backward()
        model.zero_grad()

    largest = min(rows, settings.micro_batch)
    for size in options.micro_batches or sorted({max(1, largest // n) for n in (1, 2, 4)}):
        batches = random_batches(config, size, max(1, min(4, rows // size)), device)
        start_afresh(device)
        try:
            first = once(partial(work, batches), device)
            rate = len(batches) * size * config.seq_len / timed(partial(work, batches), device, options.seconds)
            found.append(dict(micro_batch=size, tokens_per_s=rate, peak_gib=peak_gib(device), first_call_s=first))
        except torch.OutOfMemoryError:
            model.zero_grad()
    if not found:
        raise UserError("out of memory at every micro-batch")
    best = max(found, key=lambda row: row["tokens_per_s"])
    return best | dict(mfu=mfu(best["tokens_per_s"] * config.flops_per_token(), device))


def ours(name: str, config: Config, settings: Settings, options: Options, runtime: Runtime) -> Row:
    with runtime.device:
        model = GPT(config)
    learner = Learner(model, {}, settings, runtime)
    row = best_micro_batch(model, model, config, settings, options)
    size = row["micro_batch"]
    batches = random_batches(config, size, max(1, settings.batch_tokens // config.seq_len // size), runtime.device)
    step = partial(learner.step, batches, 0.01, lambda: False)
    row["with_optimizer"] = len(batches) * size * config.seq_len / timed(step, runtime.device, options.seconds)
    if options.profile:
        profile(partial(learner.step, batches[:2], 0.01, lambda: False), runtime.device, f"{name} {runtime.precision}")
    return row


def baseline(name: str, config: Config, settings: Settings, options: Options, runtime: Runtime) -> Row:
    if name.startswith("transformers"):
        config = replace(variant(config, "control"), full_every=config.full_every if "sliding" in name else 1)
        model = baselines.qwen3(config, runtime.device, "sliding" in name, config.seq_len)
        return best_micro_batch(
            model, baselines.qwen3_loss(model, runtime.dtype, runtime.compile), config, settings, options
        )
    if "interleaved" in name and runtime.device.type != "cuda":
        raise UserError("FlexAttention has a backward pass on CUDA only")
    config = variant(config, "pause")
    with runtime.device:
        model = GPT(config)
    model = baselines.interleaved(model, runtime.device) if "interleaved" in name else baselines.in_two_passes(model)
    return best_micro_batch(runtime.apply(model), model, config, settings, options)


def bench_train(config: Config, settings: Settings, options: Options) -> Iterator[Row]:
    on_gpu = open_device(settings.device).type == "cuda"
    runtimes = []
    for precision in options.precisions or (["bf16", "fp8", "mxfp8"] if on_gpu else ["fp32"]):
        try:
            runtimes.append(Runtime(replace(settings, precision=precision), config))  # type: ignore[arg-type]
        except UserError as error:
            if options.precisions:
                raise
            say(f"no {precision}: {error}")

    extra = replace(config, full_every=1).flops_per_token() / config.flops_per_token() - 1
    say(f"transformers has no pause. With all layers full it does {extra:.0%} more FLOPs than the control.")
    shapes, reference = {name: variant(config, name) for name in VARIANTS}, None
    if config.pause_window:
        shapes["pause, window"] = replace(shapes["pause"], pause_window=config.pause_window)
    for runtime in runtimes:
        others = ["transformers, all full", "transformers, sliding", "pause, two passes", "pause, interleaved"]
        others = others if options.baselines and runtime.precision in ("fp32", "bf16") else []
        control = None
        for name in [*others[:2], *shapes, *others[2:]]:
            start_afresh(runtime.device)
            try:
                if name in shapes:
                    row = ours(name, shapes[name], settings, options, runtime)
                else:
                    row = baseline(name, config, settings, options, runtime)
            except (UserError, RuntimeError) as error:
                if name in shapes and not isinstance(error, UserError):
                    raise
                say(f"{name}, {runtime.precision}: not timed ({first_line(error)})")
                continue
            reference = row if name == "transformers, all full" else reference
            control = row if name == "control" else control
            if reference:
                row["vs_transformers"] = row["tokens_per_s"] / reference["tokens_per_s"]
            if control and name in PAPER_COSTS:
                cost = control["with_optimizer"] / row["with_optimizer"]
                row |= dict(
                    cost=cost, cost_42=0.425 + 0.575 * cost, cost_75=0.75 + 0.25 * cost, paper=PAPER_COSTS[name]
                )
            yield dict(form=name, precision=runtime.precision) | row
