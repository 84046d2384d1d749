"""A run's folder: where a job may start from, its log, and which checkpoints stay."""

import json
import shlex
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nanopause.configurator import fill
from nanopause.data.dataset import Dataset
from nanopause.devices.hardware import environment
from nanopause.devices.ranks import on_first_rank, rank
from nanopause.errors import UserError, say
from nanopause.files import locked, read_versioned, sync, write_text
from nanopause.model import GPT, PAUSE_KEYS, Config
from nanopause.runs.checkpoint import (
    FORMAT,
    Checkpoint,
    Tensors,
    open_checkpoint,
    save_checkpoint,
    saved_steps,
    step_folder,
)

if TYPE_CHECKING:
    from nanopause.train import Settings

# These say where and how the work is done, not what it comes to, so they may change when a run resumes.
FREE_KEYS = (
    *("data", "out", "resume_from", "micro_batch", "recompute", "attention", "compile", "device"),
    *("eval_every", "save_every", "save_at", "keep", "max_minutes", "wandb", "free_pause"),
)
SCHEDULE_KEYS = ("steps", "warmup_steps", "cooldown", "pause_start")


def read_log(run: Path) -> list[dict[str, Any]]:
    path = run / "log.jsonl"
    lines = path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else [""]
    entries = []
    for line in filter(str.strip, lines):
        try:
            entries.append(json.loads(line))
        except ValueError:  # a crash tore it, so it lies past the last checkpoint
            break
    return entries


def differences(old: dict[str, Any], new: dict[str, Any], ignore: Iterable[str] = ()) -> list[str]:
    return [
        f"{key} is {old.get(key)} there and {new[key]} here"
        for key in new
        if key not in ignore and old.get(key) != new[key]
    ]


def inherited_keys(settings: "Settings") -> dict[str, Any]:
    """The model keys that `init_from` brings. A run that has a checkpoint no longer needs its source for them."""
    if not settings.init_from:
        return {}
    steps = saved_steps(Path(settings.out))
    source = step_folder(Path(settings.out), steps[0]) if steps else settings.resume_from or settings.init_from
    config = open_checkpoint(source).config
    return {key: value for key, value in asdict(config).items() if config.free_pause or key not in PAUSE_KEYS}


