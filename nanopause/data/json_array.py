"""The items of a JSON array, without holding more than one in memory."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from nanopause.data.readers import not_in
from nanopause.data.records import MAX_RECORD, characters_in, too_long
from nanopause.errors import UserError, first_line

MAX_DEPTH = 100
# Python writes these two into JSON, where they do not belong. They pass through the parser as numbers.
STAND_INS = {"NaN": "7305186429015537264819073", "Infinity": "7305186429015537264819074"}


def lines_of(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Pieces that do not go on past a line's end, nor stop inside one of the words above."""
    word = b""
    for block in blocks:
        text = word + block
        end = max(len(text.rstrip(b"NaInfity")), len(text) - len("Infinity"))
        yield from re.findall(rb"[^\n]+\n*|\n+", text[:end])
        word = text[end:]
    yield word


def parse_events(blocks: Iterable[bytes], name: str, line: int) -> Iterator[tuple[int, int, str, Any]]:
    """The parser's events, each with its line and the number of characters read so far."""
    import ijson

    # ijson's faster back end turns half a surrogate pair into another character, without a word.
    events, read = ijson.sendable_list(), 0
    parser = ijson.get_backend("python").basic_parse_coro(events)
    try:
        for text in filter(None, lines_of(blocks)):
            read += characters_in(text)
            for word, number in STAND_INS.items():
                text = text.replace(word.encode(), number.encode())
            parser.send(text)
            for event, value in [*events, ("read", None)]:
                yield line, read, event, value
            events.clear()
            line += text.count(b"\n")
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            raise UserError(f"{name}, line {line}: {not_in('utf-8')}") from None
        if isinstance(error, ijson.IncompleteJSONError) or "Additional data" in str(error):
            problem = "the JSON array is cut short, or has more after its end"
        else:
            problem = f"broken JSON ({re.sub(r' at:? .*', '', first_line(error))[:80]})"
        raise UserError(f"{name}, line {line}: {problem}: mend the file") from None
    finally:
        with suppress(ijson.JSONError):  # left to itself, it would print that it was stopped early
            parser.close()


def restored(item: Any) -> Any:
    """With the stand-ins turned back, and decimals as floats."""
    text = json.dumps(item, default=float)
    for word, number in STAND_INS.items():
        text = text.replace(number, word)
    return json.loads(text)


def array_items(blocks: Iterable[bytes], name: str, line: int) -> Iterator[tuple[int, Any, int]]:
    """Each item's first line, its value and its size in characters."""
    import ijson

    builder, depth, first, done = ijson.ObjectBuilder(), 0, line, 0
    for line, read, event, value in parse_events(blocks, name, first):
        if read - done > MAX_RECORD:
            raise too_long(f"{name}, line {line}")
        if depth > MAX_DEPTH:
            raise UserError(f"{name}, line {line}: the JSON is nested over {MAX_DEPTH} deep: mend the file")
        if event == "read":
            continue
        before = depth
        depth += {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}.get(event, 0)
        if before == 0 or depth == 0:  # the array's own brackets
            continue
        if before == 1:
            builder, first = ijson.ObjectBuilder(), line
        builder.event(event, value)
        if depth == 1:
            yield first, restored(builder.value), read - done
            done = read
