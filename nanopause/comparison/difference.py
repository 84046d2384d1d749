"""An arm's loss minus the control's at an equal budget, with its interval.

The control's loss at another budget is read from a line in log2(tokens) through its two cooled endpoints. So the
difference is a weighted sum of three runs' losses, and taking that sum within each seed and within each validation
document cancels the luck that they share and leaves the line's own error in the spread.
"""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nanopause.comparison.arms import Arm, Seeds
from nanopause.evaluation.intervals import choose_units, seed_margin, text_margin

ABOUT_EQUAL = 0.05  # a cost this near the control's needs no line


@dataclass(frozen=True)
class Line:
    longer: Arm
    reach: float  # its tokens over the control's
    slope: float  # nats a doubling, below 0


@dataclass(frozen=True)
class Pairing:
    """An arm's runs and the control's on the same seeds."""

    arm: Arm
    control: Arm
    mine: Seeds
    theirs: Seeds

    @property
    def gap(self) -> float:
        return fmean(self.mine[seed].loss - self.theirs[seed].loss for seed in self.mine)

    def ratio(self, cost: str) -> float:
        return fmean(self.mine[seed].cost(cost) / self.theirs[seed].cost(cost) for seed in self.mine)


class Term(NamedTuple):
    weight: float
    arm: Arm
    runs: Seeds


@dataclass(frozen=True)
class Difference:
    value: float
    interval: list[float] | None
    sources: list[str]  # of the interval: seeds, and documents or rows
    line_untested: bool  # the longer control lacks these seeds, so the interval allows for any likely line


def pair(arm: Arm, control: Arm, longer: Arm | None = None) -> Pairing:
    """Two or more seeds that took no part in a sweep are used alone, since they owe nothing to the pick."""
    runs = arm.runs
    if runs.keys().isdisjoint(control.runs):  # independent runs may be paired in any order
        runs = dict(zip(sorted(control.runs), runs.values(), strict=False))
    sides = [arm, control, longer] if longer else [arm, control]
    shared = runs.keys() & control.runs.keys()
    fresh = shared.difference(*(side.sweep_seeds for side in sides))
    seeds = sorted(fresh if len(fresh) >= 2 else shared)
    mine, theirs = ({seed: side[seed] for seed in seeds} for side in (runs, control.runs))
    return Pairing(arm, control, mine, theirs)


def fit_line(control: Arm, longer: Arm | None) -> Line | None:
    """None unless training for longer helped."""
    if longer is None:
        return None
    pairing = pair(longer, control)
    reach = pairing.ratio("tokens")
    return Line(longer, reach, pairing.gap / math.log2(reach)) if pairing.gap < 0 else None


def steepest_slope(control: Seeds) -> float:
    """The training loss's fall over a run's second half. That doubling has the cooldown, so the next gives less."""
    falls = []
    for run in control.values():
        losses, half = [entry["loss"] for entry in run.log], max(1, len(run.log) // 2)
        width = max(1, len(losses) // 20)
        falls.append(fmean(losses[half - width : half]) - fmean(losses[-width:]))
    return -max(0.0, fmean(falls))


def margins_of(terms: list[Term], seeds: list[int], seed_risk: float, text_risk: float) -> dict[str, float]:
    """The margin of a weighted sum of losses from each source of error that can be measured."""
    sums = np.array([sum(term.weight * term.runs[seed].loss for term in terms) for seed in seeds])
    margins = {"seeds": seed_margin(sums, seed_risk)}
    scored = [(term.weight, term.runs[seed].pieces) for term in terms for seed in seeds]
    saved = [(weight, pieces) for weight, pieces in scored if pieces is not None]
    if len(saved) == len(scored) and len({pieces["tokens"].tobytes() for _, pieces in saved}) == 1:
        layout = saved[0][1]
        unit, numbers = choose_units(layout["document"], layout["row"], layout["tokens"])
        nats = sum(weight * pieces["nats"] for weight, pieces in saved) / len(seeds)
        margins[unit] = text_margin(np.bincount(numbers, nats), np.bincount(numbers, layout["tokens"]), text_risk)
    return {source: margin for source, margin in margins.items() if margin is not None}


def reach_of(terms: list[Term], seeds: list[int], risk: float) -> tuple[float, float, list[str]]:
    """How far below and above a weighted sum of losses the truth may lie, and what that was measured over."""
    # The best of several settings is flattered by luck, so they share the risk. Fresh seeds are free of that luck, but
    # the validation text is the one that the best was picked on.
    shared_risk = risk / max(len(term.arm.tried) for term in terms)
    fresh = all(term.arm.sweep_seeds.isdisjoint(seeds) for term in terms)
    margins = margins_of(terms, seeds, risk if fresh else shared_risk, shared_risk)

    # Each margin keeps its own t, so that many documents cannot hide how little a few seeds say (Banerjee, 1961).
    below = above = margin = math.hypot(*margins.values())

    # Fresh seeds test only the point that was picked, and the runner-up may be the true best. The difference from that
    # one has the added noise of two runs on each of the sweep's seeds, and each may be as noisy as the whole sum.
    for term in terms:
        if fresh and term.arm.sweep_seeds:
            noise = margins.get("seeds", 0.0) * math.sqrt(2 * len(seeds) / len(term.arm.sweep_seeds))
            further = max(0.0, math.hypot(margin, term.weight * noise) - margin - abs(term.weight) * term.arm.lead)
            if term.weight > 0:
                below += further
            else:
                above += further
    return below, above, list(margins)


def difference_at(cost: float, pairing: Pairing, line: Line | None, risk: float) -> Difference | None:
    """Against the control on `cost` times its budget. None if nothing says what the control would reach there."""
    if line is None and abs(cost - 1) > ABOUT_EQUAL:
        return None
    seeds, doublings = list(pairing.mine), math.log2(cost)
    arm, control = Term(1.0, pairing.arm, pairing.mine), Term(-1.0, pairing.control, pairing.theirs)
    if line and doublings and line.longer.runs.keys() >= set(seeds):
        share = doublings / math.log2(line.reach)
        terms = [arm, control._replace(weight=share - 1), Term(-share, line.longer, line.longer.runs)]
        value = fmean(sum(term.weight * term.runs[seed].loss for term in terms) for seed in seeds)
        likely, untested = [value], False
    else:
        terms = [arm, control]
        value = pairing.gap - (line.slope * doublings if line else 0.0)
        likely, untested = [value, pairing.gap, pairing.gap - steepest_slope(pairing.theirs) * doublings], cost != 1
    below, above, sources = reach_of(terms, seeds, risk)
    interval = [min(likely) - below, max(likely) + above] if sources else None
    return Difference(value, interval, sources, untested)
