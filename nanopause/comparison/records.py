"""What a run recorded about itself, and how two runs differ. No model is built, so a fork's runs can be read."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nanopause.errors import UserError, first_line
from nanopause.model import PAUSE_KEYS
from nanopause.runs.log import read_log
from nanopause.runs.record import FREE_KEYS, differences, read_record

DIVERGED = "diverged.txt"  # in the folder of a sweep's run whose loss stopped being finite
SPEED_KEYS = ("compile", "attention", "micro_batch", "recompute")  # they change a step's time, and not its result
UNRECORDED = "files that format 1 did not record"


@dataclass
class Run:
    folder: Path
    seed: int
    keys: dict[str, Any]  # the settings that its result depends on
    log: list[dict[str, Any]]
    record: dict[str, Any]  # run.json
    pieces: np.ndarray | None = None  # its last loss on each part of a validation document; older runs have none
    diverged: bool = False
    seconds: float = field(init=False, default=0.0)  # see timing.py

    @property
    def step(self) -> int:
        return self.log[-1]["step"] if self.log else 0

    @property
    def finished(self) -> bool:
        return self.step == self.keys["steps"] and math.isfinite(self.log[-1].get("val_loss", math.inf))

    @property
    def loss(self) -> float:
        return self.log[-1]["val_loss"] if self.finished else math.inf

    @property
    def standard(self) -> bool:
        return self.keys["pause_start"] == 1

    @property
    def stem(self) -> Path:
        """The folder without its seed and its swept values, which all runs of an arm in a comparison share."""
        name = re.sub(r"(@\w+=[^@]*)*_seed-?\d+$", "", self.folder.name)
        return self.folder.with_name(name or self.folder.name)

    @property
    def jobs(self) -> list[dict[str, Any]]:
        """Those that took its steps. Format 1 recorded only the commit, and the SPEED_KEYS that were asked for."""
        asked = {key: self.record["train"].get(key) for key in SPEED_KEYS}
        jobs = self.record.get("inherited_jobs", []) + self.record["jobs"]
        return [asked | {"code": {UNRECORDED: job.get("commit")}} | job for job in jobs]

    @property
    def machines(self) -> set[str]:
        return {f"{job['ranks']} x {job['device']}" for job in self.jobs}

    @property
    def code(self) -> dict[str, set[str]]:
        """The versions of each file that its steps ran."""
        versions = defaultdict(set)
        for job in self.jobs:
            for name, version in job["code"].items():
                versions[name].add(version)
        return dict(versions)

    def used(self, key: str) -> list[str]:
        """The values of one of SPEED_KEYS that its jobs ran with."""
        return sorted({str(job[key]) for job in self.jobs})

    def cost(self, kind: str) -> float:
        return self.seconds if kind == "seconds" else self.log[-1][kind]


def read_run(folder: Path, defaults: dict[str, Any]) -> Run:
    """A key that the run's code lacked counts as its default. One that this code lacks is kept."""
    if not (folder / "run.json").is_file():
        raise UserError(f"{folder} is not a run: give the --out folders of train.py or compare.py")
    record = read_record(folder)
    keys = defaults | {"context": record["model"].get("seq_len")} | record["model"] | record["train"]
    if round(keys["pause_start"] * keys["steps"]) == keys["steps"]:  # the pause never starts, so its keys do nothing
        keys |= {key: defaults[key] for key in PAUSE_KEYS} | {"pause_start": 1.0}
    told_otherwise = ("seed", "init_from", "eval_tokens")
    kept = {key: value for key, value in keys.items() if key not in (*FREE_KEYS, *told_otherwise)}
    pieces, diverged = read_pieces(folder / "val_pieces.npy"), (folder / DIVERGED).exists()
    return Run(folder.resolve(), keys["seed"], kept, read_log(folder), record, pieces, diverged)


def read_pieces(path: Path) -> np.ndarray | None:
    try:
        return np.load(path) if path.exists() else None
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}): remove it for intervals from seeds alone") from None


def check_comparable(first: Run, run: Run) -> None:
    """Refuse runs whose losses, or whose steps, do not measure the same thing."""
    found = differences(first.keys, {key: run.keys[key] for key in ("seq_len", "batch_tokens")})
    theirs, mine = first.record, run.record
    counts = differences(theirs["train"], {"eval_tokens": mine["train"]["eval_tokens"]})
    if not (theirs.get("val_fingerprint") and mine.get("val_fingerprint")):
        found += counts
        if theirs["data_fingerprint"] != mine["data_fingerprint"]:
            found.append("the data differs, and a run of format 1 does not record its validation tokens apart")
    elif theirs["tokenizer_fingerprint"] != mine["tokenizer_fingerprint"]:
        found.append("their data has different tokenizers")
    elif theirs["val_fingerprint"] != mine["val_fingerprint"]:
        found += ["they scored different validation tokens", *(counts or ["their data differs"])]
    if found:
        raise UserError(f"{run.folder} cannot be compared with {first.folder}: {'; '.join(found)}")


def changed_keys(run: Run, control: Run) -> list[str]:
    return [key for key in run.keys | control.keys if run.keys.get(key) != control.keys.get(key)]


def changed_files(run: Run, control: Run) -> list[str]:
    """A file that only one of them lists was imported by one that changed, or by a feature that only one used."""
    mine, theirs = run.code, control.code
    if UNRECORDED in mine | theirs:
        return [] if mine == theirs else [UNRECORDED]
    return sorted(name for name in mine.keys() & theirs.keys() if mine[name] != theirs[name])


def changed_origins(run: Run, control: Run) -> list[str]:
    """What differs beside the settings: the data, the starting weights, changes on the way, and the code."""
    mine, theirs = run.record, control.record
    found = []
    if mine["data_fingerprint"] != theirs["data_fingerprint"]:
        found.append(f"the data ({mine['train']['data']})")
    if "start_weights" in mine and "start_weights" in theirs:
        same_start = mine["start_weights"] == theirs["start_weights"]
    else:
        same_start = mine["train"].get("init_from") == theirs["train"].get("init_from")
    if not same_start:
        found.append(f"the starting weights ({mine['train'].get('init_from') or 'random'})")
    for whose, one, other in (("", mine, theirs), ("the control's ", theirs, mine)):
        for change in one.get("changes", []):
            if change not in other.get("changes", []):
                before = "" if change["key"] == "data" else f" from {change['before']}"
                found.append(f"{whose}{change['key']} changed{before} at step {change['step']}")
    if files := changed_files(run, control):
        found.append(f"the code ({', '.join(files)})")
    return found


def changed_speed_keys(run: Run, control: Run) -> list[str]:
    files = run.code | control.code
    if UNRECORDED in files and len(files) > 1:  # what format 1 asked for cannot be held against what a later job used
        return []
    return [f"{key}={' and '.join(run.used(key))}" for key in SPEED_KEYS if run.used(key) != control.used(key)]
