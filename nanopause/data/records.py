"""What a JSON or Parquet record holds: a text, or a conversation."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from nanopause.data.chat import Message, checked_messages
from nanopause.data.readers import not_in
from nanopause.errors import UserError

MAX_RECORD = 2**25  # characters in one JSON or Parquet record: ten times War and Peace. Text files have no limit.


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a record is over {MAX_RECORD:,} characters: split it, or save it as a text file")


def characters_in(content: bytes) -> int:
    return len(content.decode(errors="ignore"))


def parse_lines(content: bytes, first: int) -> Iterator[tuple[int, Any]]:
    """(line, record) pairs. A line that does not parse gives its error as the record."""
    for number, raw in enumerate(() if content.isspace() else content.split(b"\n"), first):
        try:
            if line := raw.decode().removeprefix("\ufeff").strip():  # files joined with `cat` keep their marks
                yield number, json.loads(line)
        except UnicodeDecodeError:
            yield number, ValueError(not_in("utf-8"))
        except (ValueError, RecursionError) as error:
            yield number, ValueError(f"not a line of JSON ({getattr(error, 'msg', error)}): mend it")


def field_among(keys: Collection[str], field: str) -> str:
    """The key that is `field`, in any case, or else a conversation's."""
    if field in keys:
        return field
    for wanted in (field.lower(), "messages"):
        matches = [key for key in keys if key.strip().lower() == wanted]
        if len(matches) == 1:
            return matches[0]
    raise ValueError(f"no field {field!r} among {list(keys)[:12]}: name the text's with --field")


def content_of(record: Any, field: str) -> str | Conversation:
    """Raises a ValueError that names what is wrong and the fix."""
    if isinstance(record, ValueError):
        raise record
    content = record
    if isinstance(record, dict):
        key = field_among(record, field)
        if record[key] is None and record.get("messages") is not None:
            key = "messages"
        content = record[key]
        of_messages = isinstance(content, list) and any(isinstance(item, dict) for item in content)
        if of_messages or (content is not None and key.strip().lower() == "messages"):
            return Conversation(checked_messages(content), record.get("tools"))
    if content is not None and not isinstance(content, str):
        raise ValueError(f"{field!r} holds a {type(content).__name__}, not text: name the text's field with --field")
    return content or ""
