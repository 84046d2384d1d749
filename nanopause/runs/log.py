"""A run's log, a line of JSON a step. No line that was written is ever destroyed."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nanopause.devices.device import synchronize
from nanopause.files import sync, write_bytes

Entry = dict[str, Any]


def log_lines(run: Path) -> list[bytes]:
    path = run / "log.jsonl"
    return [line for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []


def read_log(run: Path) -> list[Entry]:
    """Without any line that a crash tore or that was damaged since."""
    entries = []
    for line in log_lines(run):
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and isinstance(entry.get("step"), int):
            entries.append(entry)
    return entries


def append(path: Path, lines: list[bytes]) -> None:
    try:
        with path.open("ab") as file:
            file.writelines(line + b"\n" for line in lines)
    except OSError as error:  # a failed write does not name its file
        raise OSError(error.errno, error.strerror, str(path)) from None


def append_entry(run: Path, entry: Entry) -> None:
    append(run / "log.jsonl", [json.dumps(entry).encode()])


def restart_log(run: Path, history: list[Entry]) -> None:
    """Make `history` the log. The lines that this drops, such as steps about to be repeated, go to a second file."""
    kept = [json.dumps(entry).encode() for entry in history]
    if dropped := list(Counter(log_lines(run)) - Counter(kept)):
        append(run / "log_replaced.jsonl", dropped)
        sync(run / "log_replaced.jsonl")
    write_bytes(run / "log.jsonl", b"".join(line + b"\n" for line in kept))


class Clock:
    """Counts the seconds of training, and not those of compiling, evaluating or saving."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.since = device, time.perf_counter()

    def start(self) -> None:
        self.since = time.perf_counter()

    def lap(self) -> float:
        before, self.since = self.since, time.perf_counter()
        return self.since - before

    @contextmanager
    def stopped(self) -> Iterator[None]:
        synchronize(self.device)
        stopped_at = time.perf_counter()
        yield
        self.since += time.perf_counter() - stopped_at
