"""The files that a name stands for: a file, a folder or a glob, here or on the Hub."""

import glob
import hashlib
import re
import secrets
import sysconfig
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal, NamedTuple

from nanopause.data.hub import ask_hub, download
from nanopause.errors import UserError, first_line, require


class File(NamedTuple):
    name: str  # as messages show it
    identity: str  # the same for two spellings of its path
    inside: PurePath  # its path below the folder that was named
    size: int
    fetch: Callable[[], Path]  # a Hub file is downloaded only when its turn comes
    revision: str | None = None  # of a Hub file's content


class Listing(NamedTuple):
    files: list[File]
    kind: Literal["file", "folder", "glob"]


def list_files(name: str, skipped: Counter[str]) -> Listing:
    listing = hub_listing(name, skipped) if name.startswith("hf:/") else local_listing(name, skipped)
    if not listing.files:
        raise UserError(f"no files at {name}: give a file, a folder, a quoted glob or hf://datasets/OWNER/NAME")
    return listing


def stamp(file: File, by_content: bool) -> str:
    """Changes when the file does."""
    if file.revision:
        return f"{file.name} {file.revision}"
    path = file.fetch()
    if not path.is_file():  # a pipe, which can be read only once
        return secrets.token_hex()
    if by_content:
        digest = hashlib.sha256()
        with path.open("rb") as content:
            while block := content.read(2**20):
                digest.update(block)
        return f"{path.name} {digest.hexdigest()}"
    return f"{file.identity} {file.size} {path.stat().st_mtime_ns}"


def before_wildcards(pattern: PurePath) -> PurePath:
    return type(pattern)(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))


def glob_pattern(pattern: str) -> re.Pattern[str]:
    """Matches the paths that a glob names, and those below them. huggingface_hub's globs are fsspec's."""
    translate = require("fsspec.utils", "data").glob_translate
    try:
        return re.compile(translate(pattern) + "|" + translate(pattern + "/**"))
    except ValueError as error:
        raise UserError(f"{pattern} is not a glob ({first_line(error)}): write **/*.SUFFIX for any depth") from None


def local_file(path: Path, base: PurePath) -> File:
    return File(str(path), str(path.resolve()), path.relative_to(base), path.stat().st_size, partial(Path, path))


def local_listing(name: str, skipped: Counter[str]) -> Listing:
    path = Path(name).expanduser()
    if not name.strip():  # an unset shell variable, which would stand for the working folder
        return Listing([], "file")
    if path.is_dir():
        return Listing([local_file(file, path) for file in walk(path, skipped)], "folder")
    if path.exists():
        return Listing([local_file(path, path.parent)], "file")
    found = set()
    for match in map(Path, glob.glob(str(path), recursive=True)):
        found.update(walk(match, skipped) if match.is_dir() else [match])
    return Listing([local_file(file, before_wildcards(path)) for file in sorted(found)], "glob")


def walk(folder: Path, skipped: Counter[str], above: frozenset[Path] = frozenset()) -> list[Path]:
    files = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            skipped["hidden files and folders"] += 1
        elif not path.is_dir():
            files.append(path)
        elif path.resolve() not in above:  # a link may lead back up
            files += walk(path, skipped, above | {folder.resolve()})
    return files


def hub_listing(name: str, skipped: Counter[str]) -> Listing:
    hub = require("huggingface_hub", "hf")
    try:
        uri = hub.parse_hf_uri(re.sub("^hf:/+", "hf://", name))  # a Path keeps only one of the slashes
    except ValueError:
        uri = None
    if uri is None or uri.type != "dataset":
        raise UserError(f"{name} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH]")
    wanted = PurePosixPath(uri.path_in_repo)
    above = "/".join(before_wildcards(wanted).parts[:-1])  # which is surely a folder
    tree = partial(hub.list_repo_tree, uri.id, above or None, recursive=True, revision=uri.revision)
    entries = ask_hub(name, lambda: list(tree(repo_type="dataset")))
    found = {PurePosixPath(entry.path): entry for entry in entries if isinstance(entry, hub.RepoFile)}

    def file(path: PurePosixPath, base: PurePath) -> File:
        url, entry = f"hf://datasets/{uri.id}/{path}", found[path]
        fetch = partial(download, uri.id, entry.path, "dataset", uri.revision)
        return File(url, f"{url} {entry.blob_id}", path.relative_to(base), entry.size, fetch, entry.blob_id)

    def visible(paths: list[PurePosixPath], base: PurePath) -> list[File]:
        files = [file(path, base) for path in sorted(paths)]
        shown = [file for file in files if not any(part.startswith(".") for part in file.inside.parts)]
        skipped["hidden files and folders"] += len(files) - len(shown)
        return shown

    if wanted in found:
        return Listing([file(wanted, wanted.parent)], "file")
    if below := [path for path in found if path.is_relative_to(wanted)]:
        return Listing(visible(below, wanted), "folder")
    pattern = glob_pattern(str(wanted))
    return Listing(visible([path for path in found if pattern.match(str(path))], before_wildcards(wanted)), "glob")


def standard_library() -> list[File]:
    """The running Python's, without its tests."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
    tops = sorted(path for path in root.iterdir() if path.name not in left_out)
    paths = (path for top in tops for path in (sorted(top.rglob("*.py")) if top.is_dir() else [top]))
    files = (local_file(path, root) for path in paths if path.suffix == ".py")
    return [file for file in files if left_out.isdisjoint(file.inside.parts)]
