"""Training a byte-level BPE on a sample of the training side."""

from collections.abc import Iterator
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


def training_text(split: Split) -> Iterator[str]:
    """From a pool of bytes, what will not validate: evenly from all the sources, wherever the reader stops."""
    pool, (documents, held) = split.pooled_tokens(), split.choose()
    starts = documents["tokens"].cumsum() - documents["tokens"] + 1  # after end-of-text
    lengths = documents["bytes"] - held
    lengths -= np.minimum(lengths // 2, 3 * held)  # in tokens a document's end starts elsewhere than in bytes
    lengths[~split.candidates(documents)] = 0
    share = 2 * SPARE / max(2 * SPARE, lengths.sum())
    lengths = np.minimum(lengths, np.maximum(STRETCH, share * lengths).astype(int))
    for document in spread(len(documents)).argsort():
        start, stop = starts[document], starts[document] + lengths[document]
        for at in range(start, stop, STRETCH):
            yield pool.read(at, min(STRETCH, stop - at)).astype(np.uint8).tobytes().decode(errors="ignore")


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


def train_tokenizer(job: Job, size: int, work: Path) -> Tokenizer:
    """A first pass, in bytes, makes the same split as the second will, and leaves a sample in its pool."""
    tokenizers = require("tokenizers", "hf")
    max_bytes = job.max_tokens and 4 * job.max_tokens
    split, _ = tokenize(replace(job, max_tokens=max_bytes, sample_only=True), get_tokenizer("bytes"), work)

    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(bounded(training_text(split)), trainer)
    if (found := inner.get_vocab_size()) < size:
        say(f"the training text has pairs for only {found:,} of the {size:,} ids")
    files = {"tokenizer.json": inner.to_str().encode()}
    return described(files, kind="hf", name=f"bpe_{found}", eot=inner.token_to_id(END_OF_TEXT))
