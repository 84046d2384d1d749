"""What a report comes to, in words."""

import math

from nanopause.comparison.report import COSTS, Finding, Report, row_of

PAYS, LOSES, NOISE, UNTESTED = "pays", "does not pay", "within noise", "seeds not tested"


def answer(finding: Finding) -> str | None:
    """An arm's standing at equal time, if that is known."""
    difference = finding.at_equal.get("seconds")
    if difference is None:
        return None
    if not finding.seeds_tested or difference.interval is None:
        return UNTESTED
    low, high = difference.interval
    return PAYS if high < 0 else LOSES if low > 0 else NOISE


def value_at(finding: Finding, cost: str) -> float:
    return finding.at_equal[cost].value if cost in finding.at_equal else math.inf


def the_control(report: Report) -> str:
    assert report.control
    return "the control" if report.control.name == "control" else f"the control, {report.control.name}"


def figure(report: Report, finding: Finding, cost: str) -> str:
    """The difference, and everything that it is owed to."""
    difference = finding.at_equal[cost]
    remarks = []
    if difference.interval:
        low, high = difference.interval
        names = {"seeds": f"{len(finding.pairing.mine)} seeds"}
        sources = " and ".join(names.get(source, f"validation {source}") for source in difference.sources)
        remarks.append(f"95% interval of the difference {low:+.4f} to {high:+.4f}, over {sources}")
    if cost in row_of(report, finding.arm)["extrapolated"]:
        remarks.append("extrapolated")
    side = "below" if difference.value < 0 else "above"
    lead = f"{abs(difference.value):.4f} nats {side} {the_control(report)}"
    text = f"At equal {COSTS[cost]}, {finding.arm.name} ends {lead}"
    if remarks:
        text += f" ({'; '.join(remarks)})"
    return f"{text}. It differs from the control in {', '.join(finding.differs) or 'nothing that was recorded'}."


def headline(report: Report, finding: Finding) -> str:
    assert report.control
    standing = answer(finding)
    if standing == UNTESTED:
        return "No verdict from one seed: seeds were not tested."
    if standing == NOISE:
        return "The difference is within noise."
    subject = finding.method or f"the arm {finding.arm.name}, with all that it changes,"
    if tuned := [key for key in finding.arm.swept if key in report.control.swept]:
        subject = f"with each side at its best {' and '.join(tuned)}, {subject}"
    return f"{subject[0].upper()}{subject[1:]} {standing} here."


def why_untimed(machines: set[str]) -> str:
    if len(machines) > 1:
        return f"the runs were timed on different hardware ({'; '.join(sorted(machines))})"
    return "that takes a longer control that ends below the control, to price the difference in time"


def cautions(report: Report, finding: Finding) -> list[str]:
    """What could still overturn it, and how to find out."""
    control, standing = report.control, answer(finding)
    assert control
    found = []
    if edges := [f"{arm.name} ({key}={arm.first.keys[key]})" for arm in (finding.arm, control) for key in arm.edges]:
        found.append(f"The best is at the sweep's edge for {' and '.join(edges)}: widen it.")
    if standing == UNTESTED:
        found.append(f"To test them, add {'--confirm_seeds=1,2,3' if finding.arm.swept else '--seeds=0,1,2'}.")
    if standing == NOISE and finding.at_equal["seconds"].line_untested:
        found.append("A longer control on the same seeds would narrow the interval.")
    if standing == PAYS and not control.swept:
        found.append("The control's settings were not swept, and better ones may close the gap: try --sweep lr=A,B,C.")
    for other in report.findings:
        if other is finding:
            continue
        if value_at(other, "seconds") < value_at(finding, "seconds"):
            found.append(f"The arm {other.arm.name} ends lower ({answer(other)}).")
        elif standing == LOSES and answer(other) == NOISE:
            found.append(f"The arm {other.arm.name} is not ruled out (within noise).")
        elif answer(other) is None:
            found.append(f"The arm {other.arm.name} has no figure at equal time: {why_untimed(other.machines)}.")
    return found


def without_time(report: Report) -> str:
    """Why no arm can be judged at equal time, and what can be said."""
    machines = {machine for finding in report.findings for machine in finding.machines}
    sentences = [f"No verdict at equal time: {why_untimed(machines)}."]
    known = [cost for cost in ("flops", "tokens") if any(cost in finding.at_equal for finding in report.findings)]
    if known:
        best = min(report.findings, key=lambda finding: value_at(finding, known[0]))
        sentences.append(figure(report, best, known[0]))
        if not best.seeds_tested:
            sentences.append("That is one seed: seeds were not tested.")
    return " ".join(sentences)


def verdict(report: Report) -> str:
    if report.unfinished:
        return f"No verdict while a run has not finished: {', '.join(report.unfinished)}."
    if not report.findings:
        return "No verdict: that takes a control and a run that differs from it."
    timed = [finding for finding in report.findings if answer(finding)]
    if not timed:
        return without_time(report)
    proven = [finding for finding in timed if answer(finding) == PAYS]
    tested = [finding for finding in timed if finding.seeds_tested]
    best = min(proven or tested or timed, key=lambda finding: value_at(finding, "seconds"))
    return " ".join([headline(report, best), figure(report, best, "seconds"), *cautions(report, best)])
