"""Does the pause pay here? Run the paper's experiment at your size, alone or under torchrun.

    python compare.py config/small_21m.py --out out/compare --seeds 0,1,2
    python compare.py config/small_21m.py --out out/compare --plan             # the runs and their cost, no more
    python compare.py --out out/mine --arm "token: pause_start=0.425 pause_from_token=True"
    python compare.py --out out/tuned --sweep lr=0.005,0.01,0.02 --confirm_seeds 1,2,3
    python compare.py --out out/mine --only control_seed0                      # or a number from the plan
    python compare.py --out out/report --report out/a out/b out/c              # any runs, finished or not

It takes train.py's configs and flags. The same command again resumes.
"""

import gc
import json
import math
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from nanopause.comparison.design import Design, Keys, parse_arm, parse_sweeps, schedule_arms
from nanopause.comparison.figure import draw
from nanopause.comparison.plan import Job, branch_point, check_epochs, describe, make_plan
from nanopause.comparison.records import DIVERGED
from nanopause.comparison.report import make_report, read_runs
from nanopause.comparison.text import as_markdown, as_rows
from nanopause.configurator import fill, parse_flags, read_configs
from nanopause.data.dataset import Dataset, in_use
from nanopause.devices.fast_path import DeviceSettings
from nanopause.devices.ranks import on_first_rank, rank
from nanopause.errors import Diverged, UserError, say, script
from nanopause.files import write_text
from nanopause.model import Config
from nanopause.train import Settings, configure, train

DEFAULTS = asdict(Config()) | asdict(Settings())  # for the keys that an older run's record lacks


@dataclass(frozen=True)
class Options:
    schedules: list[float] | None = None  # values of pause_start; None: 0, 0.425 and 0.75, unless you name arms
    with_shared_ffn: bool = True  # run each schedule with the shared FFN too
    arm: list[str] = field(default_factory=list)  # "NAME: key=value key=value"; repeat it for more
    longer: float = 1.5  # the longer control's steps over the control's
    seeds: list[int] | None = None  # None: just --seed
    control_seeds: list[int] = field(default_factory=list)  # more seeds of the control alone, for its spread
    sweep: list[str] = field(default_factory=list)  # KEY=A,B,C: every arm at every value; repeat it for more keys
    confirm_seeds: list[int] = field(default_factory=list)  # after the sweep, these seeds at each arm's best values
    once: list[str] = field(default_factory=list)  # arms to run on the first seed only, at the control's best values
    plan: bool = False  # print the plan and stop
    only: str | None = None  # train just this run or this arm, by name or number, as in a job array
    report: list[Path] = field(default_factory=list)  # train nothing, and report on these runs or comparisons
    json: bool = False


def design_of(options: Options, base: Settings) -> Design:
    longer = round(options.longer * base.steps)
    if longer <= base.steps:
        raise UserError(f"--longer={options.longer} makes the longer control no longer: raise it, or steps")
    schedules = options.schedules
    if schedules is None:
        schedules = [] if options.arm else [0, 0.425, 0.75]
    arms = {"control": {}, "control_long": {"steps": longer}} | schedule_arms(schedules, options.with_shared_ffn)
    for text in options.arm:
        name, overrides = parse_arm(text, list(arms), [Config, Settings])
        arms[name] = overrides
    points = parse_sweeps(options.sweep, [Config, Settings])
    once = ",".join(options.once).replace(",", " ").split()
    return Design(arms, points, options.seeds or [base.seed], options.control_seeds, options.confirm_seeds, once)


def shared_values(values: Keys, design: Design) -> tuple[Keys, Dataset]:
    """What all runs start from: the control's settings, with its choice of precision and compiling, and its data."""
    if values.get("resume_from"):
        raise UserError("compare.py does its own branching: use --init_from to start every run from a checkpoint")
    values = values | {"pause_start": 1.0}
    out, begun = Path(values["out"]), []  # a comparison that has begun keeps the choice that it made then
    for arm, overrides in design.arms.items():
        if overrides.keys().isdisjoint({"precision", "compile"}):
            begun += sorted([*out.glob(f"{arm}_seed*/run.json"), *out.glob(f"{arm}@*/run.json")])
    folder = begun[0].parent if begun else out / "control"
    control, _, data = configure(values | design.points[0] | {"out": str(folder)})
    return values | {"precision": control.precision, "compile": control.compile}, data


def run_job(job: Job, data: Dataset, deadline: float, may_diverge: bool) -> bool:
    """Returns False if it was asked to stop."""
    say(f"\n{job.out.name}")
    if job.diverged:
        say(f"it diverged: to try it again, remove {job.out / DIVERGED}")
        return True
    settings = replace(job.settings, resume_from=on_first_rank(partial(branch_point, job)))
    if settings.max_minutes:  # is for the whole comparison
        settings = replace(settings, max_minutes=max(1e-9, (deadline - time.monotonic()) / 60))
    try:
        return train(settings, job.config, data)
    except Diverged as error:
        if not may_diverge:
            raise
        say("it diverged, so the sweep goes on without it")  # a rate that is too high is one of a sweep's results
        on_first_rank(partial(write_text, job.out / DIVERGED, f"{error}\n"))
        return True
    finally:
        gc.collect()


def run_comparison(values: Keys, options: Options) -> list[Path]:
    """Train what is asked for. Returns every run's folder, or none if there is to be no report yet."""
    base = fill(Settings, values)
    deadline = time.monotonic() + 60 * (base.max_minutes or math.inf)
    design = design_of(options, base)
    values, data = shared_values(values, design)
    plan = partial(make_plan, design, values, configure, DEFAULTS)
    jobs = plan()
    check_epochs(jobs, data)
    if options.plan and rank() == 0 and not options.json:
        print(describe(jobs, data))
    else:
        say(describe(jobs, data))

    chosen = [number for number, job in enumerate(jobs) if options.only in (None, str(number), *job.names)]
    if not chosen:
        raise UserError(f"the plan has no run {options.only}: give a name or a number from it")
    if options.plan:
        return []
    swept = design.sweep() if options.sweep else []
    for number in chosen:
        if jobs[number].waits:
            jobs = plan()
        if jobs[number].waits:
            reason = f"{jobs[number].out.name} waits for the sweep's result: finish the sweep's runs first"
            if number == chosen[0]:
                raise UserError(reason)
            say(reason)
            return []
        if not run_job(jobs[number], data, deadline, may_diverge=jobs[number].trial in swept):
            return []
    return [] if options.only else [job.out for job in jobs]


def write_report(folders: list[Path], out: Path, as_json: bool) -> None:
    report = make_report(read_runs(folders, DEFAULTS))
    text, lines = as_markdown(report), "\n".join(map(json.dumps, as_rows(report)))
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "report.md", f"{text}\n")
    write_text(out / "report.jsonl", f"{lines}\n")
    if find_spec("matplotlib"):
        draw(report, out / "report.png")
    print(lines if as_json else f"\n{text}")


@script
def main() -> None:
    files, flags = parse_flags(__doc__, Options, Config, Settings, DeviceSettings)
    options = fill(Options, flags)
    if "out" not in flags:
        raise UserError("name a folder for the comparison: python compare.py [CONFIG...] --out DIR")
    if not find_spec("matplotlib"):
        say('there will be no figure: for one, run pip install ".[plot]" in a nanopause clone')
    folders = options.report
    if not folders:
        values = read_configs(files, Config, Settings) | flags
        with in_use(fill(Settings, values).data):  # between runs too
            folders = run_comparison(values, options)
    if folders and rank() == 0:
        write_report(folders, Path(flags["out"]), options.json)


if __name__ == "__main__":
    main()
