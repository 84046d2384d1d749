"""A data set's folder: ours, nanoGPT's or llm.c's, all read in place."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nanopause.data.bin_files import open_bin_files
from nanopause.data.folder import READY, in_use, install, read_meta
from nanopause.data.shards import NPY_HEADER, Shard, Tokens
from nanopause.data.tokenizer import Tokenizer, load_tokenizer
from nanopause.errors import UserError
from nanopause.files import locked

__all__ = ["Dataset", "in_use", "open_dataset"]


@dataclass(frozen=True)
class Dataset:
    train: Tokens
    val: Tokens
    tokenizer: Tokenizer
    checksum: str = ""  # of every token, where prepare.py took one
    lossy: float = 0.0  # the share of the validation documents whose tokens do not spell their text

    @cached_property
    def fingerprint(self) -> str:
        """Tells one data set from another wherever it lies, without reading more than a sample."""
        digest = hashlib.sha256(f"{self.tokenizer.vocabulary_fingerprint} {self.checksum}".encode())
        for tokens in (self.train, self.val):
            digest.update(b"%d" % len(tokens))
            for part in tokens.sample():
                digest.update(part.astype("<u4").tobytes())
        return digest.hexdigest()[:16]

    @property
    def caveat(self) -> str:
        """What a reader of bits per byte must know, if anything."""
        if not self.lossy:
            return ""
        return (
            f"the tokenizer lost or changed text in {100 * self.lossy:.3g}% of the validation documents: "
            "bits per byte counts only what its tokens spell, and does not compare with another tokenizer's"
        )

    def as_trained(self, tokenizer: Tokenizer, fingerprint: str | None) -> "Dataset":
        """With a checkpoint's own tokenizer, if that makes this the data whose fingerprint the checkpoint holds.

        Shards do not record which token opens a document, so a run goes on with the one that it began with.
        """
        theirs = self if tokenizer.files == self.tokenizer.files else replace(self, tokenizer=tokenizer)
        return theirs if theirs.fingerprint == fingerprint else self


def open_prepared(folder: Path) -> Dataset:
    meta, tokenizer = read_meta(folder), load_tokenizer(folder)

    def tokens(split: str) -> Tokens:
        dtype, checksums = np.dtype(meta["dtype"]), meta["checksums"]
        shards = [Shard(folder / name, dtype, NPY_HEADER, n, checksums.get(name)) for name, n in meta[split].items()]
        return Tokens([shard.checked() for shard in shards], tokenizer.vocab_size, marked=meta["conversations"] > 0)

    return Dataset(tokens("train"), tokens("val"), tokenizer, meta["checksum"], meta["lossy"])


def open_dataset(path: str | Path) -> Dataset:
    folder = Path(path).expanduser()
    if (folder / READY / "meta.json").is_file():
        with locked(folder, wait=True):
            install(folder)
    if (folder / "meta.json").is_file():
        return open_prepared(folder)
    if any(folder.glob("*.bin")):
        return Dataset(*open_bin_files(folder))
    if folder.is_file():
        raise UserError(f"{folder} is a file: --data takes the folder that prepare.py wrote, or one of .bin shards")
    raise UserError(f"no prepared data in {folder}: run python prepare.py [SOURCE...] --out {folder}")
