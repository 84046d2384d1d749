"""Timing and profiling."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nanopause.configurator import PathName
from nanopause.devices.device import free_memory, synchronize
from nanopause.devices.ranks import gather
from nanopause.errors import UserError, say

Row = dict[str, Any]


@dataclass(frozen=True)
class Options:
    seconds: float = 3.0  # time each thing for at least this long, after warming it up
    baselines: bool = True
    profile: bool = False  # write traces of our steps into out/traces, and list the costliest kernels
    precisions: list[str] = field(default_factory=list)  # train: repeat it for each; the default is all that work here
    micro_batches: list[int] = field(
        default_factory=list
    )  # train: the default is micro_batch, its half and its quarter
    forms: list[str] = field(default_factory=list)  # train and decode: time only these rows; repeat it for each
    batches: list[int] = field(default_factory=lambda: [1, 8, 32])  # decode
    contexts: list[int] = field(default_factory=lambda: [128, 1024, 8192])  # decode
    new_tokens: int = 64  # decode
    rounds: int = 3  # the median of this many is shown
    tokenizer: PathName = "bytes"  # prepare and core
    core: Path | None = None  # core: the bundle's folder
    max_items: int = 50  # core: of each task
    json: bool = False

    def __post_init__(self) -> None:
        if min([*self.micro_batches, *self.batches, *self.contexts, self.max_items, self.new_tokens, self.rounds]) < 1:
            raise UserError("batches, contexts, new_tokens, rounds and max_items must be above 0")


def once(work: Callable[[], Any], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def timed(work: Callable[[], Any], device: torch.device, seconds: float) -> float:
    """The median of as many calls as fill `seconds`, and of one at least. Warm it up first."""
    times = [once(work, device)]
    while min(gather(sum(times))) < seconds:  # all ranks make the same number of calls
        times.append(once(work, device))
    return statistics.median(times)


def start_afresh(device: torch.device) -> None:
    free_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_gib(device: torch.device) -> float | None:
    return torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else None


def profile(work: Callable[[], Any], device: torch.device, name: str) -> None:
    path = Path("out", "traces", re.sub(r"\W+", "_", name) + ".json")
    with torch.profiler.profile() as profiler:
        once(work, device)
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
    on_gpu = device.type == "cuda"
    events = [event for event in profiler.key_averages() if (event.device_type.name == "CUDA") == on_gpu]
    costs = sorted(
        ((e.self_device_time_total if on_gpu else e.self_cpu_time_total, e.count, e.key) for e in events), reverse=True
    )
    say(f"{path}: the costliest of {sum(cost for cost, _, _ in costs) / 1e3:.1f} ms")
    for cost, count, name in costs[:15]:
        say(f"  {cost / 1e3:9.2f} ms {count:6} calls  {name[:90]}")
