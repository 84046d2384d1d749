"""Does the pause pay here? Run the paper's experiment at your size, alone or under torchrun.

    python compare.py config/small_21m.py --out out/compare --seeds 0,1
    python compare.py config/small_21m.py --out out/compare --plan             # the runs and their cost, no more
    python compare.py --out out/mine --arm "token: pause_start=0.425 pause_from_token=True"
    python compare.py --out out/mine --only control_seed0                      # or a number from the plan
    python compare.py --out out/report --report out/a out/b out/c              # any finished runs

It takes train.py's configs and flags. The same command again resumes.
"""

import dataclasses
import gc
import json
import re
import shlex
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nanopause.configurator import fill, parse_flags, read_configs
from nanopause.data.dataset import Dataset
from nanopause.devices.hardware import Hardware
from nanopause.devices.ranks import on_first_rank, rank
from nanopause.errors import UserError, say, script
from nanopause.evaluation.figure import draw
from nanopause.evaluation.report import Report, read_arms
from nanopause.evaluation.tables import markdown
from nanopause.files import write_text
from nanopause.model import PAUSE_KEYS, Config
from nanopause.runs.checkpoint import saved_steps, step_folder
from nanopause.runs.record import FREE_KEYS, SCHEDULE_KEYS, differences
from nanopause.train import Settings, configure, train


@dataclass(frozen=True)
class Options:
    schedules: list[float] | None = None  # values of pause_start; None: 0, 0.425 and 0.75, unless you name arms
    with_shared_ffn: bool = True  # run each schedule with the shared FFN too
    arm: list[str] = dataclasses.field(default_factory=list)  # "NAME: key=value key=value"; repeat it for more
    longer: float = 1.5  # the longer control's steps over the control's
    seeds: list[int] | None = None  # None: just --seed
    control_seeds: list[int] = dataclasses.field(default_factory=list)  # more seeds of the control alone, for the noise
    plan: bool = False  # print the plan and stop
    only: str | None = None  # train this one run, by name or number, as in a job array
    report: list[Path] = dataclasses.field(default_factory=list)  # train nothing, and report on these run folders
    json: bool = False


@dataclass
class Job:
    settings: Settings
    config: Config
    data: Dataset
    control: "Job | None" = None  # the run that it branches from
    start: int = 0  # at this step

    @property
    def out(self) -> Path:
        return Path(self.settings.out)

    @property
    def epochs(self) -> float:
        return self.settings.epochs(self.data, self.config.seq_len)

    @property
    def keys(self) -> dict[str, Any]:
        return asdict(self.config) | asdict(self.settings)


def arms_of(options: Options, steps: int) -> dict[str, dict[str, Any]]:
    """Each arm's overrides. The control comes first."""
    if round(options.longer * steps) <= steps:
        raise UserError(f"--longer={options.longer} makes the longer control no longer: raise it, or steps")
    arms: dict[str, dict[str, Any]] = {"control": {}, "control_long": {"steps": round(options.longer * steps)}}
    default: list[float] = [] if options.arm else [0, 0.425, 0.75]
    for shared in (False, True)[: 1 + options.with_shared_ffn]:
        for start in default if options.schedules is None else options.schedules:
            name = f"switch_{int(round(100 * start, 6))}" if start else "full"
            arms[name + "_shared" * shared] = {"pause_start": start, "shared_ffn": shared}
    for text in options.arm:
        name, _, overrides = text.partition(":")
        if not re.fullmatch(r"\w[\w.-]*", name) or name in arms or not overrides.strip():
            raise UserError(f'an arm needs a new name and overrides, as in --arm "late: pause_start=0.9", not "{text}"')
        flags = ["--" + word.removeprefix("--") for word in shlex.split(overrides)]
        arms[name] = parse_flags(None, Config, Settings, argv=flags)[1]
        if fixed := arms[name].keys() & {"data", "seq_len", "batch_tokens", "eval_tokens", "seed", "out"}:
            raise UserError(f"arm {name} sets {', '.join(fixed)}, which all arms must share: make it a plain flag")
        if arms[name].keys() & set(PAUSE_KEYS) and "pause_start" not in arms[name]:
            raise UserError(f"arm {name} starts from the control and would never use the pause: add pause_start to it")
    return arms


