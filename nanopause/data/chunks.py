"""A file in chunks of bounded size, which workers can parse and tokenize apart from each other."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

from nanopause.data.json_array import array_items
from nanopause.data.readers import NotText, Reading, as_utf8, kind_of, read_file, read_text
from nanopause.data.records import MAX_RECORD, characters_in, field_among, parse_lines, too_long
from nanopause.errors import UserError, require

CHUNK = 2**19  # characters
LONG = 2**22  # characters; a document of this size is known by its opening, and is never held in memory whole
PIECE = 2**16  # characters that a tokenizer is given at once
WORD_END = re.compile(r"(?s).*[^\W\d_](?=[ \n,.，。、])")  # the last place where a letter ends a word


class Lines(NamedTuple):
    """JSON lines, not yet parsed."""

    size: int
    first: int  # the number of its first line
    content: bytes
    unit: str = "line"

    @property
    def records(self) -> Iterator[tuple[int, Any]]:
        return parse_lines(self.content, self.first)


class Records(NamedTuple):
    size: int
    unit: str  # what their numbers count
    records: list[tuple[int, Any]]


class Passage(NamedTuple):
    """A part of a long document."""

    size: int
    key: float
    opens: bool
    text: str


class Skipped(NamedTuple):
    """A file that holds no documents."""

    size: int
    reason: str


Chunk = Lines | Records | Passage | Skipped


def key_of(text: bytes) -> float:
    """A number from 0 to 1 that a document shares with its copies, however each was saved."""
    digest = hashlib.sha256(text[:LONG].replace(b"\r", b"").strip()).digest()
    return int.from_bytes(digest[:8], "big") / 2**64


def cut(blocks: Iterable[str]) -> Iterator[str]:
    """A document in pieces that end where a word does. No token spans such a place, so the ids are the whole's."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PIECE:
            match = WORD_END.match(text, start, start + PIECE)
            end = match.end() if match else start + PIECE
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def read_chunks(path: Path, name: str, how: Reading) -> Iterator[Chunk]:
    kind = kind_of(name) if how.format == "auto" else how.format
    if kind == "text":
        return text_chunks(read_text(path, name, how.encoding), name, how)
    if kind == "json":
        return read_file(path, name, partial(json_chunks, name=name, encoding=how.encoding))
    if kind == "parquet":
        return read_file(path, name, partial(parquet_chunks, name=name, field=how.field))
    raise NotText(f"{name} is {kind}, not text: save its documents as JSONL, Parquet or .txt files")


def grouped(records: Iterable[tuple[int, Any, int]], unit: str) -> Iterator[Records]:
    """From each record's number, value and size."""
    group, total = [], 0
    for number, record, size in records:
        group.append((number, record))
        total += size + 16  # so that empty records make no huge chunk
        if total >= CHUNK:
            yield Records(total, unit, group)
            group, total = [], 0
    if group:
        yield Records(total, unit, group)


def separated(blocks: Iterable[str], separator: str | None) -> Iterator[tuple[int, str]]:
    """The text in blocks, each with its document's number, and without the lines that hold only the separator."""
    if separator is None:
        yield from ((0, block) for block in blocks)
        return
    pattern = re.compile(rf"(?m)^[ \t]*{re.escape(separator.strip())}[ \t]*\n")
    number, line, mid_line = 0, "", False
    for block in blocks:
        text, start = line + block, 0
        if mid_line:  # the rest of a line too long to be a separator
            start = text.find("\n") + 1 or len(text)
            yield number, text[:start]
        end = max(start, text.rfind("\n") + 1)
        for match in pattern.finditer(text, start, end) if separator.strip() in text else ():
            yield number, text[start : match.start()]
            number, start = number + 1, match.end()
        mid_line = len(text) - end > len(separator) + 256 or (mid_line and "\n" not in text)
        end = len(text) if mid_line else end
        yield number, text[start:end]
        line = text[end:]
    yield number, "" if pattern.match(line + "\n") else line


def text_documents(blocks: Iterable[str], separator: str | None) -> Iterator[Iterator[str]]:
    """Each document in blocks. Use up one before asking for the next."""
    for _, numbered in groupby(separated(blocks, separator), key=lambda pair: pair[0]):
        yield (block for _, block in numbered)


def text_chunks(blocks: Iterator[str], name: str, how: Reading) -> Iterator[Chunk]:
    first, fields = next(blocks, ""), f"{re.escape(how.field)}|messages"
    if how.format == "auto" and re.match(rf'(?i)\s*(\[\s*)?{{\s*("[^\n]*)?"({fields})"\s*:', first):
        raise UserError(f"{name} looks like JSON records: pass --format=json, or --format=text to read it as it is")
    for number, rest in enumerate(text_documents(chain([first], blocks), how.separator)):
        opening, size = [], 0
        for block in rest:
            opening.append(block)
            size += len(block)
            if size >= LONG:
                break
        text = "".join(opening)
        if size >= LONG:
            key = key_of(text.encode())
            for index, piece in enumerate(cut(chain([text], rest))):
                yield Passage(len(piece), key, index == 0, piece)
        elif text or number == 0:  # nothing need follow the last separator
            yield Records(size + 16, "document", [(number + 1, text)])


def json_chunks(file: IO[bytes], name: str, encoding: str) -> Iterator[Chunk]:
    blocks, line = as_utf8(file, name, encoding), 1
    for block in blocks:
        if block.isspace():
            line += block.count(b"\n")
        elif block.lstrip().startswith(b"["):
            yield from grouped(array_items(chain([block], blocks), name, line), "line")
        elif block:
            yield from line_chunks(chain([block], blocks), name, line)


def line_chunks(blocks: Iterator[bytes], name: str, line: int) -> Iterator[Lines]:
    held, size, unfinished = [], 0, 0
    for block in blocks:
        held.append(block)
        size += len(block)
        end = block.rfind(b"\n") + 1
        unfinished = 0 if end else unfinished + characters_in(block)
        if unfinished > MAX_RECORD:
            line += b"".join(held).count(b"\n")
            raise too_long(f"{name}, line {line}")
        if end and size >= CHUNK:
            content = b"".join([*held[:-1], block[:end]])
            yield Lines(len(content), line, content)
            held, size, line = [block[end:]], len(block) - end, line + content.count(b"\n")
    yield Lines(size, line, b"".join(held))


def parquet_chunks(file: IO[bytes], name: str, field: str) -> Iterator[Records]:
    table = require("pyarrow.parquet", "data").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    try:
        column = field_among(table.schema_arrow.names, field)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
    columns = {column, *({"messages", "tools"} & set(table.schema_arrow.names))}

    def rows() -> Iterator[tuple[int, Any, int]]:
        batches = table.iter_batches(batch_size=16, columns=sorted(columns), use_threads=False)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            size = len(row[column]) if isinstance(row[column], str) else len(json.dumps(row, default=str))
            if size > MAX_RECORD:
                raise too_long(f"{name}, row {number}")
            yield number, row, size

    return grouped(rows(), "row")
