"""Training speed: the step that train.py runs, optimizers included, beside the baselines. A row is one document."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from nanopause.benchmarks import baselines
from nanopause.benchmarks.measure import Options, Row, once, peak_gib, profile, start_afresh, timed
from nanopause.data.loader import Rows
from nanopause.devices.batches import Batch, micro_batch_sizes, micro_batches
from nanopause.devices.device import has_bf16, mfu, open_device
from nanopause.devices.fast_path import DeviceSettings, FastPath
from nanopause.devices.ranks import on_every_rank, world_size
from nanopause.errors import UserError, first_line
from nanopause.model import GPT, Config
from nanopause.runs.flops import flops_per_token

MOST_TOKENS = 65_536  # of a timed step on one device: what each of the paper's eight GPUs has
# In time on B200s: the full pause, and the switch at 42.5% and 75%.
PAPER_COSTS = {"pause": "1.57, 1.33, 1.14", "shared FFN": "1.35, 1.20, 1.09", "pause, window": "1.22 x the pause"}


class Trainer(NamedTuple):
    """What the benchmarks need of train.py."""

    make_optimizers: Callable[[GPT], list[Optimizer]]
    take_step: Callable[..., Any]
    batch_tokens: int
    micro_batch: int
    recompute: bool


def variants(config: Config) -> dict[str, Config]:
    """The forms that are timed. The split and the window are among them where the config sets them."""
    control = replace(config, free_pause=False, shared_ffn=False, pause_window=0, state_layers=0)
    pause = replace(control, free_pause=True)
    forms = {"control": control, "pause": pause, "shared FFN": replace(pause, shared_ffn=True)}
    if config.pause_window:
        forms["pause, window"] = replace(pause, pause_window=config.pause_window)
    if config.state_layers:
        forms["split"] = replace(pause, state_layers=config.state_layers)
    return forms


def random_batches(config: Config, size: int, count: int, device: torch.device) -> list[Batch]:
    inputs, targets = np.random.default_rng(0).integers(config.vocab_size, size=(2, size * count, config.seq_len))
    return micro_batches(Rows(inputs, targets, np.zeros(inputs.shape, bool)), size, device)


class Form(NamedTuple):
    config: Config
    model: torch.nn.Module
    optimizers: list[Optimizer]


def build(name: str, config: Config, trainer: Trainer, fast_path: FastPath) -> Form:
    forms = variants(config)
    if name.startswith("transformers"):
        config = replace(forms["control"], full_every=config.full_every if "sliding" in name else 1)
        theirs = baselines.qwen3(config, fast_path.device, "sliding" in name, config.seq_len)
        adam = torch.optim.AdamW(theirs.parameters(), fused=True)
        return Form(config, on_every_rank(baselines.Qwen3Loss(theirs, fast_path.dtype, fast_path.compile)), [adam])
    if name == "pause, interleaved" and fast_path.device.type != "cuda":
        raise UserError("FlexAttention has a backward pass on CUDA only")
    config = forms.get(name, forms["pause"])
    with fast_path.device:
        model = fast_path.apply(GPT(config), trainer.recompute)
    if name == "pause, interleaved":
        baselines.interleaved(model, fast_path.device)
    if name == "pause, two passes":
        baselines.in_two_passes(model)
    return Form(config, on_every_rank(model), trainer.make_optimizers(model))


def best_step(form: Form, trainer: Trainer, options: Options, device: torch.device) -> tuple[Callable[[], Any], Row]:
    """A step at the micro-batch that suits this form best, and what was seen in choosing it."""
    possible = micro_batch_sizes(trainer.batch_tokens, form.config.seq_len, trainer.micro_batch)
    rows = min(trainer.batch_tokens // world_size(), MOST_TOKENS) // form.config.seq_len
    # A GPU does best at the largest size that fits. A CPU may do better at one that stays in its cache.
    sizes = possible if device.type == "cuda" else [size for size in possible if 4 * size >= possible[0]][:3]
    found = []
    for size in options.micro_batches or sizes:
        batches = random_batches(form.config, size, max(1, rows // size), device)
        step = partial(trainer.take_step, form.model, form.optimizers, batches, 0.01)
        start_afresh(device)
        try:
            first_call = once(step, device)
            tokens = len(batches) * size * form.config.seq_len * world_size()
            rate = tokens / timed(step, device, options.seconds / options.rounds)
        except torch.OutOfMemoryError:
            form.model.zero_grad()
            continue
        row = dict(micro_batch=size, tokens=tokens, peak_gib=peak_gib(device), first_call_s=first_call)
        found.append((rate, step, row))
        if device.type == "cuda" and not options.micro_batches:
            break
    if not found:
        raise UserError("out of memory at every micro-batch")
    return max(found, key=lambda choice: choice[0])[1:]


def paths_for(config: Config, hardware: DeviceSettings, options: Options) -> Iterator[FastPath | Row]:
    """Compiled, unless that was turned off: a benchmark stands for a long run. A row says why one is missing."""
    device = open_device(hardware.device)
    offered = ["bf16", "fp8", "mxfp8"] if device.type == "cuda" else ["fp32", "bf16"] if has_bf16(device) else ["fp32"]
    for precision in options.precisions or offered:
        try:
            yield FastPath(replace(hardware, precision=precision, compile=hardware.compile is not False), config)  # type: ignore[arg-type]
        except UserError as error:
            if options.precisions:
                raise
            yield dict(precision=precision, result=f"skipped: {error}")


def time_forms(
    wanted: list[tuple[str, FastPath]], config: Config, trainer: Trainer, options: Options
) -> Iterator[tuple[Row, list[float]]]:
    """Each form's row, and its rate in each round. The forms take turns, so that a drifting machine touches all."""
    ready = []
    for name, fast_path in wanted:
        try:
            form = build(name, config, trainer, fast_path)
            step, row = best_step(form, trainer, options, fast_path.device)
        except (UserError, RuntimeError) as error:
            if name in variants(config) and not isinstance(error, UserError):
                raise
            yield dict(form=name, precision=fast_path.precision, result=f"skipped: {first_line(error)}"), []
            continue
        if options.profile and name in variants(config):
            profile(step, fast_path.device, f"{name} {fast_path.precision}")
        ready.append((form.config, step, dict(form=name, precision=fast_path.precision) | row, fast_path.device))

    seconds = options.seconds / options.rounds
    times = [[timed(step, device, seconds) for _, step, _, device in ready] for _ in range(options.rounds)]
    for index, (shape, _, row, device) in enumerate(ready):
        tokens = row.pop("tokens")
        rates = [tokens / turn[index] for turn in times]
        share = mfu(median(rates) * flops_per_token(shape, shape.free_pause) / world_size(), device)
        yield row | dict(tokens_per_s=median(rates), mfu=share), rates


