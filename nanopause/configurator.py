"""Config files and flags into dataclasses. A value is parsed by its field's declared type."""

import dataclasses
import difflib
import inspect
import math
import runpy
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from nanopause.errors import UserError, first_line

PACKAGE = Path(__file__).parent
ROOT = PACKAGE if (PACKAGE / "config").is_dir() else PACKAGE.parent
T = TypeVar("T")
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def declared(schemas: Iterable[type]) -> dict[str, Any]:
    return {key: kind for schema in schemas for key, kind in get_type_hints(schema).items()}


def convert(value: Any, kind: Any) -> Any:
    """A flag's text or a config file's value as `kind`. Raises ValueError with what was expected."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):  # X | None
        return None if value is None or value == "None" else convert(value, arguments[0])
    if origin is list:
        if isinstance(value, str) and arguments[0] in (int, float):
            value = value.strip("[]()").replace(",", " ").split()
        return [convert(item, arguments[0]) for item in (value if isinstance(value, list | tuple | range) else [value])]
    if origin is Literal:
        if value not in arguments:
            raise ValueError("one of " + ", ".join(arguments))
        return value
    if kind is bool:
        if str(value).lower() not in BOOLEANS:
            raise ValueError("True or False")
        return BOOLEANS[str(value).lower()]
    if kind in (int, float):
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError("a whole number" if kind is int else "a number")
        return int(value) if kind is int and str(value).isdigit() else kind(number)
    if not isinstance(value, str | Path):
        raise ValueError("a string")
    return kind(value)


def checked(key: str, value: Any, kinds: dict[str, Any], where: str = "") -> Any:
    if key not in kinds:
        close = difflib.get_close_matches(key, kinds, n=1)
        raise UserError(f"{where}unknown key {key}: " + (f"did you mean {close[0]}?" if close else "--help lists them"))
    if value is ...:
        raise UserError(f"--{key} needs a value, as in --{key}=VALUE")
    try:
        return convert(value, kinds[key])
    except ValueError as expected:
        raise UserError(f"{where}{key} must be {expected}, not {value!r}") from None


def parse_flags(usage: str | None, *schemas: type, argv: list[str] | None = None) -> tuple[list[str], dict[str, Any]]:
    """The positional arguments, and the values of `--key=value` and `--key value` flags."""
    kinds, words = declared(schemas), list(sys.argv[1:] if argv is None else argv)
    flags = {f"--{key}" for key in kinds}
    positional: list[str] = []
    values: dict[str, Any] = {}
    while words:
        word = words.pop(0)
        if word in ("-h", "--help"):
            fields = [line for schema in schemas for line in inspect.getsource(schema).splitlines()]
            print(usage, "Keys:", *(line for line in fields if line[4:].split(":")[0] in kinds), sep="\n")
            sys.exit(0)
        if not word.startswith("--"):
            if word.partition("=")[0] in kinds and "=" in word:
                raise UserError(f"a flag starts with two dashes: --{word}")
            positional.append(word)
            continue
        key, equals, text = word[2:].partition("=")
        key = key.replace("-", "_")
        value: Any = text
        if not equals and kinds.get(key) in (bool, bool | None):
            value = words.pop(0) if words and words[0].lower() in BOOLEANS else True
        elif not equals:
            value = words.pop(0) if words and words[0].partition("=")[0] not in flags else ...
        value = checked(key, value, kinds)
        while kinds[key] == list[Path] and not equals and words and not words[0].startswith("--"):
            value.append(Path(words.pop(0)))  # the shell has expanded a glob
        values[key] = values.get(key, []) + value if isinstance(value, list) else value
    return positional, values


def read_configs(names: list[str], *schemas: type) -> dict[str, Any]:
    """The assignments in config files. Later files win, and names that start with `_` are the file's own."""
    kinds, values = declared(schemas), {}
    for name in names:
        path = Path(name) if Path(name).is_file() else ROOT / name  # the shipped configs
        if not path.is_file():
            raise UserError(f"no config file {name}: the shipped ones are in {ROOT / 'config'}")
        try:
            assigned = runpy.run_path(str(path))
        except Exception as error:
            raise UserError(f"{name} is not a valid config file: {type(error).__name__}: {first_line(error)}") from None
        for key, value in assigned.items():
            if not (key.startswith("_") or inspect.ismodule(value) or callable(value)):
                values[key] = checked(key, value, kinds, f"{name}: ")
    return values


def fill(schema: type[T], values: dict[str, Any]) -> T:
    """An instance of a dataclass from those of `values` that it declares."""
    keys = {field.name for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    return schema(**{key: value for key, value in values.items() if key in keys})
