"""Training a byte-level BPE on a sample of the training side."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nanopause.data.build import Job, tokenize
from nanopause.data.holdout import spread
from nanopause.data.split import SPARE, Split
from nanopause.data.tokenizer import Tokenizer, described, get_tokenizer
from nanopause.errors import require, say

END_OF_TEXT = "<|endoftext|>"
STRETCH = 2**12  # bytes given to the trainer at once, and so the longest word that it meets
MAX_WORDS = 2**22  # bytes of distinct words; the trainer's memory grows with these alone


Amounts = dict[float, int]  # bytes from the start of each document, by its key


def sample_sizes(split: Split, may_shift: bool) -> Amounts:
    """What will not validate, in like shares of every document. `may_shift` leaves room for a split that differs."""
    documents, held = split.choose()
    sizes = documents["bytes"] * (1 - held / documents["tokens"])
    sizes -= np.minimum(sizes / 2, 3 * (documents["bytes"] - sizes))  # an end starts elsewhere in other tokens
    sizes[~split.candidates(documents)] = 0
    if may_shift:
        next_in_line = documents["key"] < min(2 * split.rate(), (split.rate() + split.tally.threshold) / 2)
        sizes[next_in_line & (held == 0) & ~documents["long"]] = 0
    share = 2 * SPARE / max(2 * SPARE, sizes.sum())
    sizes = np.minimum(sizes, np.maximum(STRETCH, share * sizes)).astype(int)
    return dict(zip(documents["key"].tolist(), sizes.tolist(), strict=True))


def sample_text(split: Split, sizes: Amounts) -> Iterator[str]:
    """In an order that draws evenly on all the sources, wherever the reader stops."""
    pool, (documents, _) = split.pooled_tokens(), split.choose()
    ends = documents["tokens"].cumsum()
    for index in spread(len(documents)).argsort():
        at, left = ends[index] - documents["tokens"][index] + 1, sizes[documents["key"][index]]  # after end-of-text
        while left > 0 and at < ends[index]:
            tokens = pool.read(at, min(STRETCH, ends[index] - at))
            text = split.tokenizer.decode_bytes(tokens.tolist())[:left]
            at, left = at + len(tokens), left - len(text)
            yield text.decode(errors="ignore")


def leaks(split: Split, sizes: Amounts) -> Amounts:
    """The documents whose sample reaches into what validates, and how much of each would have been safe."""
    pool, (documents, held) = split.pooled_tokens(), split.choose()
    ends, found = documents["tokens"].cumsum(), {}
    for index in np.flatnonzero(held):
        key, size = documents["key"][index].item(), documents["bytes"][index].item()
        if sizes.get(key):
            end = pool.stretches(ends[index] - held[index], ends[index])
            safe = size - sum(len(split.tokenizer.decode_bytes(tokens.tolist())) for tokens in end)
            if sizes[key] > safe:
                found[key] = max(0, safe)
    return found


def bounded(texts: Iterator[str]) -> Iterator[str]:
    words: set[bytes] = set()
    size = 0
    for text in texts:
        new = set(text.encode().split()) - words
        words |= new
        size += sum(map(len, new))
        if size > MAX_WORDS:
            return
        yield text


def train_tokenizer(texts: Iterator[str], size: int) -> Tokenizer:
    tokenizers = require("tokenizers", "hf")
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(bounded(texts), trainer)
    if (found := inner.get_vocab_size()) < size:
        say(f"the training text has pairs for only {found:,} of the {size:,} ids")
    files = {"tokenizer.json": inner.to_str().encode()}
    return described(files, kind="hf", name=f"bpe_{found}", eot=inner.token_to_id(END_OF_TEXT))


def with_trained_tokenizer(
    tokenize_with: Callable[[Tokenizer], tuple[Split, Counter[str]]], job: Job, size: int, work: Path
) -> tuple[Split, Counter[str]]:
    """A first pass, in bytes, leaves a sample in its pool, and makes the split that the second will make.

    With max_tokens the second stops elsewhere, and may validate on some of the sample. Then it is done again without.
    """
    require("tokenizers", "hf")
    first = replace(job, max_tokens=job.max_tokens and 4 * job.max_tokens, sample_only=True)
    split, _ = tokenize(first, get_tokenizer("bytes"), work / "sample")
    limits: Amounts = {}
    while True:
        sizes = sample_sizes(split, may_shift=bool(job.max_tokens) and "both" in split.sides)
        sizes |= {key: min(limit, sizes[key]) for key, limit in limits.items() if key in sizes}
        split, skipped = tokenize_with(train_tokenizer(sample_text(split, sizes), size))
        if not (found := leaks(split, sizes)):
            return split, skipped
        say("the tokenizer's sample holds text that validates, so it is trained again without that")
        limits |= found
