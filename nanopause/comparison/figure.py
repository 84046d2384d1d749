"""A report's picture: loss curves, each arm's difference from the control, final loss against time, and the sweep."""

import math
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nanopause.comparison.arms import Arm
from nanopause.comparison.records import Run
from nanopause.comparison.report import COSTS, Report
from nanopause.errors import require
from nanopause.evaluation.tables import printable

COLOURS = [f"C{i}" for i in range(10) if i != 7]  # grey is the longer control's
CJK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei")  # for names that matplotlib's own cannot draw
Styles = dict[str, dict[str, Any]]  # by label


def legible(name: str) -> str:
    """Wrapped, so that a long name does not squeeze the panels."""
    return textwrap.fill(printable(name), 32)


def styles_of(report: Report) -> Styles:
    styles: Styles = {}
    if report.control:
        styles[report.control.name] = dict(color="black", zorder=3)
    if report.longer:
        styles[report.longer.name] = dict(color="grey")
    others = [arm.name for arm in report.arms if arm.name not in styles] + list(report.unfinished)
    for index, label in enumerate(others):
        turn, place = divmod(index, len(COLOURS))
        styles[label] = dict(color=COLOURS[place], linestyle=["-", "--", "-."][turn % 3])
    return styles


def shown_runs(report: Report) -> dict[str, Run]:
    """One run of each arm, all on the same seed where they have it."""
    seeds = list(report.control.runs) if report.control else []
    runs = {arm.name: next((arm.runs[seed] for seed in seeds if seed in arm.runs), arm.first) for arm in report.arms}
    return {label: run for label, run in (runs | report.unfinished).items() if run.log}


def validation_curve(run: Run) -> dict[int, float]:
    return {entry["tokens"]: entry["val_loss"] for entry in run.log if "val_loss" in entry}


def over_tokens(axes: Any, title: str) -> None:
    axes.set(title=title, xlabel="tokens", ylabel="nats")
    axes.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))


