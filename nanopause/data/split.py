"""Tokens on their way to the training and the validation shards.

What validates can be chosen only when the whole corpus has been seen. So the documents with the lowest keys wait in a
pool on disk, and the others go straight to training. The pool starts by taking all, and halves its share whenever it
grows too large. Copies share a key, so a document that is in the pool at the end has all its copies there.
"""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanopause.data.encode import ENTRY, Encoded
from nanopause.data.holdout import SPAN, held_out, in_passages, places_in_proportion, strata_of, whole_documents
from nanopause.data.shards import ShardWriter, Tokens, token_dtype
from nanopause.data.sources import Source
from nanopause.data.tokenizer import Tokenizer
from nanopause.files import sync

MAX_VAL = 2**27  # bytes of text; no more than about this is held out of a large corpus
SPARE = 2**25  # bytes that the pool holds beyond those, which are also the sample that a tokenizer is trained on
MAX_VAL_ENTRIES = 2**20  # documents or passages; of validation sources with more, a share is kept
OVERHEAD = 256  # bytes that a document is charged for its entry, so that tiny documents make no huge pool


@dataclass
class Tally:
    """All that a Split knows besides its files, which only grow. From this it can go on after any interruption."""

    threshold: float = 1.0  # the pool takes the keys below this
    val_threshold: float = 1.0  # the same for validation sources
    val_entries: int = 0  # of those below that
    lowest: float = 1.0  # of the keys so far
    train: int = 0  # tokens
    pool: int = 0  # tokens
    entries: int = 0  # in the pool
    seen: int = 0  # bytes of the sources that a share is held out of
    cost: int = 0  # of all documents but the long ones
    pooled_cost: int = 0  # of those below the threshold
    conversations: int = 0
    lossy: int = 0
    copies: int = 0  # of validation documents, found in training sources
    tokens_of: dict[str, int] = field(default_factory=dict)  # each group's training sources
    next_check: int = 0  # of max_tokens


class Validation(NamedTuple):
    shards: ShardWriter
    lossy: float  # the share of its documents whose tokens do not spell their text
    tails: int  # documents that gave only their end


def selected(encoded: Encoded, wanted: np.ndarray) -> np.ndarray:
    """The tokens of the wanted entries, copied a run at a time."""
    starts = np.append(0, encoded.entries["tokens"].cumsum())
    edges = starts[np.flatnonzero(np.diff(wanted, prepend=False, append=False))]
    return np.concatenate([encoded.tokens[:0], *(encoded.tokens[start:stop] for start, stop in edges.reshape(-1, 2))])


def cost_of(entries: np.ndarray) -> int:
    return int((entries["bytes"][~entries["long"]] + OVERHEAD).sum())


