"""The prepared folder: its meta.json, and how new data replaces old without harm to other files or to a run."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nanopause.data.shards import Shard
from nanopause.data.tokenizer import SPEC, Tokenizer
from nanopause.errors import UserError
from nanopause.files import publish, read_versioned, sync

if sys.platform != "win32":  # where an open file is its own lock
    import fcntl

FORMAT = 2
PARTIAL = ".nanopause_partial"  # work in progress
READY = ".ready"  # a whole data set, about to be moved into place
SHARD = re.compile(r"(train|val)_\d{3}\.(npy|crc)")


def read_meta(folder: Path) -> dict[str, Any]:
    """With defaults for format 1, which has no checksums by block and does not say what it was made from."""
    defaults = dict(checksums={}, tokenizer_files=[SPEC], conversations=0, lossy=0.0, recipe=None)
    return defaults | read_versioned(folder / "meta.json", FORMAT)


def own_files(folder: Path) -> set[str]:
    """The names that prepare.py wrote there."""
    if not (folder / "meta.json").exists():
        return set()
    meta = read_meta(folder)
    shards = [*meta["train"], *meta["val"]]
    checksums = [name.replace(".npy", ".crc") for name in meta["checksums"]]
    return {Path(name).name for name in ["meta.json", *shards, *checksums, *meta["tokenizer_files"]]}


def foreign_files(folder: Path, tokenizer: Tokenizer) -> set[str]:
    """The tokenizer's files that the user keeps in the folder, as when it is that tokenizer's own."""
    present = {name for name in tokenizer.files.keys() - own_files(folder) if (folder / name).exists()}
    return {name for name in present if (folder / name).read_bytes() == tokenizer.files[name]}


def check_nothing_in_the_way(folder: Path, tokenizer: Tokenizer) -> None:
    ours = own_files(folder) | foreign_files(folder, tokenizer)
    if "meta.json" in ours and read_meta(folder)["format"] == 1:  # where only the spec lists the tokenizer's files
        with suppress(OSError, ValueError):
            ours |= set(json.loads((folder / SPEC).read_bytes())["files"])
    for path in sorted(folder.iterdir()):
        if path.name not in ours and (path.name in tokenizer.files or SHARD.fullmatch(path.name)):
            raise UserError(f"{path} is in the way and is not part of a data set: move it, or choose another --out")


def write_meta(
    staged: Path, folder: Path, tokenizer: Tokenizer, train: list[Shard], val: list[Shard], **facts: Any
) -> None:
    checksums = {shard.path.name: shard.checksum for shard in train + val}
    meta = dict(
        format=FORMAT,
        dtype=train[0].dtype.name,
        checksum=hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[:16],
        tokenizer=tokenizer.spec["name"],
        tokenizer_files=sorted(tokenizer.files.keys() - foreign_files(folder, tokenizer)),
        vocab_size=tokenizer.vocab_size,
        eot=tokenizer.eot,
        **facts,
        train={shard.path.name: shard.length for shard in train},
        val={shard.path.name: shard.length for shard in val},
        checksums=checksums,
    )
    (staged / "meta.json").write_text(json.dumps(meta, indent=1))


def lock_file(folder: Path) -> Path | None:
    """The file that runs lock. It is part of the data, so it is there in a folder that nobody may write to."""
    candidates = [*folder.glob("meta.json"), *sorted(folder.glob("*val*.bin"))]
    return candidates[0] if candidates else None


def holds_data(folder: Path) -> bool:
    return lock_file(folder) is not None


@contextmanager
def in_use(folder: str | Path) -> Iterator[None]:
    """Keep prepare.py from replacing this data. Any number of runs may do so at once."""
    path = lock_file(Path(folder).expanduser())
    if path is None:
        yield
        return
    with path.open("rb") as file:
        if sys.platform != "win32":
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_SH)
        yield


@contextmanager
def unused(folder: Path) -> Iterator[None]:
    """Keep runs from starting on this data, unless one has."""
    path = lock_file(folder)
    if path is None or sys.platform == "win32":
        yield
        return
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"a live run is reading {folder}: wait for it to end, or choose another --out") from None
        yield


def check_unused(folder: Path) -> None:
    with unused(folder):
        pass


def replace_data(staged: Path, folder: Path) -> None:
    with unused(folder):
        publish(staged, folder / READY)
        install(folder)


def install(folder: Path) -> None:
    """Move a whole data set from READY into place. After a crash in here, the next reader or writer finishes it."""
    ready = folder / READY
    if not (ready / "meta.json").exists():
        return
    for name in own_files(folder) - own_files(ready):
        (folder / name).unlink(missing_ok=True)
    for path in sorted(ready.iterdir(), key=lambda path: path.name == "meta.json"):
        path.replace(folder / path.name)
    sync(folder)
    ready.rmdir()
