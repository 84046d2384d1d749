"""The source that an export carries: the wrapper, model.py and all that they import, a fork's new files included.

transformers wants such files side by side, importing each other relatively. So layers/gate.py becomes layers__gate.py,
and only the import statements change.
"""

import ast
import hashlib
from collections.abc import Callable
from importlib.util import resolve_name
from typing import Any

from nanopause import source

WRAPPER = {
    "nanopause.serving.configuration_nanopause": "configuration_nanopause",
    "nanopause.serving.modeling_nanopause": "modeling_nanopause",
}
# The exports of version 0.1 do not say whether they were edited. These are their files, and their digest if not.
UNMARKED_SOURCE, UNMARKED_STOCK = ("model.py", "train_kernels.py"), "2596d541e60c58db"


def digest(files: list[bytes]) -> str:
    """Of some source, but for comments and layout."""
    trees = [source.structure(ast.parse(code)) for code in files]
    return hashlib.sha256(repr(trees).encode()).hexdigest()[:16]


def model_digest() -> str:
    return digest([source.read(path) for path in source.model_files().values()])


def was_stock(config: dict[str, Any], read: Callable[[str], bytes | None]) -> bool:
    """Whether the export with this config.json came from unedited source. `read` gives its files."""
    if "stock" in config:
        return config["stock"]
    files = [code for name in UNMARKED_SOURCE if (code := read(name))]
    return not files or digest(files) == UNMARKED_STOCK


def flat_name(file: str) -> str:
    return file.removesuffix(".py").replace("/__init__", "_package").replace("/", "__")


def flat_names() -> dict[str, str]:
    """From each name by which a carried module can be imported, to its name in the export."""
    names = dict(WRAPPER)
    for file in source.model_files():
        parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
        names[".".join(parts)] = flat_name(file)
        for end in range(1, len(parts)):  # a package needs no __init__.py
            names[".".join(parts[:end])] = flat_name("/".join([*parts[:end], "__init__.py"]))
    return names | {f"nanopause.{stem}": stem for stem in source.FRONT if stem in names}


def plain_import(alias: ast.alias, names: dict[str, str]) -> str:
    """For `import a.b`, which binds a and gives it the attribute b, or for `import a.b as c`."""
    if alias.name not in names:
        return f"import {ast.unparse(alias)}"
    if alias.asname:
        return f"from . import {names[alias.name]} as {alias.asname}"
    parts = alias.name.split(".")
    modules = [".".join(parts[: end + 1]) for end in range(len(parts))]
    statements = [f"from . import {names[parts[0]]} as {parts[0]}"]
    for inner in modules[1:]:
        statements += [f"from . import {names[inner]}", f"{inner} = {names[inner]}"]
    return "; ".join(statements)


def relative_import(node: ast.Import | ast.ImportFrom, package: str, names: dict[str, str]) -> str | None:
    """What takes this statement's place. None if it imports only libraries."""
    if isinstance(node, ast.Import):
        ours = any(alias.name in names for alias in node.names)
        return "; ".join(plain_import(alias, names) for alias in node.names) if ours else None
    module = resolve_name("." * node.level + (node.module or ""), package)
    if module not in names:
        return None
    statements, members = [], []
    for alias in node.names:
        if submodule := names.get(f"{module}.{alias.name}"):  # a package's own name comes before its file's
            statements.append(f"from . import {names[module]}, {submodule}")
            statements.append(f"{alias.asname or alias.name} = getattr({names[module]}, {alias.name!r}, {submodule})")
        else:
            members.append(ast.unparse(alias))
    if members:
        statements.insert(0, f"from .{names[module]} import {', '.join(members)}")
    return "; ".join(statements)


def with_relative_imports(code: bytes, package: str, names: dict[str, str]) -> bytes:
    lines = code.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    imports = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if statement := relative_import(node, package, names):
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
            lines[first : last + 1] = [before + statement.encode() + after]
    return b"".join(lines)


def exported_code() -> dict[str, bytes]:
    """The export's Python files, by name."""
    names = flat_names()
    files = dict.fromkeys(names.values(), b"")
    for file, path in source.model_files().items():
        files[flat_name(file)] = with_relative_imports(source.read(path), ".".join(file.split("/")[:-1]), names)
    for stem in WRAPPER.values():
        files[stem] = with_relative_imports(source.read(source.locate(f"nanopause/serving/{stem}.py")), "", names)
    listed = "".join(f"    from .{stem} import *\n" for stem in sorted(files) if stem not in WRAPPER.values())
    files["modeling_nanopause"] += (
        f"\n\nif False:  # transformers copies the files named in this form\n{listed}".encode()
    )
    return {f"{stem}.py": code for stem, code in files.items()}
