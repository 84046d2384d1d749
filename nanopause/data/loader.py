"""Batches. A batch is a function of seed and step alone, so resuming and changing the ranks need no saved state."""

import hashlib
from typing import NamedTuple

import numpy as np

from nanopause.data.dataset import Dataset
from nanopause.data.shards import EXCEPTION, ID_BITS, UNSCORED, Tokens


class Rows(NamedTuple):
    """Three arrays of (rows, seq_len)."""

    inputs: np.ndarray
    targets: np.ndarray  # -1 is not scored
    opens: np.ndarray  # whether an input is the first token of a document


def as_rows(tokens: np.ndarray, eot: int) -> Rows:
    """From rows of seq_len + 1 tokens, with their marks."""
    ids = (tokens & ID_BITS).astype(np.int64)
    targets = np.where(tokens & UNSCORED, -1, ids)
    opens = (ids == eot) != (tokens & EXCEPTION).astype(bool)
    return Rows(ids[:, :-1].copy(), targets[:, 1:].copy(), opens[:, :-1].copy())


def row_count(tokens: Tokens, seq_len: int) -> int:
    """How many rows an epoch has. A row is seq_len inputs and the target that follows the last one."""
    return max(0, len(tokens) - 1) // seq_len


def epoch_count(tokens: Tokens, seq_len: int, trained: int) -> float:
    """How many epochs `trained` tokens make."""
    return trained / (row_count(tokens, seq_len) * seq_len)


def shuffled(index: int, size: int, key: bytes) -> int:
    """Entry `index` of a random permutation of range(size), which is never stored: a Feistel network over the bits."""
    half = (size.bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            noise = hashlib.blake2b(b"%s %d %d" % (key, turn, right), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << half | right
        if index < size:  # otherwise go round again, which keeps it a permutation
            return index


def training_rows(data: Dataset, seq_len: int, seed: int, first: int, count: int) -> Rows:
    """Rows `first` to `first + count` of an endless stream that visits each row once an epoch."""
    size = row_count(data.train, seq_len)
    places = (divmod(row, size) for row in range(first, first + count))
    rows = (shuffled(index, size, b"%d %d" % (seed, epoch)) for epoch, index in places)
    tokens = np.stack([data.train.read_marked(row * seq_len, seq_len + 1) for row in rows])
    return as_rows(tokens, data.tokenizer.eot)


def validation_rows(data: Dataset, seq_len: int, targets: int, first: int, count: int) -> Rows:
    """Rows `first` to `first + count` of the first `targets` targets, in order. Past those, rows are padding."""
    padding = UNSCORED | (1 if data.tokenizer.eot == 0 else 0)  # an id that opens no document
    flat = np.full(count * seq_len + 1, padding, np.uint32)
    found = data.val.read_marked(first * seq_len, min(len(flat), targets + 1 - first * seq_len))
    flat[: len(found)] = found
    tokens = np.stack([flat[row * seq_len : (row + 1) * seq_len + 1] for row in range(count)])
    return as_rows(tokens, data.tokenizer.eot)
