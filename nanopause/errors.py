"""A user's mistake gets one line and exit status 2. A bug keeps its traceback."""

import atexit
import errno
import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any

WRITE_ERRORS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS, errno.EIO)
failures: list[str] = []  # why this process is ending, which the other ranks of a job are told


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class Damaged(UserError):
    """A stored file cannot be read."""


class Diverged(UserError):
    """The loss, a gradient or a weight is no longer finite."""


def check_keys(
    values: object, positive: str, not_negative: str = "", shares: str = "", rules: dict[str, bool] | None = None
) -> None:
    """Refuse all of a dataclass's faults in one line. `rules` maps a message to whether all is well."""
    problems = [f"{key} must be above 0" for key in positive.split() if getattr(values, key) <= 0]
    problems += [f"{key} must not be negative" for key in not_negative.split() if (getattr(values, key) or 0) < 0]
    problems += [f"{key} must be 0 to 1" for key in shares.split() if not 0 <= getattr(values, key) <= 1]
    problems += [message for message, holds in (rules or {}).items() if not holds]
    if problems:
        raise UserError("; ".join(problems))


def say(message: str) -> None:
    """Print to standard error, once for all the ranks of a job."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f'{error.name} is not installed: run pip install ".[{extra}]" in a nanopause clone') from None


def script(main: Callable[[], None]) -> Callable[[], None]:
    """Decorate a script's main() so that what is not a bug ends without a traceback."""

    @functools.wraps(main)
    def run() -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what this locale cannot show
        gc.freeze()  # or a collection, which comes at any time, spends a tenth of a second on torch's modules
        atexit.register(gc.unfreeze)  # or Triton lists all that has not been collected
        try:
            return main()
        except KeyboardInterrupt:
            failures.append("interrupted")
            sys.exit(130)
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except UserError as error:
            message = str(error)
        except OSError as error:
            if not error.filename and error.errno not in WRITE_ERRORS:
                raise
            message = f"{error.filename or 'cannot write'}: {error.strerror}"
        failures.append(message)
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)

    return run
