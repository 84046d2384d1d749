"""Runs sorted into arms, each with the settings that a sweep tried and the best of them."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from nanopause.comparison.records import Run, changed_keys, changed_origins
from nanopause.errors import UserError

Seeds = dict[int, Run]  # runs that differ only in their seed


def any_run(runs: Seeds) -> Run:
    return next(iter(runs.values()))


@dataclass(eq=False)
class Arm:
    name: str
    tried: list[Seeds] = field(default_factory=list)  # one entry, or one for each point of a sweep

    @cached_property
    def sweep_seeds(self) -> set[int]:
        """The seeds on which the best was picked, and which therefore flatter it."""
        if len(self.tried) == 1:
            return set()
        seeds = [set(runs) for runs in self.tried]
        return set.intersection(*seeds) or set.union(*seeds)

    def sweep_loss(self, runs: Seeds) -> float:
        return fmean(runs[seed].loss for seed in self.sweep_seeds & runs.keys() or runs)

    @cached_property
    def runs(self) -> Seeds:
        """Those at the best point."""
        return min(self.tried, key=self.sweep_loss)

    @property
    def lead(self) -> float:
        """How far the best point was below the next best, on the sweep's seeds."""
        others = [self.sweep_loss(runs) for runs in self.tried if runs is not self.runs]
        return min(others, default=math.inf) - self.sweep_loss(self.runs)

    @property
    def first(self) -> Run:
        return any_run(self.runs)

    @cached_property
    def swept(self) -> list[str]:
        changed = {key for runs in self.tried for key in changed_keys(any_run(runs), self.first)}
        return [key for key in self.first.keys if key in changed]

    def point(self, runs: Seeds) -> dict[str, Any]:
        return {key: any_run(runs).keys[key] for key in self.swept}

    @property
    def edges(self) -> list[str]:
        """The keys whose best value is the lowest or highest tried. None can go below 0, so that is no edge."""
        found = []
        for key, best in self.point(self.runs).items():
            values = [self.point(runs)[key] for runs in self.tried]
            if (
                all(type(value) in (int, float) for value in values)
                and best != 0
                and best in (min(values), max(values))
            ):
                found.append(key)
        return found


def belongs(run: Run, arm: Arm) -> bool:
    """A comparison's folders name the arm and the swept keys. Any other run joins the runs that it repeats."""
    for other in map(any_run, arm.tried):
        changed = set(changed_keys(run, other))
        named = re.findall(r"@(\w+)=", run.folder.name + other.folder.name)
        if run.stem == other.stem and changed.issubset(named):
            return True
        if not changed and not changed_origins(run, other):
            return True
    return False


def sort_into_arms(runs: list[Run]) -> list[Arm]:
    arms: list[Arm] = []
    for run in runs:
        arm = next((arm for arm in arms if belongs(run, arm)), None)
        if arm is None:
            arms.append(arm := Arm(run.stem.name))
        seeds = next((seeds for seeds in arm.tried if not changed_keys(run, any_run(seeds))), None)
        if seeds is None:
            arm.tried.append(seeds := {})
        if run.seed in seeds:
            raise UserError(f"{run.folder} repeats {seeds[run.seed].folder} with the same seed: give each run once")
        seeds[run.seed] = run

    stems = [arm.first.stem for arm in arms]
    paths = [arm.first.stem if stems.count(arm.first.stem) == 1 else arm.first.folder for arm in arms]
    for arm, name in zip(arms, distinct_names(paths), strict=True):
        arm.name = name
    return arms


def distinct_names(paths: list[Path]) -> list[str]:
    """For each path, its shortest ending that no other has."""
    endings = [["/".join(path.parts[-n:]) for n in range(1, len(path.parts))] for path in paths]
    counts = Counter(ending for options in endings for ending in options)
    unique = ([ending for ending in options if counts[ending] == 1] for options in endings)
    return [options[0] if options else str(path) for options, path in zip(unique, paths, strict=True)]


def find_controls(arms: list[Arm]) -> tuple[Arm, list[Arm]]:
    """The control, and all its lengths from the shortest up. Among runs that all pause, the first stands in."""
    first = min(arms, key=lambda arm: (not arm.first.standard, arm.first.stem.name != "control"))

    def only_length_differs(arm: Arm) -> bool:
        planned = arm.first.stem == first.first.stem.with_name("control_long")  # its code may be a later day's
        same_origins = planned or not changed_origins(arm.first, first.first)
        return same_origins and set(changed_keys(arm.first, first.first)) <= {"steps", *first.swept, *arm.swept}

    kin = [first, *(arm for arm in arms if arm.first.keys["steps"] != first.first.keys["steps"])]
    kin = sorted(filter(only_length_differs, kin), key=lambda arm: arm.first.keys["steps"])
    return first if first.first.stem.name == "control" else kin[0], kin
