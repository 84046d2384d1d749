"""A comparison's runs as jobs for the trainer: their folders, where each branches off, and what they cost."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nanopause.comparison.arms import Arm, Seeds
from nanopause.comparison.design import Design, Keys, Trial
from nanopause.comparison.records import DIVERGED, read_run
from nanopause.data.dataset import Dataset
from nanopause.devices.ranks import on_first_rank
from nanopause.errors import UserError
from nanopause.evaluation.tables import markdown
from nanopause.model import PAUSE_KEYS, Config
from nanopause.runs.checkpoint import saved_steps, step_folder
from nanopause.runs.record import FREE_KEYS, SCHEDULE_KEYS, differences, read_record

Configure = Callable[[Keys], tuple[Any, Config, Dataset]]  # train.py's


@dataclass
class Job:
    trial: Trial
    settings: Any  # train.py's
    config: Config
    control: "Job | None" = None  # the run that it branches from
    start: int = 0  # at this step

    @property
    def out(self) -> Path:
        return Path(self.settings.out)

    @property
    def keys(self) -> Keys:
        return asdict(self.config) | asdict(self.settings)

    @property
    def names(self) -> tuple[str, ...]:
        """What --only may call it: by its folder, with or without the seed, or by its arm."""
        return self.out.name, self.out.name.rpartition("_seed")[0], self.trial.arm

    @property
    def waits(self) -> bool:
        return self.trial.point is None

    @property
    def diverged(self) -> bool:
        return (self.out / DIVERGED).exists()


def make_job(trial: Trial, values: Keys, configure: Configure) -> Job:
    """If this run is already there from a sweep of other keys, or from none, it keeps that folder."""
    out = Path(values["out"], trial.name)
    keys = values | (trial.point or {}) | trial.overrides | {"seed": trial.seed}
    if trial.point is not None and not out.exists():
        for pattern in (f"{trial.arm}_seed{trial.seed}", f"{trial.arm}@*_seed{trial.seed}"):
            for path in sorted(out.parent.glob(f"{pattern}/run.json")):
                record = read_record(path.parent)
                job = Job(trial, *configure(keys | {"out": str(path.parent)})[:2])
                if not differences(job.keys, record["model"] | record["train"], FREE_KEYS):
                    return job
    return Job(trial, *configure(keys | {"out": str(out)})[:2])


def best_points(jobs: list[Job], defaults: Keys) -> dict[str, Keys]:
    """Each arm's best point, once the whole sweep has ended."""
    tried: dict[str, dict[str, Seeds]] = {}
    points = {}
    for job in jobs:
        if not (job.out / "run.json").exists():
            return {}
        run = read_run(job.out, defaults)
        if not (run.finished or run.diverged):
            return {}
        tried.setdefault(job.trial.arm, {}).setdefault(str(job.trial.point), {})[run.seed] = run
        points[run.folder] = job.trial.point or {}
    arms = [Arm(name, list(runs.values())) for name, runs in tried.items()]
    if failed := [arm.name for arm in arms if arm.first.diverged]:
        raise UserError(f"{', '.join(failed)} diverged at every value of the sweep: add lower rates to it")
    return {arm.name: points[arm.first.folder] for arm in arms}


def link(job: Job, earlier: list[Job], swept: list[str]) -> None:
    """Branch from the control that takes the most steps exactly as this job would, and have it keep that step."""
    for other in earlier:
        undecided = (job.waits or other.waits) and job.trial.arm not in ("control", other.trial.arm)
        if not undecided and not differences(other.keys, job.keys, FREE_KEYS):
            raise UserError(f"{job.out.name} is the same run as {other.out.name}: drop it or change it")

    may_differ = {*FREE_KEYS, *SCHEDULE_KEYS, *PAUSE_KEYS, *(swept if job.waits else ())}
    controls = [other for other in earlier if other.trial.arm == "control"]
    for control in controls:
        if not differences(control.keys, job.keys, may_differ):
            start = min(job.settings.steps - 1, control.settings.shared_steps(job.settings))
            # Any of them may turn out to be the best, so a job that waits has them all keep its step.
            if start > job.start or (start and job.waits):
                control.settings = replace(control.settings, save_at=sorted({*control.settings.save_at, start}))
                job.control, job.start = control, start


def make_plan(design: Design, values: Keys, configure: Configure, defaults: Keys) -> list[Job]:
    jobs = [make_job(trial, values, configure) for trial in design.sweep()]
    swept = list(design.points[0])
    best = on_first_rank(lambda: best_points(jobs, defaults)) if swept else {"control": {}}
    jobs += [make_job(trial, values, configure) for trial in design.sequel(best)]
    for index, job in enumerate(jobs):
        link(job, [other for other in jobs[:index] if other.trial.seed == job.trial.seed], swept)
    return jobs


def check_epochs(jobs: list[Job], data: Dataset) -> None:
    epochs = [job.settings.epochs(data, job.config.seq_len) for job in jobs]
    if min(epochs) <= 1 < max(epochs):
        raise UserError(
            f"only some runs would repeat data (the longest makes {max(epochs):.2f} epochs), which would count against "
            f"them: prepare more, or use --steps={int(jobs[0].settings.steps / max(epochs))} or fewer"
        )


def describe(jobs: list[Job], data: Dataset) -> str:
    def origin(job: Job) -> str:
        if job.control is None:
            return ""
        return f"{'the best control' if job.waits else job.control.out.name}, step {job.start}"

    control = jobs[0].settings.flops(jobs[0].config)
    costs = [job.settings.flops(job.config, job.start) for job in jobs]
    columns = {
        "Number": [str(index) for index in range(len(jobs))],
        "Run": [job.out.name for job in jobs],
        "From": [origin(job) for job in jobs],
        "Steps to train": [str(job.settings.steps - job.start) for job in jobs],
        "Epochs": [f"{job.settings.epochs(data, job.config.seq_len):.2f}" for job in jobs],
        "Cost": [f"{cost / control:.2f}" for cost in costs],
    }
    text = f"{markdown(columns)}\nIn all {sum(costs):.2e} FLOPs, {sum(costs) / control:.2f} times the control's.\n"
    if any(job.waits for job in jobs):
        text += (
            "The @best runs wait for the sweep. One whose best values are not the control's will start from step 0.\n"
        )
    return text


def branch_point(job: Job) -> str | None:
    """The control's latest checkpoint that this job can go on from."""
    if not job.control or saved_steps(job.out):
        return None
    steps = saved_steps(job.control.out)
    if max(steps, default=0) < job.start and not job.control.diverged:
        raise UserError(
            f"{job.out.name} branches from step {job.start} of its control: run --only={job.control.out.name} first"
        )
    usable = [step for step in steps if step <= job.start]  # an arm that was added later may have to start further back
    return str(step_folder(job.control.out, usable[-1])) if usable else None
