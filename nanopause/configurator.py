"""Config files and flags into dataclasses. A value is parsed by its field's declared type."""

import argparse
import dataclasses
import difflib
import inspect
import math
import os
import re
import runpy
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from nanopause.errors import UserError, first_line
from nanopause.source import ROOT

PathName = Annotated[str, "path"]  # a path that stays a string, as JSON needs
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def declared(schemas: Iterable[type]) -> dict[str, Any]:
    return {key: kind for schema in schemas for key, kind in get_type_hints(schema, include_extras=True).items()}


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
    return str(value) if kind is str else kind(os.path.expanduser(value))  # a shell leaves --out=~/x as it is


def known(key: str, kinds: dict[str, Any], where: str = "") -> None:
    if key not in kinds:
        close = difflib.get_close_matches(key, kinds, n=1)
        raise UserError(f"{where}unknown key {key}: " + (f"did you mean {close[0]}?" if close else "--help lists them"))


def checked(key: str, value: Any, kinds: dict[str, Any], where: str = "") -> Any:
    known(key, kinds, where)
    try:
        return convert(value, kinds[key])
    except ValueError as expected:
        raise UserError(f"{where}{key} must be {expected}, not {value!r}") from None


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flag = re.match(r"argument (--\w+): expected", message)
        raise UserError(f"{flag[1]} needs a value, as in {flag[1]}=VALUE" if flag else message)


def spelt_out(words: list[str], kinds: dict[str, Any]) -> list[str]:
    """The spellings that argparse would misread, as ones that it knows."""
    result: list[str] = []
    for word in words:
        name, equals, text = word.partition("=")
        key = name.removeprefix("--").replace("-", "_")
        waiting = kinds.get(result[-1][2:]) if result and result[-1].startswith("--") else None
        if waiting in (bool, bool | None) and word.lower() not in BOOLEANS:  # --json RUN
            result[-1] += "=True"
            waiting = None
        if waiting and not (name.startswith("--") and key in kinds):  # a value, even if it starts with a dash
            if waiting == list[Path]:
                result.append(word)
            else:
                result[-1] += f"={word}"
        elif name.startswith("--") and word != "--help":
            known(key, kinds)
            result.append(f"--{key}{equals}{text}")
        elif equals and key in kinds:
            raise UserError(f"a flag starts with two dashes: --{word}")
        else:
            result.append(word)
    return result


def parse_flags(usage: str | None, *schemas: type, argv: list[str] | None = None) -> tuple[list[str], dict[str, Any]]:
    """The positional arguments, and the values of `--key=value` and `--key value` flags."""
    kinds, words = declared(schemas), sys.argv[1:] if argv is None else argv
    parser = Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true")
    for key, kind in kinds.items():
        if kind == list[Path]:  # the shell may have expanded a glob
            parser.add_argument(f"--{key}", action="extend", nargs="+")
        elif kind in (bool, bool | None):
            parser.add_argument(f"--{key}", action="append", nargs="?", const="True")
        else:
            parser.add_argument(f"--{key}", action="append")
    flags, positional = parser.parse_known_args(spelt_out(words, kinds))
    if "help" in flags:
        fields = [line for schema in schemas for line in inspect.getsource(schema).splitlines()]
        print(usage, "Keys:", *(line for line in fields if line[4:].split(":")[0] in kinds), sep="\n")
        sys.exit(0)

    values: dict[str, Any] = {}
    for key, texts in vars(flags).items():
        for text in texts:
            value = checked(key, text, kinds)
            values[key] = (values.get(key) or []) + value if isinstance(value, list) else value
    return positional, values


def read_config(name: str) -> dict[str, Any]:
    """A config file's assignments. Names that start with `_` are the file's own."""
    path = Path(name).expanduser()
    if not path.is_file():
        path = ROOT / name
    if not path.is_file():
        raise UserError(f"no config file {name}: the shipped ones are in {ROOT / 'config'}")
    not_a_config = UserError(f"{name} is not a config file: to train on a text, run prepare.py on it and pass --data")
    if path.suffix != ".py" and path.stat().st_size > 2**16:
        raise not_a_config
    try:
        assigned = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"{name} is not a valid config file: {type(error).__name__}: {first_line(error)}") from None
    keys = [key for key, value in assigned.items() if not (key[0] == "_" or inspect.ismodule(value) or callable(value))]
    if path.suffix != ".py" and not keys:  # lines of JSON are valid Python
        raise not_a_config
    return {key: assigned[key] for key in keys}


def read_configs(names: list[str], *schemas: type) -> dict[str, Any]:
    """Later files win."""
    kinds = declared(schemas)
    return {key: checked(key, value, kinds, f"{name}: ") for name in names for key, value in read_config(name).items()}


def fill[T](schema: type[T], values: dict[str, Any]) -> T:
    """An instance of a dataclass from those of `values` that it declares."""
    keys = {field.name for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    return schema(**{key: value for key, value in values.items() if key in keys})
