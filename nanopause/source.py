"""The source that is running: which files it is, whether they have been edited, and a copy that runs.

Files go by their names in a clone, such as model.py and nanopause/errors.py, whether this is a clone or a wheel. Each
is read once, so a job that is under way is not confused by later edits.
"""

import ast
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from nanopause.files import publish

PACKAGE = Path(__file__).parent
IN_WHEEL = (PACKAGE / "config").is_dir()
ROOT = PACKAGE if IN_WHEEL else PACKAGE.parent
FRONT = ("model", "train_kernels", "train", "prepare", "sample", "eval", "compare", "bench", "convert")

# The hand-written twins (decode/fused.py, decode/one_pass.py and serving/vllm_model.py) compute what these files
# compute, as long as `structure` gives this for them. Change it only after bringing the twins up to date.
MIRRORED = ("model.py", "train_kernels.py", "nanopause/flash.py", "nanopause/decode/cache.py")
STOCK = "0f1a51a3c3fd6645"

Files = dict[str, Path]


@cache
def read(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")


@cache
def parse(path: Path) -> ast.Module:
    return ast.parse(read(path))


def locate(name: str) -> Path:
    """Where one of the project's own files lies."""
    if name.startswith("nanopause/"):
        return PACKAGE.parent / name
    spec = None if IN_WHEEL else find_spec(name.removesuffix(".py"))  # the file that its forwarder finds
    return Path(spec.origin) if spec and spec.origin else ROOT / name


def file_of(module: str, home: Path) -> tuple[str, Path] | None:
    """The name and path of a module of ours, or of one that a fork keeps in `home`. None for a library."""
    if (stem := module.removeprefix("nanopause.")) in FRONT:
        return f"{stem}.py", locate(f"{stem}.py")
    folder = PACKAGE.parent if module.partition(".")[0] == "nanopause" else home
    for name in (module.replace(".", "/") + "/__init__.py", module.replace(".", "/") + ".py"):
        if (folder / name).is_file():
            return name, folder / name
    return None


def modules_named(name: str, path: Path) -> Iterator[str]:
    """All that a file's import statements may load, with the packages on the way."""
    package = ".".join(name.split("/")[:-1])
    for node in ast.walk(parse(path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = ""
            if isinstance(node, ast.ImportFrom):
                start = resolve_name("." * node.level + (node.module or ""), package) + "."
            for alias in node.names:
                parts = (start + alias.name).split(".")
                yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


@cache
def imported_by(script: Path) -> Files:
    """A file at the root, and every file of the project that it imports, directly or not."""
    found, waiting = {script.name: script}, [(script.name, script)]
    while waiting:
        for module in set(modules_named(*waiting.pop())):
            file = file_of(module, script.parent)
            if file and file[0] not in found:
                found[file[0]] = file[1]
                waiting.append(file)
    return dict(sorted(found.items()))


def model_files() -> Files:
    return imported_by(locate("model.py"))


def hashes(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(read(path)).hexdigest()[:12] for name, path in files.items()}


def changed(then: dict[str, str], now: dict[str, str]) -> list[str]:
    """The files of `now` that are new or edited. One that is gone shows in the file that imported it."""
    return [name for name in now if then.get(name) != now[name]]


def copy_name(code: dict[str, str]) -> str:
    """Where in a run's folder the source with these hashes is kept."""
    return f"code/{hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:8]}"


def save_copy(files: Files, run: Path) -> None:
    """Keep `files` in a run's folder, with the rest of the project, laid out as a clone whose scripts run."""
    target = run / copy_name(hashes(files))
    if target.exists():
        return
    project = {f"{stem}.py": locate(f"{stem}.py") for stem in FRONT}
    project |= {f"config/{path.name}": path for path in ROOT.glob("config/*.py")}
    for path in PACKAGE.rglob("*"):
        if path.is_file() and path.parent.name not in ("__pycache__", "config"):
            project[path.relative_to(PACKAGE.parent).as_posix()] = path
    contents = {name: read(path) for name, path in (project | files).items() if path.is_file()}
    contents |= {f"nanopause/{stem}.py": f"from {stem} import *\n".encode() for stem in FRONT}
    staged = run / ".code"
    shutil.rmtree(staged, ignore_errors=True)
    for name, content in contents.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).write_bytes(content)
    target.parent.mkdir(exist_ok=True)
    publish(staged, target)


def command(script: str, *words: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run one of the scripts, from any folder."""
    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    return [sys.executable, "-m", "nanopause", script, *words], os.environ | {"PYTHONPATH": path}


def structure(node: object) -> object:
    """A syntax tree without its docstrings, in a form that is the same in every version of Python."""
    if isinstance(node, list):
        return [structure(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if isinstance(node, ast.AST):
        fields = [(name, structure(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, [field for field in fields if field != ("is_lazy", 0)]  # imports have it from 3.15
    return node


@cache
def mirrored_digest() -> str:
    return hashlib.sha256(repr([structure(parse(locate(name))) for name in MIRRORED]).encode()).hexdigest()[:16]


def is_stock() -> bool:
    """Whether the model's source is ours, but for comments and layout."""
    return mirrored_digest() == STOCK
