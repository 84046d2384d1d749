"""A run's folder: claiming it, logging to it, saving in it, and which checkpoints stay."""

import io
import json
import shlex
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nanopause import source
from nanopause.data.dataset import Dataset, in_use
from nanopause.devices.device import environment
from nanopause.devices.fast_path import FastPath
from nanopause.devices.ranks import on_first_rank, rank
from nanopause.errors import UserError, say
from nanopause.evaluation.loss import Score
from nanopause.files import locked, sync, write_bytes, write_text
from nanopause.model import GPT, Config
from nanopause.runs import stopping
from nanopause.runs.checkpoint import FORMAT, open_checkpoint, save_checkpoint, saved_steps, step_folder
from nanopause.runs.flops import flops_per_token, format_1_flops_per_token
from nanopause.runs.log import Clock, Entry, append_entry, log_lines, restart_log
from nanopause.runs.progress import Progress, announce
from nanopause.runs.record import FREE_KEYS, Keys, differences, find_record, fingerprints, recorded_keys
from nanopause.runs.state import TrainingState


class Run:
    """Every rank has one. Only the first writes."""

    clock: Clock  # these two exist while a job trains
    progress: Progress

    def __init__(
        self, config: Config, data: Dataset, keys: Keys, defaults: Keys, pinned: set[int], files: source.Files
    ) -> None:
        self.config, self.data, self.out = config, data, Path(keys["out"])
        self.keys, self.defaults = keys, defaults  # train.py's settings
        self.pinned = pinned  # the steps that are saved and never pruned
        self.files = files  # the source that trains
        self.record: Keys = dict(train=keys, **fingerprints(data, keys["eval_tokens"]), flops_by="count", jobs=[])
        self.step, self.saved_step = 0, 0
        self.totals = dict(seconds=0.0, flops=0.0)
        self.history: list[Entry] = []  # the log up to the step that this job starts from

    def differences(self, record: Keys, ignore: Iterable[str] = ()) -> list[str]:
        return differences(recorded_keys(record, self.defaults), asdict(self.config) | self.keys, {*FREE_KEYS, *ignore})

    def claim(self) -> Keys:
        """Refuse a folder that holds another run. Returns this run's id and earlier jobs."""
        parent = self.keys["resume_from"]
        if parent and self.out.resolve() in (Path(parent).resolve(), Path(parent).parent.resolve()):
            raise UserError("a branch needs an --out of its own; to resume a run, leave --resume_from out")
        if not saved_steps(self.out) and not log_lines(self.out):
            return dict(id=uuid.uuid4().hex[:12])
        record = find_record(self.out)
        if record is None:
            raise UserError(f"{self.out} holds a log or a checkpoint of no run that can be read: choose another --out")
        if not record["train"]:
            raise UserError(f"{self.out} holds an imported model: pass it as --init_from, with another --out")
        found = self.differences(record)
        if record["data_fingerprint"] != self.data.fingerprint:
            found.append(f"the data in {self.keys['data']} is not the {record['train']['data']} that it trained on")
        if found:
            fix = "choose another --out, and add --resume_from if it should branch from this one"
            raise UserError(f"{self.out} holds another run ({'; '.join(found)}): {fix}")
        return dict(id=record["id"], jobs=record.get("jobs", []))

    def is_finished(self) -> bool:
        if self.step == self.keys["steps"]:
            say(f"{self.out} has finished its {self.step} steps")
        return self.step == self.keys["steps"]

    def step_flops(self, free_pause: bool) -> float:
        count = flops_per_token if self.record["flops_by"] == "count" else format_1_flops_per_token
        return count(self.config, free_pause) * self.keys["batch_tokens"]

    @contextmanager
    def job(
        self, model: GPT, state: TrainingState, fast_path: FastPath, switch_step: int, micro_batch: int, recompute: bool
    ) -> Iterator[None]:
        """Around this process's training: records it, shows its progress, and lets signals ask for a save."""
        self.keys["compile"] = fast_path.compile
        self.record["environment"] = environment(fast_path.device)
        used = dict(
            compile=fast_path.compile, attention=fast_path.attention, micro_batch=micro_batch, recompute=recompute
        )
        command = dict(step=self.step, command=shlex.join(sys.argv), code=source.hashes(self.files))
        self.record["jobs"].append(command | self.record["environment"] | used)
        on_first_rank(self.begin)

        steps, self.clock = self.keys["steps"], Clock(fast_path.device)
        costs = [self.step_flops(False)] * switch_step + [self.step_flops(switch_step < steps)] * (steps - switch_step)
        keys = asdict(self.config) | self.keys
        announce(keys, model, self.data, switch_step, sum(costs), steps * self.step_flops(False), fast_path.device)
        self.progress = Progress(keys, self.record["id"], self.step, self.totals, costs, fast_path.device)
        with stopping.on_signals(), closing(self.progress):
            if self.step in self.pinned:  # a branch that starts where its cooldown does
                self.save(model, state)
            del model, state
            yield
        stopped = f"stopped and saved at step {self.step}: the same command resumes"
        say(f"finished: {self.out}" if self.step == steps else stopped)

    def begin(self) -> None:
        source.save_copy(self.files, self.out)
        record = dict(format=FORMAT, model=asdict(self.config), **self.record)
        write_text(self.out / "run.json", json.dumps(record, indent=1))
        restart_log(self.out, self.history)
        self.prune()

    def log(self, step: int, model: GPT, score: Score | None, **values: Any) -> None:
        self.step = step
        self.totals["seconds"] += self.clock.lap()
        self.totals["flops"] += self.step_flops(model.config.free_pause)
        entry = dict(step=step, tokens=step * self.keys["batch_tokens"], **values, free_pause=model.config.free_pause)
        entry |= self.totals
        if score:
            entry |= dict(val_loss=score.loss, val_bpb=score.bpb)
        if rank() == 0:
            if score and step == self.keys["steps"]:
                np.save(content := io.BytesIO(), score.pieces)
                write_bytes(self.out / "val_pieces.npy", content.getvalue())
            append_entry(self.out, entry)
        self.progress.update(entry)

    def save(self, model: GPT, state: TrainingState) -> None:
        """The step that was last logged, unless it has been saved."""

        def write() -> None:
            sync(self.out / "log.jsonl")
            facts = dict(self.record, totals=self.totals, pinned=self.step in self.pinned)
            save_checkpoint(self.out, self.step, model, self.data.tokenizer, state, self.files, **facts)
            self.prune()

        if self.step != self.saved_step:
            with self.clock.stopped():
                on_first_rank(write)
            self.saved_step = self.step

    def prune(self) -> None:
        """Keep the newest `keep`, those that this job or an earlier one pinned, and any that was moved and linked."""
        doomed = self.out / ".pruning"  # so that no half-deleted folder has a checkpoint's name
        if doomed.is_symlink():
            doomed.unlink()
        shutil.rmtree(doomed, ignore_errors=True)
        for step in saved_steps(self.out)[: -self.keys["keep"]]:
            path = step_folder(self.out, step)
            try:
                facts = open_checkpoint(path).facts
            except UserError:
                continue  # what cannot be read may be pinned
            if not (step in {*self.pinned, *facts["train"]["save_at"]} or facts.get("pinned") or path.is_symlink()):
                shutil.rmtree(path.rename(doomed))


@contextmanager
def open_run(
    config: Config, data: Dataset, keys: Keys, defaults: Keys, pinned: set[int], script: Path
) -> Iterator[Run]:
    """The folder `keys["out"]`, held against other jobs, as the data is against prepare.py."""
    run = Run(config, data, keys, defaults, pinned, source.imported_by(script.resolve()))
    with in_use(keys["data"]), ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(locked(run.out)))
        run.record |= on_first_rank(run.claim)
        yield run
