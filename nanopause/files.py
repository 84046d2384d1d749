"""Writing that survives a crash, and the lock that keeps two jobs out of one folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanopause.errors import Damaged, UserError


def sync(*paths: Path) -> None:
    """Wait until files, or folders' listings, are on the disk."""
    for path in paths:
        if os.name == "posix" or path.is_file():
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def publish(staged: Path, path: Path) -> None:
    """Give a finished file or folder its name. After a crash it is there whole, or not at all."""
    sync(*(staged.iterdir() if staged.is_dir() else ()), staged)
    staged.replace(path)
    sync(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    staged = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        staged.write_bytes(content)
        publish(staged, path)
    except OSError as error:
        staged.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON file whose `format` is 1 to `newest`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, FileNotFoundError) as error:
        raise Damaged(f"{path} is damaged ({error})") from None
    found = content.get("format") if isinstance(content, dict) else None
    if found not in range(1, newest + 1):
        fix = "it is not nanopause's" if found is None else "upgrade nanopause"
        raise UserError(f"{path} has format {found}, and this version reads up to format {newest}: {fix}")
    return content


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold a folder. The operating system keeps the lock, so it goes when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise UserError(f"another job is using {folder}: wait for it, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()
