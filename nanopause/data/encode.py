"""Documents into tokens on every core, in order and in bounded memory, however long a document is."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nanopause.data.tokenizer import Tokenizer

PIECE = 2**16  # characters
WORD_END = re.compile(r"(?s).*[^\W\d_](?=[ \n,.，。、])")  # the last place where a letter ends a word


class Piece(NamedTuple):
    text: str
    opens: bool  # a document
    split: str = "train"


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


def encode_pieces(tokenizer: Tokenizer, pieces: list[Piece]) -> tuple[dict[str, np.ndarray], int]:
    """Each split's tokens, and the number of pieces that hold less text as tokens than they did before."""
    # Some tokenizers put a space before a text. In mid-document a letter goes first to take it, and is removed again.
    lead, eot = tokenizer.encode("a"), np.array([tokenizer.eot], np.uint32)
    encoded = tokenizer.encode_batch([piece.text if piece.opens else "a" + piece.text for piece in pieces])
    parts: dict[str, list[np.ndarray]] = {}
    lossy = 0
    for piece, ids in zip(pieces, encoded, strict=True):
        if not piece.opens:
            ids = ids[len(lead) :] if ids[: len(lead)].tolist() == lead else tokenizer.encode_batch([piece.text])[0]
        if tokenizer.spec["kind"] == "hf":  # the only kind that can normalise or drop characters
            lossy += tokenizer.byte_counts[ids].sum() < len(piece.text.encode())
        parts.setdefault(piece.split, []).extend([eot, ids] if piece.opens else [ids])
    return {split: np.concatenate(arrays) for split, arrays in parts.items()}, int(lossy)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encode_all(tokenizer: Tokenizer, pieces: Iterable[Piece]) -> Iterator[tuple[dict[str, np.ndarray], int]]:
    """`encode_pieces`, batch after batch. The tokenizers release the GIL, so threads fill the cores with no fork."""
    workers = cores() + 1
    pending: deque[Future[tuple[dict[str, np.ndarray], int]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        batch, size = [], 0
        for piece in pieces:
            batch.append(piece)
            size += len(piece.text) + 64  # so that tiny documents make no huge batch
            if size * workers >= 16 * PIECE:
                pending.append(pool.submit(encode_pieces, tokenizer, batch))
                batch, size = [], 0
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
        pending.append(pool.submit(encode_pieces, tokenizer, batch))
        while pending:
            yield pending.popleft().result()