def bench_train(config: Config, hardware: DeviceSettings, trainer: Trainer, options: Options) -> Iterator[Row]:
    offered = list(paths_for(config, hardware, options))
    paths = [fast_path for fast_path in offered if isinstance(fast_path, FastPath)]
    yield from (row for row in offered if isinstance(row, dict))
    plain = [fast_path for fast_path in paths if fast_path.precision in ("fp32", "bf16") and options.baselines]
    wanted = [(name, fast_path) for fast_path in plain for name in ("transformers, all full", "transformers, sliding")]
    wanted += [(name, fast_path) for fast_path in paths for name in variants(config)]
    wanted += [(name, fast_path) for fast_path in plain for name in ("pause, two passes", "pause, interleaved")]
    wanted = [(name, fast_path) for name, fast_path in wanted if not options.forms or name in options.forms]
    # A GPU has room for one form at a time, and a steady clock.
    groups = [[form] for form in wanted] if paths[0].device.type == "cuda" else [wanted]

    peer: list[float] = []  # the rates of transformers at its best
    controls = {}
    for group in groups:
        start_afresh(paths[0].device)
        for row, rates in time_forms(group, config, trainer, options):
            name = row["form"]
            if rates and name.startswith("transformers"):
                peer = rates if not peer or median(rates) > median(peer) else peer
            elif rates and peer:
                row["vs_transformers"] = median(ours / theirs for ours, theirs in zip(rates, peer, strict=True))
            if name == "control":
                controls[row["precision"]] = rates
            elif rates and name in variants(config) and controls.get(row["precision"]):
                cost = median(theirs / ours for ours, theirs in zip(rates, controls[row["precision"]], strict=True))
                row |= dict(cost=cost, cost_42=0.425 + 0.575 * cost, cost_75=0.75 + 0.25 * cost)
                row["paper"] = PAPER_COSTS.get(name)
            yield row
