"""A file's bytes and text, compressed or not, a block at a time."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path, PurePath
from typing import IO, Literal

from nanopause.errors import UserError, first_line

BLOCK = 2**16
ZSTD = "compression.zstd"
CODECS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".zst": ZSTD, ".zstd": ZSTD}
KINDS = {
    suffix: kind
    for kind, suffixes in {
        "json": ".json .jsonl .ndjson .jsonlines",
        "parquet": ".parquet .pq",
        "a CSV table": ".csv .tsv",
        "a spreadsheet": ".xlsx .xlsm .xls .ods .numbers",
        "a formatted document": ".pdf .rtf .doc .docx .epub",
        "a binary file": ".zip .tar .tgz .7z .arrow .bin .npy .crc .pkl .pyc .png .jpg .jpeg",
    }.items()
    for suffix in suffixes.split()
}


@dataclass(frozen=True)
class Reading:
    field: str = "text"  # the column or key that holds a record's text; a record without it may have `messages`
    encoding: str = "utf-8"  # of text and JSON files
    format: Literal["auto", "text", "json", "parquet"] = "auto"  # auto: by the file's suffix
    separator: str | None = "<|endoftext|>"  # a line of a text file that holds only this ends a document
    skip_broken: bool = False  # count and skip records that cannot be read, instead of stopping


class NotText(UserError):
    """The file is of a kind that holds no documents."""


def suffix_of(name: str) -> str:
    """The one before any codec's."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in CODECS else path).suffix


def kind_of(name: str) -> str:
    return KINDS.get(suffix_of(name), "text")


def open_file(path: Path, name: str) -> IO[bytes]:
    codec = CODECS.get(PurePath(name).suffix.lower())
    if codec == ZSTD:  # `zstd --long` writes windows larger than a reader accepts by default
        zstd = import_module(ZSTD)
        return zstd.open(path, options={zstd.DecompressionParameter.window_log_max: 31})
    return (import_module(codec).open if codec else open)(path, "rb")


def read_file[T](path: Path, name: str, reader: Callable[[IO[bytes]], Iterable[T]]) -> Iterator[T]:
    """What `reader` yields from the decompressed file."""
    with open_file(path, name) as file:
        try:
            yield from reader(file)
        except UserError:
            raise
        except (UnicodeError, LookupError) as error:
            raise UserError(f"{name} is not in that encoding ({error}): name the right one with --encoding") from None
        except Exception as error:  # each codec has its own kinds
            if isinstance(error, MemoryError) or "not enough memory" in str(error):
                raise UserError(f"there is not enough memory to unpack {name}: allow this process more") from None
            raise UserError(f"{name} is truncated or damaged ({first_line(error)}): copy it again") from None


def not_in(encoding: str) -> str:
    return f"not {encoding}: name its encoding, as in --encoding=cp1252"


def raw_blocks(file: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """With plain line ends. Undecodable bytes become surrogates, which valid text never holds."""
    stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    first = stream.read(BLOCK)
    if "\0" in first:
        kind = UserError if "\0\0" not in first and first.count("\0") > len(first) / 5 else NotText
        raise kind(f"{name}, line 1: it is a binary file or UTF-16 text: for the latter pass --encoding=utf-16")
    if first.startswith("version https://git-lfs"):
        raise UserError(f"{name} is only a Git LFS pointer: run `git lfs pull` in its repository")
    yield first
    yield from iter(partial(stream.read, BLOCK), "")


def decoded(file: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """Blocks of text with plain line ends and no byte-order mark."""
    line = 1
    for index, block in enumerate(raw_blocks(file, name, encoding)):
        try:
            block.encode()
        except UnicodeEncodeError as error:
            line += block.count("\n", 0, error.start)
            raise UserError(f"{name}, line {line}: {not_in(encoding)}") from None
        line += block.count("\n")
        yield block if index else block.removeprefix("\ufeff")


def as_utf8(file: IO[bytes], name: str, encoding: str) -> Iterator[bytes]:
    """The same blocks in bytes. A file that should be UTF-8 already is left to the workers to decode."""
    if codecs.lookup(encoding).name != "utf-8":
        yield from (block.encode() for block in decoded(file, name, encoding))
        return
    for index, block in enumerate(raw_blocks(file, name, "latin-1")):  # in which a character is a byte
        yield block.encode("latin-1").removeprefix(b"" if index else codecs.BOM_UTF8)


def read_text(path: Path, name: str, encoding: str = "utf-8") -> Iterator[str]:
    return read_file(path, name, partial(decoded, name=name, encoding=encoding))
