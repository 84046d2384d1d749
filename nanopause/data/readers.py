"""Documents out of one file: text, JSON lines, a JSON array or Parquet, compressed or not, in bounded memory."""

import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any, Literal

from nanopause.errors import UserError, first_line, require

MAX_RECORD = 2**25  # characters in one JSON or Parquet record: ten times War and Peace. Text files have no limit.
BLOCK = 2**16
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
CODECS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".zst": ZSTD, ".zstd": ZSTD}
KINDS = {
    suffix: kind
    for kind, suffixes in {
        "json": ".json .jsonl .ndjson .jsonlines",
        "parquet": ".parquet .pq",
        "a CSV table": ".csv .tsv",
        "a spreadsheet": ".xlsx .xlsm .xls .ods .numbers",
        "a binary file": ".pdf .rtf .doc .docx .epub .zip .tar .tgz .7z .arrow .bin .npy .pkl .pyc .png .jpg .jpeg",
    }.items()
    for suffix in suffixes.split()
}


@dataclass(frozen=True)
class Reading:
    field: str = "text"  # the column or key that holds a record's text
    encoding: str = "utf-8"  # of text and JSON files
    format: Literal["auto", "text", "json", "parquet"] = "auto"  # auto: by the file's suffix
    skip_broken: bool = False  # count and skip records that cannot be read, instead of stopping


class NotText(UserError):
    """The file is of a kind that holds no documents."""


def kind_of(name: str) -> str:
    path = PurePath(name.lower())
    return KINDS.get((path.with_suffix("") if path.suffix in CODECS else path).suffix, "text")


def read_documents(path: Path, name: str, how: Reading, skipped: Counter[str]) -> Iterator[Iterable[str]]:
    """Each document as its consecutive blocks of text. Use up one document before asking for the next."""
    kind = kind_of(name) if how.format == "auto" else how.format
    if kind == "text":
        blocks = read_text(path, name, how.encoding)
        first = next(blocks, "")
        if how.format == "auto" and re.match(rf'(?i)\s*(\[\s*)?{{\s*("[^\n]*)?"{re.escape(how.field)}"\s*:', first):
            raise UserError(f"{name} looks like JSON records: pass --format=json, or --format=text to read it as it is")
        yield chain([first], blocks)
        return
    if kind not in ("json", "parquet"):
        raise NotText(f"{name} is {kind}, not text: save its documents as JSONL, Parquet or .txt files")
    unit = "line" if kind == "json" else "row"
    for number, record in read_file(
        path, name, partial(json_records if kind == "json" else parquet_records, name, how)
    ):
        try:
            yield [text_of(record, how.field)]
        except ValueError as error:
            if not how.skip_broken:
                raise UserError(f"{name}, {unit} {number}: {error}, or pass --skip_broken to leave it out") from None
            skipped["broken records"] += 1


def read_file(path: Path, name: str, reader: Any) -> Iterator[Any]:
    """What `reader` yields from the decompressed file."""
    codec = CODECS.get(PurePath(name).suffix.lower())
    with (require(codec, "data").open if codec else open)(path, "rb") as file:
        try:
            yield from reader(file)
        except UserError:
            raise
        except (UnicodeError, LookupError) as error:
            raise UserError(f"{name} is not in that encoding ({error}): name the right one with --encoding") from None
        except Exception as error:  # each codec has its own kinds
            raise UserError(f"{name} is truncated or damaged ({first_line(error)}): copy it again") from None


