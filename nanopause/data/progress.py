"""How far a preparation has come, so that after an interruption it goes on to the same bytes."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from nanopause.data.sources import Source
from nanopause.data.split import Tally
from nanopause.files import write_text


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class Progress:
    """The state between two batches."""

    file: int = 0  # and the chunk in it that comes next
    chunk: int = 0
    full: bool = False  # max_tokens is reached
    started: str = field(default_factory=lambda: datetime.now().isoformat())
    skipped: Counter[str] = field(default_factory=Counter)
    tally: Tally = field(default_factory=Tally)

    def copy(self) -> "Progress":
        tally = replace(self.tally, tokens_of=dict(self.tally.tokens_of))
        return replace(self, skipped=self.skipped.copy(), tally=tally)


@dataclass
class Journal:
    """Keeps the latest state, and the last one before the current file, which holds if that file has to be mended."""

    path: Path
    sources: list[Source]
    options: str  # a digest of all else that the tokens depend on
    states: list[Progress] = field(default_factory=list)

    def depends_on(self, state: Progress) -> str:
        """The files read so far, and the next one's side, on which the last batch's end depends."""
        read = [(source.stamp, source.argument) for source in self.sources[: state.file + 1]]
        following = [source.side for source in self.sources[state.file + 1 : state.file + 2]]
        roles = sorted({(source.side, source.argument) for source in self.sources})
        return digest([self.options, roles, read, following])

    def note(self, state: Progress) -> None:
        earlier = [kept for kept in self.states if kept.file < state.file]
        self.states = [*earlier[-1:], state.copy()]

    def save(self) -> None:
        """The files that the states describe must be on the disk already."""
        saved = [
            vars(state) | dict(tally=asdict(state.tally), depends_on=self.depends_on(state)) for state in self.states
        ]
        write_text(self.path, json.dumps(saved))

    def load(self, skip_broken: bool) -> Progress | None:
        """The latest state that the same command would pass through again."""
        for saved in json.loads(self.path.read_bytes()) if self.path.exists() else []:
            depends_on = saved.pop("depends_on")
            state = Progress(**saved | dict(skipped=Counter(saved["skipped"]), tally=Tally(**saved["tally"])))
            if depends_on == self.depends_on(state) and (skip_broken or not state.skipped["broken records"]):
                self.note(state)
        return self.states[-1].copy() if self.states else None