@dataclass
class Split:
    work: Path  # holds the pool
    staged: Path  # holds the shards
    tokenizer: Tokenizer
    sources: list[Source]
    val_fraction: float
    max_tokens: int | None
    tally: Tally
    sample_only: bool = False  # keep the pool and nothing else

    def __post_init__(self) -> None:
        self.sides = np.array([source.side for source in self.sources])
        self.arguments = np.array([source.argument for source in self.sources])
        with_own_split = np.intersect1d(self.arguments[self.sides == "val"], self.arguments[self.sides == "train"])
        self.groups = np.where(np.isin(self.arguments, with_own_split), self.arguments, -1)
        self.pooling = self.sample_only or "both" in self.sides
        self.train = ShardWriter(self.staged, "train", token_dtype(self.tokenizer), self.tally.train)
        self.pool = ShardWriter(self.work, "pool", token_dtype(self.tokenizer), self.tally.pool)
        self.index = self.work / "entries"
        self.index.touch()
        os.truncate(self.index, self.tally.entries * ENTRY.itemsize)

    def entries(self) -> np.ndarray:
        return np.fromfile(self.index, ENTRY)

    def sync(self) -> None:
        self.train.sync()
        self.pool.sync()
        sync(self.index)

    @cached_property
    def val_keys(self) -> np.ndarray:
        """Of the validation sources, which are read first. A last key above all others ends every search."""
        entries = self.entries()
        return np.append(np.unique(entries["key"][self.given_to_validate(entries)]), 2)

    def add(self, encoded: Encoded) -> None:
        """A batch is all of validation sources, or all of others."""
        entries, tally = encoded.entries, self.tally
        if not len(entries):
            return
        tally.conversations += int(entries["conversation"].sum())
        tally.lossy += int(entries["lossy"].sum())
        if self.sides[entries["file"][0]] == "val":
            self.add_validation(encoded)
            return

        fresh = self.val_keys[np.searchsorted(self.val_keys, entries["key"])] != entries["key"]
        pooled = fresh & self.pooling & (entries["long"] | (entries["key"] < tally.threshold))
        self.add_to_pool(selected(encoded, pooled), entries[pooled])
        self.add_to_train(selected(encoded, fresh & ~pooled))

        tally.copies += int(entries["opens"][~fresh].sum())
        tally.pooled_cost += cost_of(entries[pooled])
        entries = entries[fresh]
        tally.cost += cost_of(entries)
        tally.seen += int(entries["bytes"][self.sides[entries["file"]] == "both"].sum())
        groups = self.groups[entries["file"]]
        for group in np.unique(groups):
            count = int(entries["tokens"][groups == group].sum())
            tally.tokens_of[str(group)] = tally.tokens_of.get(str(group), 0) + count
        tally.lowest = float(entries["key"][~entries["long"]].min(initial=tally.lowest))
        too_large = tally.pooled_cost > 2 * (min(self.val_fraction * tally.cost, MAX_VAL) + SPARE)
        if too_large and tally.lowest < tally.threshold / 2:  # a corpus of many copies must not empty the pool
            tally.threshold /= 2
            entries = self.entries()
            tally.pooled_cost = cost_of(entries[self.candidates(entries)])

    def add_validation(self, encoded: Encoded) -> None:
        """Ordering them takes memory for each, so the share that is kept halves whenever they are too many."""
        tally, kept = self.tally, self.given_to_validate(encoded.entries)
        self.add_to_pool(selected(encoded, kept), encoded.entries[kept])
        tally.val_entries += int(kept.sum())
        if tally.val_entries > MAX_VAL_ENTRIES:
            remaining = int((self.entries()["key"] < tally.val_threshold / 2).sum())
            if remaining:
                tally.val_threshold, tally.val_entries = tally.val_threshold / 2, remaining

    def in_val_files(self, entries: np.ndarray) -> np.ndarray:
        return self.sides[entries["file"]] == "val"

    def given_to_validate(self, entries: np.ndarray) -> np.ndarray:
        return self.in_val_files(entries) & (entries["key"] < self.tally.val_threshold)

    def add_to_pool(self, tokens: np.ndarray, entries: np.ndarray) -> None:
        self.pool.append(tokens)
        with self.index.open("ab") as file:
            file.write(entries.tobytes())
        self.tally.pool = self.pool.length
        self.tally.entries += len(entries)

    def add_to_train(self, tokens: np.ndarray) -> None:
        if not self.sample_only:
            self.train.append(tokens[: self.max_tokens - self.train.length] if self.max_tokens else tokens)
            self.tally.train = self.train.length

    def candidates(self, entries: np.ndarray) -> np.ndarray:
        below = entries["long"] | (entries["key"] < self.tally.threshold)
        return below & ~self.in_val_files(entries)

    def choose(self) -> tuple[np.ndarray, np.ndarray]:
        """The pool's documents, and how many tokens at the end of each validate."""
        documents = whole_documents(self.entries())
        sides = self.sides[documents["file"]]
        held = np.where(self.given_to_validate(documents), documents["tokens"], 0)
        # A source with a validation split of its own gives up only its copies of what the others give.
        candidates = self.candidates(documents)
        candidates &= np.isin(documents["key"], documents["key"][candidates & (sides == "both")])
        if candidates.any():
            held[candidates] = held_out(documents[candidates], self.arguments, self.rate(), self.tally.threshold)
        return documents, held

    def rate(self) -> float:
        """The share that is held out."""
        return min(self.val_fraction, MAX_VAL / max(1, self.tally.seen), self.tally.threshold)

    def is_full(self) -> bool:
        """Whether max_tokens will be left for training."""
        total = sum(self.tally.tokens_of.values())
        if not self.max_tokens or total < max(self.max_tokens, self.tally.next_check):
            return False
        documents, held = self.choose()
        held_from_training = held[~self.in_val_files(documents)]
        self.tally.next_check = self.max_tokens + int(held_from_training.sum())
        return total >= self.tally.next_check

    def pooled_tokens(self) -> Tokens:
        return Tokens(self.pool.shards(), self.tokenizer.vocab_size, marked=self.tally.conversations > 0)

    def scoring_order(self, tokens: np.ndarray, files: np.ndarray) -> np.ndarray:
        """An order of spans in which any prefix holds each source in proportion to its part in training.

        A data set's own validation split has whatever size its makers chose. So it is a group apart, which comes more
        slowly if it is large for its training split.
        """
        places, groups = np.empty(len(tokens)), self.groups[files]
        for group in np.unique(groups):
            members = groups == group
            strata = strata_of(files[members], self.arguments, tokens[members])
            share = tokens[members].sum() / max(1, self.tally.tokens_of.get(str(group), 0))
            places[members] = share * places_in_proportion(tokens[members], strata)
        return places.argsort(kind="stable")

    def finish(self) -> Validation:
        """Empty the pool: what was chosen into validation, in the order to score it in, and the rest into training."""
        pool, (documents, held) = self.pooled_tokens(), self.choose()
        ends, chosen = documents["tokens"].cumsum(), np.flatnonzero(held)
        spans = np.zeros(len(chosen), SPAN)
        spans["start"], spans["tokens"], spans["document"] = (ends - held)[chosen], held[chosen], chosen
        only_validate = documents[self.in_val_files(documents)]  # these come first, and never train
        given = only_validate["tokens"].sum()
        for start, stop in zip([0, *ends[chosen]], [*spans["start"], len(pool)], strict=True):
            for tokens in pool.stretches(max(start, given), stop):
                self.add_to_train(tokens)

        if len(np.unique(documents["file"][chosen])) > 1:
            spans = in_passages(spans, can_cut=~documents["conversation"][chosen])
        order = self.scoring_order(spans["tokens"], documents["file"][spans["document"]])
        spans = spans[order]
        val = ShardWriter(self.staged, "val", token_dtype(self.tokenizer))
        starts = ends - documents["tokens"]
        for start, count, document in spans:
            if start != starts[document]:
                val.append(np.array([self.tokenizer.eot]))
            for tokens in pool.stretches(start, start + count):
                val.append(tokens)
        tails = int((held < documents["tokens"])[chosen].sum())
        return Validation(val, float(documents["lossy"][chosen].sum() / max(1, len(chosen))), tails)