def decoded(file: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """Blocks of text with plain line ends and no byte-order mark."""
    # Undecodable bytes become surrogates, which valid text never holds, so that their line can be named.
    stream, line = io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1
    for index, block in enumerate(iter(partial(stream.read, BLOCK), "")):
        if "\0" in block and index == 0:
            kind = UserError if "\0\0" not in block and block.count("\0") > len(block) / 5 else NotText
            raise kind(f"{name}, line 1: it is a binary file or UTF-16 text: for the latter pass --encoding=utf-16")
        try:
            block.encode()
        except UnicodeEncodeError as error:
            line += block.count("\n", 0, error.start)
            raise UserError(
                f"{name}, line {line}: not {encoding}: name its encoding, as in --encoding=cp1252"
            ) from None
        line += block.count("\n")
        yield block if index else block.removeprefix("\ufeff")


def read_text(path: Path, name: str, encoding: str = "utf-8") -> Iterator[str]:
    return read_file(path, name, partial(decoded, name=name, encoding=encoding))


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a record is over {MAX_RECORD:,} characters: split it, or save it as a text file")


def json_records(name: str, how: Reading, file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    """(line, record) pairs. A line that does not parse gives its error as the record."""
    blocks, head = decoded(file, name, how.encoding), []
    for block in blocks:
        head.append(block)
        if block.strip():
            break
    reader = json_array if "".join(head).lstrip().startswith("[") else json_lines
    return reader(name, chain(head, blocks))


def json_lines(name: str, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    number = 0
    unfinished: list[str] = []
    for block in chain(blocks, "\n"):
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
        unfinished.append(rest)
        for line in lines:
            number += 1
            if line := line.removeprefix("\ufeff").strip():  # files joined with `cat` keep their marks
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError) as error:
                    yield number, ValueError(f"not a line of JSON ({getattr(error, 'msg', error)}): mend it")
        if len(unfinished) * BLOCK > MAX_RECORD:
            raise too_long(f"{name}, line {number + 1}")


def json_array(name: str, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """The items of one array, without holding more than one in memory."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    text, at, line = "", 0, 1

    def more() -> bool:
        """Double the unread text, so that a long item is parsed only a few times."""
        nonlocal text, at
        if len(text) - at > MAX_RECORD:
            raise too_long(f"{name}, line {line}")
        new = "".join(block for _, block in zip(range(1 + (len(text) - at) // BLOCK), blocks, strict=False))
        text, at = text[at:] + new, 0
        return bool(new)

    def move(to: int) -> None:
        nonlocal at, line
        line, at = line + text.count("\n", at, to), to

    def peek() -> str:
        while True:
            move(space.match(text, at).end())  # type: ignore[union-attr]
            if at < len(text) or not more():
                return text[at : at + 1]

    separator = "["
    while peek() == separator:
        move(at + 1)
        separator = ","
        while peek() != "]":
            try:
                record, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                where = line + text.count("\n", at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                if cut_short and more():
                    continue
                raise UserError(f"{name}, line {where}: broken JSON ({error.msg}): mend the file") from None
            yield line, record
            move(end)
            break
    closed = peek() == "]"
    move(at + closed)
    if not closed or peek():
        raise UserError(f"{name}, line {line}: the JSON array is cut short, or has more after its end: mend the file")


def parquet_records(name: str, how: Reading, file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    table = require("pyarrow.parquet", "data").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    try:
        column = key_of(table.schema_arrow.names, how.field)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
    batches = table.iter_batches(batch_size=16, columns=[column], use_threads=False)
    for number, text in enumerate(chain.from_iterable(batch.column(0).to_pylist() for batch in batches), 1):
        if isinstance(text, str) and len(text) > MAX_RECORD:
            raise too_long(f"{name}, row {number}")
        yield number, {how.field: text}


def key_of(keys: Iterable[str], field: str) -> str:
    if field in keys:
        return field
    matches = [key for key in keys if key.strip().lower() == field.lower()]
    if len(matches) != 1:
        raise ValueError(f"no field {field!r} among {list(keys)[:12]}: name the text's with --field")
    return matches[0]


def text_of(record: Any, field: str) -> str:
    if isinstance(record, ValueError):
        raise record
    text = record[key_of(record, field)] if isinstance(record, dict) else record
    if text is not None and not isinstance(text, str):
        raise ValueError(f"{field!r} holds a {type(text).__name__}, not text: name the text's field with --field")
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds half of a surrogate pair: mend it") from None
    return text or ""
