"""The paper's accounting: each arm against the control at equal tokens, equal time and equal FLOPs."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from nanopause.comparison.arms import Arm, distinct_names, find_controls, sort_into_arms
from nanopause.comparison.difference import ABOUT_EQUAL, Difference, Line, Pairing, difference_at, fit_line, pair
from nanopause.comparison.records import (
    Run,
    changed_keys,
    changed_origins,
    changed_speed_keys,
    check_comparable,
    read_run,
)
from nanopause.comparison.timing import set_times
from nanopause.evaluation.intervals import RISK

COSTS = {"tokens": "tokens", "seconds": "time", "flops": "FLOPs"}  # as the log and the reader name them

# Not PAUSE_KEYS: a fork adds its own keys to those so that they branch, and their gain is not the pause's.
FORMS_OF_PAUSE = ("pause_start", "shared_ffn", "pause_window", "pause_from_token", "state_layers")


@dataclass(frozen=True)
class Finding:
    """One arm against the control."""

    arm: Arm
    pairing: Pairing
    differs: list[str]  # everything that sets it apart
    method: str | None  # "the pause" or "split depth", if nothing else does beside each side's best of a sweep
    machines: set[str]
    at_equal: dict[str, Difference]  # by cost, where it is known

    @property
    def seeds_tested(self) -> bool:
        return len(self.pairing.mine) > 1


@dataclass(frozen=True)
class Report:
    arms: list[Arm]
    unfinished: dict[str, Run]  # by label
    control: Arm | None = None  # None if no run has finished
    longer: Arm | None = None
    line: Line | None = None
    findings: tuple[Finding, ...] = ()

    def finding(self, arm: Arm) -> Finding | None:
        return next((finding for finding in self.findings if finding.arm is arm), None)

    def pairing(self, arm: Arm) -> Pairing:
        assert self.control
        return pair(arm, self.control, self.longer)


def read_runs(folders: list[Path], defaults: dict[str, Any]) -> list[Run]:
    """A folder of runs, such as a comparison's, stands for all of them."""
    runs = []
    for folder in folders:
        inside = [] if (folder / "run.json").exists() else sorted(path.parent for path in folder.glob("*/run.json"))
        runs += [read_run(path, defaults) for path in inside or [folder]]
    for run in runs:
        check_comparable(runs[0], run)
    return runs


def make_report(runs: list[Run]) -> Report:
    set_times([run for run in runs if run.finished])
    ended = sort_into_arms([run for run in runs if run.finished or run.diverged])
    arms = [arm for arm in ended if all(run.finished for run in arm.runs.values())]
    counted = {run.folder for arm in arms for seeds in arm.tried for run in seeds.values()}
    rest = [run for run in runs if run.folder not in counted]
    labels = distinct_names([run.folder for run in rest] + [arm.first.stem for arm in arms])
    unfinished = dict(zip(labels, rest, strict=False))
    if not arms:
        return Report(arms, unfinished)

    control, lengths = find_controls(arms)
    longer = None if lengths[-1] is control else lengths[-1]
    line = fit_line(control, longer)
    pairings = [pair(arm, control, longer) for arm in arms if arm not in lengths]
    findings = []
    for pairing in pairings:
        # The arms share the risk, so that all their intervals hold at once. One seed makes no claim, and takes none.
        rivals = [other for other in pairings if len(other.mine) > 1 or len(pairing.mine) == 1]
        findings.append(examine(pairing, line, RISK / len(rivals)))
    return Report(arms, unfinished, control, longer, line, tuple(findings))


def examine(pairing: Pairing, line: Line | None, risk: float) -> Finding:
    arm, control = pairing.arm, pairing.control
    keys = changed_keys(arm.first, control.first)
    settings = [f"{key}={arm.first.keys[key]}" if key in arm.first.keys else f"no {key}" for key in keys]
    others = []
    for seed, run in pairing.mine.items():
        others += changed_origins(run, pairing.theirs[seed]) + changed_speed_keys(run, pairing.theirs[seed])

    method = None
    only_pause = not others and set(keys) <= {*FORMS_OF_PAUSE, *set(arm.swept).intersection(control.swept)}
    if only_pause and control.first.standard and not arm.first.standard:
        method = "split depth" if arm.first.keys.get("state_layers") else "the pause"

    timed = [*pairing.mine.values(), *pairing.theirs.values(), *(line.longer.runs.values() if line else ())]
    machines = {machine for run in timed for machine in run.machines}
    costs = [cost for cost in COSTS if cost != "seconds" or len(machines) == 1]
    found = {cost: difference_at(pairing.ratio(cost), pairing, line, risk) for cost in costs}
    at_equal = {cost: difference for cost, difference in found.items() if difference}
    return Finding(arm, pairing, settings + list(dict.fromkeys(others)), method, machines, at_equal)


def gain_kept(report: Report, finding: Finding) -> float | None:
    """A schedule's gain over the same variant's full pause, where that has a gain beyond the noise."""
    for full in report.findings:
        same_variant = set(changed_keys(full.arm.first, finding.arm.first)) <= {"pause_start", *full.arm.swept}
        if same_variant and full.arm.first.keys["pause_start"] == 0 and not finding.arm.first.standard:
            gain = full.at_equal.get("tokens")
            if gain and max(gain.interval or [gain.value]) < 0:
                return finding.pairing.gap / full.pairing.gap
    return None


def row_of(report: Report, arm: Arm) -> dict[str, Any]:
    """An arm's line of report.jsonl."""
    losses, pairing = [run.loss for run in arm.runs.values()], report.pairing(arm)
    row: dict[str, Any] = dict(run=arm.name, seeds=len(losses), loss=fmean(losses))
    row["bpb"] = fmean(run.log[-1]["val_bpb"] for run in arm.runs.values())
    row["spread"] = stdev(losses) if len(losses) > 1 else None
    row["extrapolated"] = []
    row |= {cost: pairing.ratio(cost) for cost in COSTS}
    if arm.swept:
        row |= dict(best=arm.point(arm.runs), best_at_edge=arm.edges, sweep=[])
        for runs in arm.tried:
            loss = arm.sweep_loss(runs)
            row["sweep"].append(dict(settings=arm.point(runs), loss=loss if math.isfinite(loss) else None))
    finding, line = report.finding(arm), report.line
    if finding is None:
        return row

    row |= dict(differs=finding.differs, paired_seeds=list(pairing.mine), interval_from=[])
    for cost in COSTS:
        difference = finding.at_equal.get(cost)
        row[f"at_equal_{cost}"] = difference.value if difference else None
        row[f"interval_{cost}"] = difference.interval if difference else None
        if difference:
            row["interval_from"] = difference.sources
        if difference and line and not 1 - ABOUT_EQUAL <= row[cost] <= line.reach + 1e-9:
            row["extrapolated"].append(cost)
    row["break_even"] = row["at_equal_seconds"] - pairing.gap if "seconds" in finding.at_equal else None
    if (kept := gain_kept(report, finding)) is not None:
        row["gain_kept"] = kept
    return row


def unfinished_row(label: str, run: Run) -> dict[str, Any]:
    """The same for a run that has not finished, with its latest validation loss."""
    scored = [entry for entry in run.log if "val_loss" in entry]
    latest = scored[-1] if scored else {}
    row = dict(run=label, unfinished=True, step=run.step, steps=run.keys["steps"])
    return row | dict(loss=latest.get("val_loss"), bpb=latest.get("val_bpb"), scored_at=latest.get("step"))
