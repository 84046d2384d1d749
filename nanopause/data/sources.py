"""From what the user names, files, folders, globs and Hub data sets, to a sorted list of files."""

import glob
import re
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nanopause.data.readers import kind_of
from nanopause.errors import UserError, first_line, require


class Source(NamedTuple):
    name: str
    fetch: Callable[[], Path]  # a Hub file is downloaded only when its turn comes
    named: bool  # by the user, who is told when it cannot be used; a folder's other files are skipped and counted


def find_sources(names: list[str], skipped: Counter[str]) -> dict[str, Source]:
    """Each file once, keyed so that two spellings of its path are the same."""
    found: dict[str, Source] = {}
    for name in names:
        files = hub_files(name, skipped) if name.startswith("hf:/") else local_files(name, skipped)
        if not files:
            raise UserError(f"no files at {name}: give a file, a folder, a quoted glob or hf://datasets/OWNER/NAME")
        found |= files
    return found


def local_files(name: str, skipped: Counter[str]) -> dict[str, Source]:
    literal = Path(name).expanduser()
    found = {}
    for match in [literal] if literal.exists() else map(Path, sorted(glob.glob(str(literal), recursive=True))):
        for path in walk(match, skipped, frozenset()) if match.is_dir() else [match]:
            found[str(path.resolve())] = Source(str(path), partial(Path, path), path == literal)
    return found


def walk(folder: Path, skipped: Counter[str], above: frozenset[Path]) -> list[Path]:
    files = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            skipped["hidden files and folders"] += 1
        elif not path.is_dir():
            files.append(path)
        elif path.resolve() not in above:  # a link may lead back up
            files += walk(path, skipped, above | {folder.resolve()})
    return files


def hub_files(name: str, skipped: Counter[str]) -> dict[str, Source]:
    match = re.fullmatch(r"hf:/+datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*?)/?", name)
    if not match:
        raise UserError(f"{name} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH]")
    hub = require("huggingface_hub", "hf")
    repo, revision, inside = match.groups()

    def ask(function: Callable[..., str], *arguments: str) -> str:
        try:
            return function(repo, *arguments, repo_type="dataset", revision=revision)
        except Exception as error:
            fix = "check its name, your network and `hf auth login`, or download it and give the folder"
            raise UserError(f"cannot read {name} from the Hub ({first_line(error)}): {fix}") from None

    def download(file: str) -> Path:
        return Path(ask(hub.hf_hub_download, file))

    found = {}
    for file in sorted(ask(hub.list_repo_files)):
        if not inside or fnmatch(file, inside) or fnmatch(file, inside + "/*"):
            if file != inside and kind_of(file) == "text" and ".txt" not in file.lower():
                skipped["files of the repository that are not data"] += 1
            else:
                url = f"hf://datasets/{repo}/{file}"
                found[url] = Source(url, partial(download, file), file == inside)
    return found