def make_plan(values: dict[str, Any], options: Options) -> list[Job]:
    if values.get("resume_from"):
        raise UserError("compare.py does its own branching: use --init_from to start every run from a checkpoint")
    base, jobs = fill(Settings, values), []
    seeds, arms = options.seeds or [base.seed], arms_of(options, base.steps)
    for seed in dict.fromkeys(seeds + options.control_seeds):
        family: list[Job] = []
        for name, overrides in arms.items() if seed in seeds else [("control", {})]:
            place = dict(seed=seed, out=str(Path(base.out, f"{name}_seed{seed}")))
            job = Job(*configure(values | {"pause_start": 1.0} | overrides | place))
            for other in family:
                if not differences(other.keys, job.keys, FREE_KEYS):
                    raise UserError(f"{job.out.name} is the same run as {other.out.name}: drop it or change it")
            if family:
                control, may_differ = family[0], {*FREE_KEYS, *SCHEDULE_KEYS, *PAUSE_KEYS}
                if not differences(control.keys, job.keys, may_differ):
                    job.control = control
                    job.start = min(job.settings.steps - 1, control.settings.shared_steps(job.settings))
                    pinned = sorted({*control.settings.save_at, job.start} - {0})
                    control.settings = replace(control.settings, save_at=pinned)
            family.append(job)
        jobs += family
    if min(job.epochs for job in jobs) <= 1 < (most := max(job.epochs for job in jobs)):
        raise UserError(
            f"only some runs would repeat data (the longest makes {most:.2f} epochs), which would count against them: "
            f"prepare more, or use --steps={int(base.steps / most)} or fewer"
        )
    return jobs


def describe(jobs: list[Job]) -> str:
    control = jobs[0].settings.flops(jobs[0].config)
    costs = [job.settings.flops(job.config, job.start) for job in jobs]
    columns = {
        "Number": [str(index) for index in range(len(jobs))],
        "Run": [job.out.name for job in jobs],
        "From": [f"{job.control.out.name}, step {job.start}" if job.control and job.start else "" for job in jobs],
        "Steps to train": [str(job.settings.steps - job.start) for job in jobs],
        "Epochs": [f"{job.epochs:.2f}" for job in jobs],
        "Cost": [f"{cost / control:.2f}" for cost in costs],
    }
    return f"{markdown(columns)}\nIn all {sum(costs):.2e} FLOPs, {sum(costs) / control:.2f} times the control's.\n"


def branch_point(job: Job) -> str | None:
    """The control's latest checkpoint that this job can go on from."""
    if not job.control or not job.start or saved_steps(job.out):
        return None
    steps = saved_steps(job.control.out)
    if max(steps, default=0) < job.start:
        raise UserError(
            f"{job.out.name} branches from step {job.start} of its control: run --only={job.control.out.name} first"
        )
    usable = [step for step in steps if step <= job.start]  # an arm that was added later may have to start further back
    return str(step_folder(job.control.out, usable[-1])) if usable else None


def run_jobs(jobs: list[Job]) -> bool:
    started = time.monotonic()
    for job in jobs:
        settings = replace(job.settings, resume_from=on_first_rank(partial(branch_point, job)))
        if settings.max_minutes:  # is for the whole comparison
            settings = replace(
                settings, max_minutes=max(1e-9, settings.max_minutes - (time.monotonic() - started) / 60)
            )
        say(f"\n{job.out.name}")
        if not train(settings, job.config, job.data):
            return False
        gc.collect()
    return True


def write_report(folders: list[Path], out: Path, as_json: bool) -> None:
    report = Report(read_arms(folders))
    out.mkdir(parents=True, exist_ok=True)
    lines = "\n".join(json.dumps(row) for row in [*report.rows, {"verdict": report.verdict()}])
    write_text(out / "report.md", f"{report}\n")
    write_text(out / "report.jsonl", f"{lines}\n")
    if find_spec("matplotlib"):
        draw(report, out / "report.png")
    print(lines if as_json else f"\n{report}")


@script
def main() -> None:
    files, flags = parse_flags(__doc__, Options, Config, Settings, Hardware)
    options = fill(Options, flags)
    if "out" not in flags:
        raise UserError("name a folder for the comparison: python compare.py [CONFIG...] --out DIR")
    if not find_spec("matplotlib"):
        say('there will be no figure: for one, run pip install ".[plot]" in a nanopause clone')
    folders = options.report
    if not folders:
        jobs = make_plan(read_configs(files, Config, Settings) | flags, options)
        if options.plan and rank() == 0 and not options.json:
            print(describe(jobs))
        else:
            say(describe(jobs))
        chosen = [
            job
            for i, job in enumerate(jobs)
            if options.only in (None, str(i), job.out.name, job.out.name.rpartition("_seed")[0])
        ]
        if not chosen:
            raise UserError(f"the plan has no run {options.only}: give a name or a number from it")
        if options.plan or not run_jobs(chosen) or options.only:
            return
        folders = [job.out for job in jobs]
    if rank() == 0:
        write_report(folders, Path(flags["out"]), options.json)


if __name__ == "__main__":
    main()
