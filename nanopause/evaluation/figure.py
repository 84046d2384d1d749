"""A comparison's picture: loss curves, the difference from the control, and final loss against time."""

from pathlib import Path
from typing import Any

import numpy as np

from nanopause.errors import require
from nanopause.evaluation.report import Report

COLOURS = [f"C{i}" for i in range(10) if i != 7]  # grey is the longer control's


def validation_curve(log: list[dict[str, Any]]) -> dict[int, float]:
    return {entry["tokens"]: entry["val_loss"] for entry in log if "val_loss" in entry}


def draw(report: Report, path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(15, 5), layout="constrained")
    curves, gaps, finals = figure.subplots(1, 3)
    control, base = report.control, float(np.mean(report.control.final("val_loss")))
    late_gaps, late_losses = [0.0], []
    others = [arm for arm in report.arms if arm is not control and arm is not report.longer]
    for arm, row in zip(report.arms, report.rows, strict=True):
        index = others.index(arm) if arm in others else None
        colour = "black" if arm is control else "grey" if index is None else COLOURS[index % len(COLOURS)]
        dashes = "--" if (index or 0) >= len(COLOURS) else "-"
        style = dict(color=colour, linewidth=1.2, linestyle=dashes, zorder=2 + (arm is control))
        seed = next((seed for seed in arm.logs if seed in control.logs), next(iter(arm.logs)))
        log = arm.logs[seed]

        width = max(1, len(next(iter(control.logs.values()))) // 50)  # the same running mean for every arm
        width = min(width, len(log))
        loss = np.convolve([entry["loss"] for entry in log], np.ones(width) / width, "valid")
        curves.plot([entry["tokens"] for entry in log[width - 1 :]], loss, label=arm.name, **style)
        late_losses += loss[len(loss) // 8 :].tolist()
        switch = next((entry["tokens"] for entry in log if entry["free_pause"]), None)
        for axes in (curves, gaps) if switch and not log[0]["free_pause"] else ():
            axes.axvline(switch, color="grey", linestyle=":", linewidth=0.8)

        if arm is not report.longer:
            mine, theirs = (
                validation_curve(log),
                validation_curve(control.logs.get(seed) or next(iter(control.logs.values()))),
            )
            shared = sorted(mine.keys() & theirs.keys())
            gap = [mine[tokens] - theirs[tokens] for tokens in shared]
            gaps.plot(shared, gap, marker=".", **style)
            late_gaps += gap[-1:]
        finals.errorbar(row["seconds"], base + arm.minus(control), row["spread"], color=colour, marker="o", capsize=3)

    if report.slope is not None:
        for end, linestyle in ((max(row["seconds"] for row in report.rows), ":"), (report.reach, "-")):
            costs = np.linspace(1, end)
            finals.plot(costs, base + report.slope * np.log2(costs), color="grey", linestyle=linestyle, zorder=1)
    margin = 0.05 * (max(late_losses) - min(late_losses)) + 1e-3
    curves.set(title="Training loss (dotted: a switch)", xlabel="tokens", ylabel="nats")
    curves.set_ylim(min(late_losses) - margin, max(late_losses) + margin)
    gaps.set(title="Validation loss minus the control's", xlabel="tokens", ylabel="nats")
    reach = 1.6 * max(1e-3, *np.abs(late_gaps))  # a spike may leave the frame, so that the endings can be seen
    gaps.set_ylim(-reach, reach)
    finals.set(title="Final loss: below the control's line, it pays", xlabel="training time over the control's")
    figure.legend(loc="outside lower center", ncols=min(6, len(report.arms)), frameon=False)
    figure.savefig(path, dpi=110)
