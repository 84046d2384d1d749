"""A run's training time, as its steps times what such a step costs when nothing disturbs it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from nanopause.comparison.records import SPEED_KEYS, Run
from nanopause.model import PAUSE_KEYS
from nanopause.runs.record import SCHEDULE_KEYS

TIMELESS_KEYS = ("lr", "adam_lr", "weight_decay", *SCHEDULE_KEYS)  # a step takes as long whatever these are


def kind_of_step(run: Run, job: dict[str, Any], paused: bool) -> str:
    """Equal for steps that do the same work on the same machine, whichever run took them."""
    keys = run.keys | {key: job[key] for key in ("code", "device", "ranks", *SPEED_KEYS)}
    for change in reversed(run.record.get("changes", [])):
        if change["key"] == "precision" and job["step"] < change["step"]:
            keys["precision"] = change["before"]
    ignored = TIMELESS_KEYS if paused else (*TIMELESS_KEYS, *PAUSE_KEYS)
    return repr((paused, [(key, keys[key]) for key in sorted(keys) if key not in ignored]))


def timed_steps(run: Run) -> Iterator[tuple[str | None, int, float]]:
    """Each log entry's kind of step, number and seconds. An entry after a gap in the log is of no kind."""
    jobs = run.jobs
    taken_by = np.zeros(run.step + 1, int)
    for number, job in enumerate(jobs):
        taken_by[job["step"] + 1 :] = number
    kinds = [{paused: kind_of_step(run, job, paused) for paused in (False, True)} for job in jobs]

    step, seconds = 0, 0.0
    for entry in run.log:
        kind = kinds[taken_by[entry["step"]]][entry["free_pause"]] if entry["step"] == step + 1 else None
        yield kind, entry["step"], entry["seconds"] - seconds
        step, seconds = entry["step"], entry["seconds"]


def set_times(runs: list[Run]) -> None:
    """A stall, a restart or a busy machine only ever adds time, so a step costs the lower quartile of its kind."""
    seen = defaultdict(set)  # a set, since a branch's log repeats its control's
    for run in runs:
        for kind, step, seconds in timed_steps(run):
            seen[kind].add((step, seconds))
    price = {kind: float(np.quantile([seconds for _, seconds in steps], 0.25)) for kind, steps in seen.items()}
    for run in runs:
        run.seconds = sum(price[kind] if kind else seconds for kind, _, seconds in timed_steps(run))
