"""What a run records of itself, in run.json and in each checkpoint, and how two records differ."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanopause.configurator import fill
from nanopause.data.dataset import Dataset
from nanopause.errors import Damaged
from nanopause.files import read_versioned
from nanopause.model import Config
from nanopause.runs.checkpoint import FORMAT, open_checkpoint, saved_steps, step_folder

Keys = dict[str, Any]

# These say where and how the work is done, not what it comes to, so they may change when a run resumes.
FREE_KEYS = (
    *("data", "out", "resume_from", "micro_batch", "recompute", "attention", "compile", "device"),
    *("eval_every", "save_every", "save_at", "keep", "max_minutes", "wandb", "free_pause"),
)
SCHEDULE_KEYS = ("steps", "warmup_steps", "cooldown", "pause_start")


def read_record(run: Path) -> Keys:
    record = read_versioned(run / "run.json", FORMAT)
    if not all(key in record for key in ("model", "train", "id", "data_fingerprint")):
        raise Damaged(f"{run / 'run.json'} is damaged (it lacks a key)")
    return record


def find_record(run: Path) -> Keys | None:
    """From run.json or, if that is missing or damaged, from the newest checkpoint that opens."""
    try:
        return read_record(run)
    except Damaged:
        for step in reversed(saved_steps(run)):
            try:
                return open_checkpoint(step_folder(run, step)).facts
            except Damaged:
                continue
    return None


def recorded_keys(record: Keys, defaults: Keys) -> Keys:
    """A record's model and training keys. One that it lacks counts as its default."""
    return asdict(fill(Config, record["model"])) | defaults | record["train"]


def differences(old: Keys, new: Keys, ignore: Iterable[str] = ()) -> list[str]:
    return [
        f"{key} is {old.get(key)} there and {new[key]} here"
        for key in new
        if key not in ignore and old.get(key) != new[key]
    ]


def fingerprints(data: Dataset, eval_tokens: int) -> Keys:
    scored = hashlib.sha256(data.val.read(0, eval_tokens + 1).astype("<u4").data).hexdigest()[:16]
    return dict(
        data_fingerprint=data.fingerprint, val_fingerprint=scored, tokenizer_fingerprint=data.tokenizer.fingerprint
    )
