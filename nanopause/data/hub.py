"""Calls to the Hugging Face Hub: a passing error is tried again, and a lasting one is called what it is."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nanopause.errors import UserError, first_line, require, say

WAITS = (1, 2, 4, 8, 16)  # seconds


class NotOnHub(UserError):
    """There is no such repository or file, as far as this user can see."""


class NoAnswer(UserError):
    """The machine is offline."""


def hub_answer(error: BaseException) -> BaseException:
    """huggingface_hub reports some answers as a miss in its cache, with the server's error as the cause."""
    while not hasattr(error, "response") and error.__cause__:
        error = error.__cause__
    return error


def status_of(error: BaseException) -> int:
    """The HTTP status, or 0 where no server answered."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def explained(what: str, error: BaseException) -> UserError:
    errors, failed = require("huggingface_hub.errors", "hf"), f"cannot read {what} from the Hub"
    if isinstance(error, errors.GatedRepoError):
        return UserError(f"{failed}: it is gated, so ask for access on its page and run `hf auth login`")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{failed}: the repository has no such revision, so check the branch, tag or commit")
    if isinstance(error, errors.RepositoryNotFoundError):
        return NotOnHub(f"{failed}: the repository is missing or private, so check its name or run `hf auth login`")
    if status_of(error) == 404:
        return NotOnHub(f"{failed}: the repository has no such file or folder, so check the path")
    fix = "check its name, your network and `hf auth login`, or download it and give the folder"
    kind = UserError if status_of(error) else NoAnswer
    return kind(f"{failed} ({first_line(error)}): {fix}")


def ask_hub[T](what: str, call: Callable[[], T]) -> T:
    """The result of a call to huggingface_hub. `what` names the thing asked for in messages."""
    waits = list(WAITS)
    while True:
        try:
            return call()
        except Exception as error:  # those of the library, and of its HTTP client
            answer = hub_answer(error)
        status = status_of(answer)
        if not waits or not (status >= 500 or status in (408, 429)):
            raise explained(what, answer)
        say(f"the Hub answered {status} for {what}: trying again in {waits[0]} s")
        time.sleep(waits.pop(0))


def download(repo: str, file: str, repo_type: str = "model", revision: str | None = None) -> Path:
    """A file's place in the Hub's cache."""
    fetch = require("huggingface_hub", "hf").hf_hub_download
    what = f"hf://datasets/{repo}/{file}" if repo_type == "dataset" else f"{repo}/{file}"
    return Path(ask_hub(what, partial(fetch, repo, file, repo_type=repo_type, revision=revision)))
