"""A report as Markdown: the runs, the sweep, the differences, and the verdict."""

import math
from typing import Any

from nanopause.comparison.arms import Arm
from nanopause.comparison.report import COSTS, Report, row_of, unfinished_row
from nanopause.comparison.verdict import answer, the_control, verdict
from nanopause.evaluation.tables import escaped, table_of, with_interval


def number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def spelled(point: dict[str, Any]) -> str:
    return escaped(", ".join(f"{key}={value}" for key, value in point.items()))


def bullets(notes: list[str]) -> str:
    return "\n".join(f"- {note}" for note in notes)


def runs_section(report: Report) -> list[str]:
    lines = []
    for arm in report.arms:
        row = row_of(report, arm)
        spread = f" ± {row['spread']:.4f}" if row["seeds"] > 1 else ""
        lines.append(
            {
                "Run": escaped(arm.name),
                "Best at": spelled(row.get("best", {})),
                "Seeds": str(row["seeds"]),
                "Loss": number(row["loss"], ".4f") + spread,
                "Bits a byte": number(row["bpb"], ".4f"),
                "Time": number(row["seconds"], ".2f"),
                "FLOPs": number(row["flops"], ".2f"),
                "Differs from the control in": escaped(", ".join(row.get("differs", []))),
            }
        )
    notes = ["Loss is in nats on the validation tokens, ± the standard deviation over seeds."]
    if report.control and len(report.arms) > 1:
        notes.append(f"Time and FLOPs are over those of {escaped(the_control(report))}.")
    runs = [run for arm in report.arms for run in arm.runs.values()]
    slowest = max(runs, key=lambda run: run.log[-1]["seconds"] / run.seconds)
    if (delay := slowest.log[-1]["seconds"] / slowest.seconds - 1) > 0.1 and len(report.arms) > 1:
        name = escaped(slowest.folder.name)
        notes.append(f"Time is that of undisturbed steps: by the clock, runs took up to {delay:.0%} longer ({name}).")
    if len({run.record.get("flops_by", "formula") for run in runs}) > 1:
        notes.append(
            "These runs mix two ways of counting FLOPs, so their FLOPs cannot be compared exactly: format 1 used a "
            "formula that overcharges the second stream, and later runs count the forward that ran."
        )
    return [table_of(lines), bullets(notes)]


def sweep_section(arms: list[Arm]) -> list[str]:
    """A line for each point, and a column for each arm."""
    keys = list(dict.fromkeys(key for arm in arms for key in arm.swept))
    lines: dict[tuple[Any, ...], dict[str, str]] = {}
    for arm in arms:
        for runs in arm.tried:
            point, loss = arm.point(runs), arm.sweep_loss(runs)
            blank = {"Swept values": spelled(point)} | {escaped(other.name): "" for other in arms}
            place = tuple((point.get(key) is None, point.get(key)) for key in keys)
            cell = number(loss, ".4f") if math.isfinite(loss) else "diverged"
            if runs is arm.runs:
                cell += " best, at the edge" if arm.edges else " best"
            lines.setdefault(place, blank)[escaped(arm.name)] = cell
    seeds = sorted({seed for arm in arms for seed in arm.sweep_seeds})
    note = f"The whole sweep: the loss at each value, on {'seed' if len(seeds) == 1 else 'seeds'} {listed(seeds)}."
    return [table_of([lines[place] for place in sorted(lines)]), bullets([note])]


def listed(seeds: list[int]) -> str:
    return ", ".join(map(str, seeds))


def differences_section(report: Report) -> list[str]:
    lines, rows = [], [row_of(report, finding.arm) for finding in report.findings]
    for finding, row in zip(report.findings, rows, strict=True):
        line = {"Run": escaped(finding.arm.name), "On seeds": listed(row["paired_seeds"])}
        for cost, title in COSTS.items():
            difference = finding.at_equal.get(cost)
            cell = with_interval(difference.value, difference.interval) if difference else ""
            line[f"Equal {title}"] = f"{cell}*" if cost in row["extrapolated"] else cell
        line["Gain kept"] = number(row.get("gain_kept"), ".0%")
        line["Break-even"] = number(row["break_even"], ".4f")
        line["At equal time"] = "" if report.unfinished else answer(finding) or ""
        lines.append(line)

    notes = ["Equal: the loss minus the control's at that budget, so negative is a gain."]
    if any(row["interval_from"] for row in rows):
        notes.append("In brackets is a 95% interval. It allows for the number of arms and for picking a sweep's best.")
    sources = [row["interval_from"] for row in rows]
    if ["documents"] in sources or ["rows"] in sources:
        notes.append("On one seed it covers the choice of validation text, and not that of the seed.")
    if older := [row["run"] for row in rows if row["interval_from"] == ["seeds"]]:
        notes.append(f"For want of losses by document, it is from seeds alone for {escaped(', '.join(older))}.")
    if any("rows" in used for used in sources):
        notes.append("There are few validation documents, so rows stand in, and it speaks of these documents only.")
    if any(row["break_even"] is not None for row in rows):
        notes.append("Break-even is the gain at equal tokens that would make up for the extra time.")
    if any("gain_kept" in row for row in rows):
        notes.append("Gain kept is the gain at equal tokens over that of the same variant from step 0.")
    if report.line:
        notes.append(f"The control's loss changes by {report.line.slope:+.4f} nats a doubling of tokens.")
    if any(row["extrapolated"] for row in rows):
        notes.append("A star marks a budget outside those of the two controls.")
    return [table_of(lines), bullets(notes)]


def unfinished_section(report: Report) -> list[str]:
    lines = []
    for label, run in report.unfinished.items():
        row = unfinished_row(label, run)
        lines.append(
            {
                "Unfinished run": escaped(label),
                "Step": f"{row['step']} of {row['steps']}" + (", diverged" if run.diverged else ""),
                "Latest loss": number(row["loss"], ".4f"),
                "Bits a byte": number(row["bpb"], ".4f"),
                "Scored at step": number(row["scored_at"], "d"),
            }
        )
    return [table_of(lines)]


def as_markdown(report: Report) -> str:
    parts = runs_section(report) if report.arms else []
    if swept := [arm for arm in report.arms if arm.swept]:
        parts += sweep_section(swept)
    if report.findings:
        parts += differences_section(report)
    if report.unfinished:
        parts += unfinished_section(report)
    return "\n\n".join([*parts, escaped(verdict(report))])


def as_rows(report: Report) -> list[dict[str, Any]]:
    rows = [row_of(report, arm) for arm in report.arms]
    rows += [unfinished_row(label, run) for label, run in report.unfinished.items()]
    return [*rows, {"verdict": verdict(report)}]