def training_loss(report: Report, styles: Styles, axes: Any) -> None:
    runs, late, title = shown_runs(report), [], "Training loss"
    longest = max((len(run.log) for run in runs.values()), default=0)
    for label, run in runs.items():
        width = max(1, min(longest // 60, len(run.log)))  # the same running mean for every run
        loss = np.convolve([entry["loss"] for entry in run.log], np.ones(width) / width, "valid")
        axes.plot([entry["tokens"] for entry in run.log[width - 1 :]], loss, linewidth=1.2, **styles[label])
        late += loss[len(loss) // 8 :].tolist()
        if run.log[-1]["free_pause"] and not run.log[0]["free_pause"]:
            switch = next(entry["tokens"] for entry in run.log if entry["free_pause"])
            axes.axvline(switch, color=styles[label]["color"], linestyle=":", linewidth=0.8)
            title = "Training loss (dotted: a switch)"
    if late:  # the first steps leave the frame, so that the rest can be seen
        margin = 0.05 * (max(late) - min(late)) + 1e-3
        axes.set_ylim(min(late) - margin, max(late) + margin)
    over_tokens(axes, title)


def validation_loss(report: Report, styles: Styles, axes: Any) -> None:
    for label, run in shown_runs(report).items():
        curve = validation_curve(run)
        axes.plot(list(curve), list(curve.values()), marker=".", linewidth=1.2, **styles[label])
    over_tokens(axes, "Validation loss")


def validation_gaps(report: Report, styles: Styles, axes: Any) -> None:
    endings = [-1e-3, 1e-3]
    for finding in report.findings:
        for seed, run in finding.pairing.mine.items():
            mine, theirs = validation_curve(run), validation_curve(finding.pairing.theirs[seed])
            shared = sorted(mine.keys() & theirs.keys())
            gaps = [mine[tokens] - theirs[tokens] for tokens in shared]
            axes.plot(shared, gaps, marker=".", linewidth=1, **styles[finding.arm.name])
            endings += gaps[-1:]
    margin = 0.6 * (max(endings) - min(endings))  # a spike may leave the frame, so that the endings can be seen
    axes.axhline(0, color="black", linewidth=1.2)
    over_tokens(axes, "Validation loss minus the control's, on each seed")
    axes.set_ylim(min(endings) - margin, max(endings) + margin)


def common_cost(report: Report) -> str:
    """Time, unless some runs were timed on other hardware."""
    return "seconds" if all(len(finding.machines) == 1 for finding in report.findings) else "flops"


def final_losses(report: Report, styles: Styles, axes: Any) -> None:
    cost, ratios = common_cost(report), []
    for arm in report.arms:
        pairing = report.pairing(arm)
        ratios.append(pairing.ratio(cost))
        axes.plot(ratios[-1], pairing.gap, marker="o", **styles[arm.name])
    title = "Final loss against cost"
    if report.line:
        title = "Final loss: below the controls' line is a gain"
        for budgets, linestyle in ((ratios, ":"), ([1, report.line.reach], "-")):
            costs = np.linspace(min(budgets), max(budgets))
            axes.plot(costs, report.line.slope * np.log2(costs), color="grey", linestyle=linestyle, zorder=1)
    axes.set(title=title, xlabel=f"training {COSTS[cost]} over the control's", ylabel="nats, minus the control's")


def intervals(report: Report, styles: Styles, axes: Any) -> None:
    cost = common_cost(report)
    if not any(cost in finding.at_equal for finding in report.findings):
        cost = "tokens"
    labels = []
    for place, finding in enumerate(report.findings):
        seeds, colour = len(finding.pairing.mine), styles[finding.arm.name]["color"]
        labels.append(f"{legible(finding.arm.name)} ({seeds} {'seeds' if seeds > 1 else 'seed'})")
        if difference := finding.at_equal.get(cost):
            axes.hlines(place, *difference.interval or (0, 0), color=colour, linestyle="-" if seeds > 1 else ":")
            axes.plot(difference.value, place, "o", color=colour, markerfacecolor=colour if seeds > 1 else "white")
    axes.axvline(0, color="black", linewidth=1.2)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set(
        title=f"At equal {COSTS[cost]}, with 95% intervals", xlabel="nats, minus the control's: left of 0 is a gain"
    )


def sweep_along(arm: Arm, key: str) -> dict[Any, float]:
    """The lowest loss at each value of one key."""
    losses: dict[Any, float] = {}
    for runs in arm.tried:
        value = arm.point(runs)[key]
        losses[value] = min(arm.sweep_loss(runs), losses.get(value, math.inf))
    return losses


def sweep(key: str, report: Report, styles: Styles, axes: Any) -> None:
    curves = {arm.name: sweep_along(arm, key) for arm in report.arms if key in arm.swept}
    values = sorted({value for curve in curves.values() for value in curve})
    for name, curve in curves.items():
        losses = [curve.get(value, math.inf) for value in values]  # an infinite loss is not drawn
        axes.plot(losses, marker=".", linewidth=1.2, **styles[name])
        axes.plot(np.argmin(losses), min(losses), marker="*", markersize=12, **styles[name])
    axes.set_xticks(range(len(values)), map(str, values))
    axes.set(title=f"The sweep of {key} (star: the best)", xlabel=key, ylabel="final validation loss, nats")


def draw(report: Report, path: Path) -> None:
    panels: list[Callable[[Report, Styles, Any], None]] = [training_loss, validation_loss]
    if report.findings and not report.unfinished:
        panels = [training_loss, validation_gaps, final_losses, intervals]
    panels += [partial(sweep, key) for key in dict.fromkeys(key for arm in report.arms for key in arm.swept)]
    columns = 2 if len(panels) in (2, 4) else 3
    rows, styles = math.ceil(len(panels) / columns), styles_of(report)

    matplotlib = require("matplotlib", "plot")
    installed = require("matplotlib.font_manager", "plot").get_font_names()
    fonts = ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed)]
    with matplotlib.rc_context({"font.family": fonts, "text.parse_math": False}):  # a name may hold dollar signs
        figure = require("matplotlib.figure", "plot").Figure(
            figsize=(5.5 * columns, 4.2 * rows + 0.6), layout="constrained"
        )
        for row, part in enumerate(figure.subfigures(rows, squeeze=False)[:, 0]):
            in_row = panels[row * columns : (row + 1) * columns]
            for panel, axes in zip(in_row, part.subplots(1, len(in_row), squeeze=False)[0], strict=True):
                panel(report, styles, axes)
        handles = [matplotlib.lines.Line2D([], [], **style) for style in styles.values()]
        legend = figure.legend(
            handles, ["name"] * len(styles), loc="outside lower center", ncols=2 * columns, frameon=False
        )
        for text, label in zip(legend.get_texts(), styles, strict=True):
            text.set_text(legible(label))  # given directly, a name that starts with an underscore is left out
        figure.savefig(path, dpi=100)
