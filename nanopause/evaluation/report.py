"""The paper's accounting: each arm against the control at equal tokens, equal time and equal FLOPs."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from nanopause.configurator import fill
from nanopause.errors import UserError
from nanopause.evaluation.tables import markdown
from nanopause.files import read_versioned
from nanopause.model import PAUSE_KEYS, Config
from nanopause.runs.checkpoint import FORMAT
from nanopause.runs.log import read_log
from nanopause.runs.record import FREE_KEYS, differences
from nanopause.train import Settings

COSTS = ("tokens", "seconds", "flops")


@dataclass
class Arm:
    """Runs that differ only in their seed."""

    name: str
    keys: dict[str, Any]
    logs: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # by seed
    machines: set[str] = field(default_factory=set)

    def final(self, key: str) -> list[float]:
        return [log[-1][key] for log in self.logs.values()]

    @property
    def standard(self) -> bool:
        return not next(iter(self.logs.values()))[-1]["free_pause"]

    def paired(self, control: "Arm", key: str) -> tuple[float, float]:
        """Both arms' means, over the seeds that they share if there are any: a branch shares its control's luck."""
        shared = self.logs.keys() & control.logs.keys()
        mine, theirs = (fmean(arm.logs[seed][-1][key] for seed in shared or arm.logs) for arm in (self, control))
        return mine, theirs

    def minus(self, control: "Arm") -> float:
        mine, theirs = self.paired(control, "val_loss")
        return mine - theirs

    def over(self, control: "Arm", cost: str) -> float:
        mine, theirs = self.paired(control, cost)
        return mine / theirs

    def differs_only_in(self, other: "Arm", *keys: str) -> bool:
        return not differences(self.keys, other.keys, keys)


def read_arms(folders: list[Path]) -> list[Arm]:
    arms: list[Arm] = []
    first: dict[str, Any] = {}
    for folder in folders:
        if not (folder / "run.json").is_file():
            raise UserError(f"{folder} is not a run: give the --out folders of train.py")
        facts, log = read_versioned(folder / "run.json", FORMAT), read_log(folder)
        keys = asdict(fill(Config, facts["model"])) | asdict(fill(Settings, facts["train"]))
        if not log or log[-1]["step"] != keys["steps"]:
            raise UserError(f"{folder} has not finished its {keys['steps']} steps: resume it first")
        terms = {"the data": facts["data_fingerprint"]} | {
            k: keys[k] for k in ("eval_tokens", "seq_len", "batch_tokens")
        }
        first = first or terms
        if found := differences(first, terms):
            raise UserError(f"{folder} cannot be compared with {folders[0]}: {'; '.join(found)}")
        seed = keys.pop("seed")
        keys = {key: value for key, value in keys.items() if key not in FREE_KEYS}
        if all(arm.keys != keys for arm in arms):
            arms.append(Arm(folder.resolve().name.removesuffix(f"_seed{seed}"), keys))
        arm = next(arm for arm in arms if arm.keys == keys)
        if seed in arm.logs:
            raise UserError(f"{folder} repeats {arm.name} with the same seed: give each run once")
        arm.logs[seed] = log
        arm.machines |= {f"{job['ranks']} x {job['device']}" for job in facts["jobs"]}
    return arms


class Report:
    def __init__(self, arms: list[Arm]) -> None:
        standard = [arm for arm in arms if arm.standard]
        if not standard:
            raise UserError("none of these runs is a control: add one with --pause_start=1")
        kin = [arm for arm in standard if arm.differs_only_in(standard[0], "steps", "pause_start", *PAUSE_KEYS)]
        kin.sort(key=lambda arm: arm.keys["steps"])
        self.arms, self.control = arms, kin[0]
        self.longer = kin[-1] if kin[-1].keys["steps"] > kin[0].keys["steps"] else None

        # The control's loss at another budget is read from a line in log2(tokens) through its two cooled endpoints.
        self.reach = self.longer.over(self.control, "tokens") if self.longer else 1.0
        self.slope = self.longer.minus(self.control) / math.log2(self.reach) if self.longer else None

        repeated = [arm.final("val_loss") for arm in arms if len(arm.logs) > 1]
        freedom = sum(len(losses) - 1 for losses in repeated)
        self.noise = math.sqrt(sum(stdev(x) ** 2 * (len(x) - 1) for x in repeated) / freedom) if freedom else None
        self.rows = [self.row(arm) for arm in arms]

    def control_change(self, cost: float) -> float | None:
        """How the control's loss would change on `cost` times its budget."""
        return 0.0 if cost == 1 else None if self.slope is None else self.slope * math.log2(cost)

    def row(self, arm: Arm) -> dict[str, Any]:
        losses = arm.final("val_loss")
        row: dict[str, Any] = dict(run=arm.name, seeds=len(losses), loss=fmean(losses), bpb=fmean(arm.final("val_bpb")))
        row |= dict(spread=stdev(losses) if len(losses) > 1 else None, extrapolated=[])
        row |= {cost: arm.over(self.control, cost) for cost in COSTS}
        if arm is self.control or arm is self.longer:
            return row
        difference = arm.minus(self.control)
        for cost in COSTS:
            change = self.control_change(row[cost])
            row[f"at_equal_{cost}"] = None if change is None else difference - change
            row["extrapolated"] += [cost] * (change is not None and not 1 <= row[cost] <= self.reach)
        change = self.control_change(row["seconds"])
        row["break_even"] = None if change is None else -change
        fulls = [a for a in self.arms if a.keys["pause_start"] == 0 and a.differs_only_in(arm, "pause_start")]
        if fulls and not arm.standard and fulls[0].minus(self.control) < -2 * (self.noise or 0):
            row["gain_kept"] = difference / fulls[0].minus(self.control)
        return row

    def verdict(self) -> str:
        rows = [row for row, arm in zip(self.rows, self.arms, strict=True) if not arm.standard]
        if not rows:
            return "No run here uses the pause."
        if self.slope is None or self.slope >= 0:
            return (
                "No verdict: that takes a longer control that ends below the control, to price the pause's extra time."
            )
        if len({machine for arm in self.arms for machine in arm.machines}) > 1:
            return "No verdict: these runs were timed on different hardware. Read the column for equal FLOPs."
        best = min(rows, key=lambda row: row["at_equal_seconds"])
        lead = -best["at_equal_seconds"]
        side = "below" if lead > 0 else "above"
        result = f"At equal time the best arm, {best['run']}, ends {abs(lead):.4f} nats {side} the control"
        result += " (extrapolated)" * ("seconds" in best["extrapolated"])
        if self.noise is None:
            answer = "may pay" if lead > 0 else "does not pay"
            return f"The pause {answer} here, on one seed. {result}. Add --control_seeds=1 to measure the noise."
        margin = 2 * self.noise * math.sqrt(2 / best["seeds"])  # two standard errors of a difference of two means
        answer = (
            "The difference is within noise"
            if abs(lead) <= margin
            else f"The pause {'pays' if lead > 0 else 'does not pay'} here"
        )
        return f"{answer}. {result}, and the noise is {margin:.4f}."

    def table(self) -> str:
        def cell(row: dict[str, Any], key: str, form: str, cost: str = "") -> str:
            return "" if row.get(key) is None else format(row[key], form) + "*" * (cost in row["extrapolated"])

        columns = defaultdict(list)
        for row in self.rows:
            columns["Run"].append(row["run"])
            columns["Seeds"].append(str(row["seeds"]))
            columns["Loss"].append(cell(row, "loss", ".4f") + (f" ± {row['spread']:.4f}" if row["seeds"] > 1 else ""))
            columns["Bits a byte"].append(cell(row, "bpb", ".4f"))
            columns["Time"].append(cell(row, "seconds", ".2f"))
            columns["FLOPs"].append(cell(row, "flops", ".2f"))
            for cost, title in zip(COSTS, ("tokens", "time", "FLOPs"), strict=True):
                columns[f"Equal {title}"].append(cell(row, f"at_equal_{cost}", "+.4f", cost))
            columns["Gain kept"].append(cell(row, "gain_kept", ".0%"))
            columns["Break-even"].append(cell(row, "break_even", ".4f", "seconds"))
        return markdown(columns)

    def __str__(self) -> str:
        notes = ["Equal: loss minus the control's at that budget. Break-even: the gain that would pay for the time."]
        notes += ["± is the standard deviation over seeds. * is extrapolated past the two controls."]
        notes += [f"The control's loss changes by {self.slope:+.4f} nats a doubling of tokens."] if self.slope else []
        return "\n\n".join([self.table(), "\n".join(notes), self.verdict()])