class Run:
    """Every rank has one. Only the first writes."""

    def __init__(self, settings: "Settings", config: Config, data: Dataset) -> None:
        self.settings, self.config, self.data, self.out = settings, config, data, Path(settings.out)
        self.record: dict[str, Any] = dict(train=asdict(settings), data_fingerprint=data.fingerprint)
        self.totals = dict(seconds=0.0, flops=0.0)
        self.step = 0  # that this job starts from
        self.history: list[dict[str, Any]] = []  # the log up to there

    def differences(self, facts: dict[str, Any], ignore: Iterable[str]) -> list[str]:
        """How an earlier record differs from this job. A key that it lacks counts as its default."""
        old = asdict(fill(Config, facts["model"])) | asdict(fill(type(self.settings), facts["train"]))
        found = differences(old, asdict(self.config) | asdict(self.settings), {*FREE_KEYS, *ignore})
        if facts["data_fingerprint"] != self.data.fingerprint:
            found.append(f"the data in {self.settings.data} is not the {facts['train']['data']} that it trained on")
        return found

    @contextmanager
    def open(self) -> Iterator["Run"]:
        with ExitStack() as stack:
            on_first_rank(lambda: stack.enter_context(locked(self.out)))
            self.record["id"] = on_first_rank(self.claim)
            yield self

    def claim(self) -> str:
        """Refuse a folder that holds another run. Returns this run's id."""
        parent, record = self.settings.resume_from, self.out / "run.json"
        if parent and self.out.resolve() in (Path(parent).resolve(), Path(parent).resolve().parent):
            raise UserError("a branch needs an --out of its own; to resume a run, leave --resume_from out")
        if not saved_steps(self.out) and not read_log(self.out):
            return uuid.uuid4().hex[:12]
        if not record.exists() and not saved_steps(self.out):
            raise UserError(f"{self.out} holds a log.jsonl of something else: choose another --out")
        facts = read_versioned(record, FORMAT) if record.exists() else open_checkpoint(self.out).facts
        if not facts["train"]:
            raise UserError(f"{self.out} holds an imported model: pass it as --init_from, with another --out")
        if found := self.differences(facts, ()):
            fix = "choose another --out, and add --resume_from if it should branch from this one"
            raise UserError(f"{self.out} holds another run ({'; '.join(found)}): {fix}")
        return facts["id"]

    def check_branch(self, parent: Checkpoint) -> None:
        """A branch may change whatever the steps already taken did not depend on."""
        if not parent.facts["train"]:
            raise UserError(f"{parent.path} has no optimizer state to resume from: use --init_from")
        unused = () if parent.config.free_pause else PAUSE_KEYS
        found = self.differences(parent.facts, {*SCHEDULE_KEYS, *unused, "eval_tokens", "precision", "init_from"})
        old, new = fill(type(self.settings), parent.facts["train"]), self.settings
        if parent.step >= new.steps:
            found.append(f"it has done {parent.step} steps and steps is {new.steps} here")
        elif (shared := old.shared_steps(new)) < parent.step:
            changed = differences(asdict(old), {key: getattr(new, key) for key in SCHEDULE_KEYS})
            found.append(f"{', '.join(changed)}, so the runs part after {shared} steps")
        if found:
            fix = "repeat its settings, or branch from an earlier checkpoint"
            raise UserError(f"cannot branch from {parent.path} ({'; '.join(found)}): {fix}")

    def start(self) -> tuple[GPT, Tensors]:
        """The model and optimizer state to go on from: this folder's newest, `resume_from`, `init_from`, or new."""
        steps, settings = on_first_rank(lambda: saved_steps(self.out)), self.settings
        if steps:
            try:
                return self.restore(open_checkpoint(step_folder(self.out, steps[-1])))
            except UserError as error:
                raise UserError(f"{error}{self.way_back(steps) if 'damaged' in str(error) else ''}") from None
        if settings.resume_from:
            parent = open_checkpoint(settings.resume_from)
            self.check_branch(parent)
            return self.restore(parent)
        torch.manual_seed(settings.seed)
        if not settings.init_from:
            return GPT(self.config), {}
        source = open_checkpoint(settings.init_from)
        source.check_tokenizer(self.data.tokenizer, settings.data)
        keep_pause = source.config.free_pause and settings.paused(0)
        if source.config.free_pause and not keep_pause:
            say(f"{source.path} uses the pause and this run starts without it: --pause_start=0 would keep it")
        pause_keys = {key: getattr(source.config, key) for key in PAUSE_KEYS}
        weights = source.model(replace(self.config, free_pause=source.config.free_pause, **pause_keys)).state_dict()
        model = GPT(replace(self.config, free_pause=keep_pause))
        model.load_state_dict(weights, strict=False)
        return model, {}

    def restore(self, source: Checkpoint) -> tuple[GPT, Tensors]:
        self.step, self.totals = source.step, dict(source.facts["totals"])
        beside = source.path.parent  # holds its log, unless the checkpoint was moved
        record = beside / "run.json"
        own_log = record.exists() and read_versioned(record, FORMAT)["id"] == source.facts["id"]
        self.history = [entry for entry in read_log(beside) if entry["step"] <= self.step] if own_log else []
        source.tokenizer()  # so that damage to any part shows now
        say(f"resuming from {source.path}")
        return source.model(replace(self.config, free_pause=source.config.free_pause)), source.optimizer_state()

    def way_back(self, steps: list[int]) -> str:
        newest = step_folder(self.out, steps[-1])
        move = shlex.join(["mv", str(newest), str(self.out / f"damaged_{newest.name}")])
        goal = f"resume from {step_folder(self.out, steps[-2])}" if len(steps) > 1 else "start over"
        return f": to {goal}, run `{move}` and then the same command again"

    def begin(self, device: torch.device) -> None:
        """Record this job, and cut the log back to the step that it starts from."""
        self.record["environment"] = environment(device)
        if rank() == 0:
            path = self.out / "run.json"
            earlier = read_versioned(path, FORMAT).get("jobs", []) if path.exists() else []
            jobs = [*earlier, dict(step=self.step, command=shlex.join(sys.argv), **self.record["environment"])]
            write_text(
                path, json.dumps(dict(format=FORMAT, model=asdict(self.config), **self.record, jobs=jobs), indent=1)
            )
            write_text(self.out / "log.jsonl", "".join(json.dumps(entry) + "\n" for entry in self.history))
            self.prune()

    def log(self, entry: dict[str, Any]) -> None:
        if rank() == 0:
            with (self.out / "log.jsonl").open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def save(self, step: int, model: GPT, optimizer: Tensors) -> None:
        def write() -> None:
            sync(self.out / "log.jsonl")
            save_checkpoint(self.out, step, model, self.data.tokenizer, optimizer, totals=self.totals, **self.record)
            self.prune()

        on_first_rank(write)

    def prune(self) -> None:
        """Keep the newest `keep`, and each one that this job's or an earlier job's `save_at` names."""
        doomed = self.out / ".pruning"  # so that no half-deleted folder has a checkpoint's name
        shutil.rmtree(doomed, ignore_errors=True)
        for step in saved_steps(self.out)[: -self.settings.keep]:
            path = step_folder(self.out, step)
            try:
                pinned = step in self.settings.save_at + open_checkpoint(path).facts["train"]["save_at"]
            except UserError:
                continue  # what cannot be read may be pinned
            if not pinned:
                shutil.rmtree(path.rename(doomed))
