"""Chunks into tokens. Each worker does this to one batch at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanopause.data.chat import Chat
from nanopause.data.chunks import LONG, PIECE, Chunk, Lines, Passage, Records, Skipped, cut, key_of
from nanopause.data.readers import Reading
from nanopause.data.records import Conversation, content_of
from nanopause.data.shards import EXCEPTION, UNSCORED, token_dtype
from nanopause.data.tokenizer import Tokenizer, load_tokenizer
from nanopause.errors import UserError


class Work(NamedTuple):
    file: int  # its place among the sources
    name: str
    number: int  # of the chunk in its file
    chunk: Chunk | UserError  # the error that reading met here, which counts only if tokenizing gets this far


class Entry(NamedTuple):
    """A document, or one passage of a long one."""

    tokens: int
    bytes: int  # of its text
    key: float
    file: int
    opens: bool = True
    long: bool = False
    conversation: bool = False
    lossy: bool = False  # its tokens do not spell its text


ENTRY = np.dtype(list(Entry.__annotations__.items()))


class Encoded(NamedTuple):
    tokens: np.ndarray
    entries: np.ndarray  # of ENTRY, in the tokens' order
    skipped: Counter[str]
    notes: list[str]
    position: tuple[int, int]  # the file and the chunk that come next


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    how: Reading
    today: datetime | None = None  # which some chat templates write down

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.today)

    @cached_property
    def eot(self) -> np.ndarray:
        return np.array([self.tokenizer.eot], token_dtype(self.tokenizer))

    def encode_piece(self, text: str, opens: bool) -> np.ndarray:
        if opens or not self.tokenizer.library:
            return self.tokenizer.encode_batch([text])[0]
        # Some tokenizers put a space before a text. In mid-document a letter goes first to take it, and is removed.
        lead, ids = self.tokenizer.encode_batch(["a", "a" + text])
        return ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else self.encode_piece(text, opens=True)

    def encode_text(self, text: str, opens: bool) -> tuple[np.ndarray, bool]:
        """Its tokens, after end-of-text if it opens a document, and whether they fail to spell it."""
        parts, lossy = [self.eot] if opens else [], False
        for index, piece in enumerate(cut([text]) if len(text) > PIECE else [text]):
            parts.append(self.encode_piece(piece, opens and index == 0))
            lossy = lossy or self.tokenizer.loses(piece, parts[-1])
        return np.concatenate(parts), lossy

    def document(self, text: str, file: int) -> tuple[np.ndarray, Entry]:
        try:
            utf8 = text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text holds half of a surrogate pair: mend it") from None
        tokens, lossy = self.encode_text(text, opens=True)
        return tokens, Entry(len(tokens), len(utf8), key_of(utf8), file, long=len(text) >= LONG, lossy=lossy)

    def passage(self, passage: Passage, file: int) -> tuple[np.ndarray, Entry]:
        tokens, lossy = self.encode_text(passage.text, passage.opens)
        size = len(passage.text.encode())
        return tokens, Entry(len(tokens), size, passage.key, file, passage.opens, long=True, lossy=lossy)

    def conversation(self, conversation: Conversation, file: int) -> tuple[np.ndarray, Entry]:
        ids, written, lossy = self.chat.training_tokens(*conversation)
        opens = np.arange(len(ids)) == 0
        tokens = ids.copy()
        tokens[~written | opens] |= UNSCORED
        tokens[opens != (ids == self.tokenizer.eot)] |= EXCEPTION
        turns = [(turn["role"], turn["content"].strip(), turn.get("tool_calls")) for turn in conversation.messages]
        text = json.dumps(turns, sort_keys=True, default=str)
        return tokens, Entry(len(tokens), len(text), key_of(text.encode()), file, conversation=True, lossy=lossy)

    def records(
        self, chunk: Lines | Records, file: int, name: str, skipped: Counter[str]
    ) -> Iterator[tuple[np.ndarray, Entry]]:
        for number, record in chunk.records:
            try:
                content = content_of(record, self.how.field)
                if isinstance(content, Conversation):
                    if any(message["role"] == "assistant" for message in content.messages):
                        yield self.conversation(content, file)
                    else:
                        skipped["conversations without an answer"] += 1
                elif content and not content.isspace():
                    yield self.document(content, file)
                else:
                    skipped["empty documents"] += 1
            except ValueError as error:
                if not self.how.skip_broken:
                    where = f"{name}, {chunk.unit} {number}"
                    raise UserError(f"{where}: {error}, or pass --skip_broken to leave it out") from None
                skipped["broken records"] += 1

    def __call__(self, batch: list[Work]) -> Encoded:
        found: list[tuple[np.ndarray, Entry]] = []
        skipped, notes = Counter[str](), []
        for file, name, _, chunk in batch:
            if isinstance(chunk, UserError):
                raise chunk
            if isinstance(chunk, Skipped):
                skipped["files that are not text"] += 1
                notes.append(f"skipping a file: {chunk.reason}")
            elif isinstance(chunk, Passage):
                found.append(self.passage(chunk, file))
            else:
                found += self.records(chunk, file, name, skipped)
        tokens = np.concatenate([self.eot[:0], *(tokens for tokens, _ in found)]).astype(self.eot.dtype, copy=False)
        entries = np.array([entry for _, entry in found], ENTRY)
        return Encoded(tokens, entries, skipped, notes, (batch[-1].file, batch[-1].number + 1))


def saved_encoder(folder: Path, how: Reading, today: datetime) -> Encoder:
    return Encoder(load_tokenizer(folder), how, today)
