"""Token shards on disk: flat arrays that are read as one long sequence, and written so."""

import os
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanopause.data.tokenizer import Tokenizer
from nanopause.errors import UserError
from nanopause.files import sync

SHARD_TOKENS = 2**30
BLOCK = 2**14  # tokens under one checksum; SHARD.crc holds a CRC-32 for each block of SHARD.npy
NPY_HEADER = 128  # bytes; numpy pads a flat array's header to this, whatever its length

# Marks in the top bits of a conversation's tokens. Plain text has none.
UNSCORED = np.uint32(2**31)  # not a target
EXCEPTION = np.uint32(2**30)  # to the rule that a token opens a document if, and only if, it is end-of-text
ID_BITS = np.uint32(2**30 - 1)


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int  # of the first token, in bytes
    length: int
    checksum: int | None = None  # of its .crc file, where it has one

    def checked(self) -> "Shard":
        check_size(self.path, self.offset + self.length * self.dtype.itemsize)
        if self.checksum is not None:
            check_size(self.path.with_suffix(".crc"), 4 * len(range(0, self.length, BLOCK)))
        return self

    def read(self, start: int, stop: int) -> np.ndarray:
        """No file stays open and nothing is mapped, so any number of shards fits a process's limits."""
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            content = file.read((stop - start) * self.dtype.itemsize)
        if len(content) < (stop - start) * self.dtype.itemsize:
            raise UserError(f"{self.path} was cut short while it was in use: copy or prepare it again")
        return np.frombuffer(content, self.dtype)

    def read_verified(self, start: int, stop: int) -> np.ndarray:
        expected, first = block_checksums(self.path.with_suffix(".crc"), self.checksum), start - start % BLOCK
        tokens = self.read(first, min(stop + -stop % BLOCK, self.length))
        for at in range(0, len(tokens), BLOCK):
            if zlib.crc32(tokens[at : at + BLOCK].data) != expected[(first + at) // BLOCK]:
                raise UserError(
                    f"{self.path} is damaged or half copied: the block at token {first + at:,} fails its checksum, "
                    "so copy or prepare it again"
                )
        return tokens[start - first : stop - first]


def check_size(path: Path, expected: int) -> None:
    if not path.is_file():
        raise UserError(f"{path} is missing: copy or prepare the data again")
    if (size := path.stat().st_size) != expected:
        raise UserError(f"{path} is truncated or damaged, {size} bytes for {expected}: copy or prepare it again")


@lru_cache(maxsize=512)  # of 256 KiB at most
def block_checksums(path: Path, checksum: int) -> np.ndarray:
    content = path.read_bytes()
    if zlib.crc32(content) != checksum:
        raise UserError(f"{path} is damaged, or belongs to other data: copy or prepare it again")
    return np.frombuffer(content, "<u4")


class Tokens:
    """Shards as one sequence."""

    def __init__(self, shards: list[Shard], vocab_size: int, marked: bool = False) -> None:
        self.shards, self.vocab_size, self.marked = [shard for shard in shards if shard.length], vocab_size, marked
        self.starts = [0, *accumulate(shard.length for shard in self.shards)]
        self.written = [shard.path.stat().st_mtime_ns for shard in self.shards]

    def __len__(self) -> int:
        return self.starts[-1]

    def read_shard(self, index: int, start: int, stop: int) -> np.ndarray:
        shard = self.shards[index]
        if shard.checksum is not None:
            tokens = shard.read_verified(start, stop)
        elif shard.path.stat().st_mtime_ns == self.written[index]:
            tokens = shard.read(start, stop)
        else:
            raise UserError(f"{shard.path} changed while it was in use: prepare new data in another folder")
        if (largest := (tokens & ID_BITS if self.marked else tokens).max()) >= self.vocab_size:
            raise UserError(
                f"{shard.path} holds id {largest}, outside the vocabulary of {self.vocab_size}: "
                "it is damaged, or was made with another tokenizer"
            )
        return tokens

    def read_marked(self, start: int, count: int) -> np.ndarray:
        """Up to `count` tokens from `start`, with their marks."""
        parts, stop = [np.empty(0, np.uint32)], min(start + count, len(self))
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            first, end = self.starts[index : index + 2]
            parts.append(self.read_shard(index, start - first, min(stop, end) - first))
            start += len(parts[-1])
        return np.concatenate(parts)

    def read(self, start: int, count: int) -> np.ndarray:
        """Up to `count` ids from `start`."""
        return self.read_marked(start, count) & ID_BITS

    def stretches(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The marked tokens from `start` to `stop`, a few million at a time."""
        return (self.read_marked(at, min(2**22, stop - at)) for at in range(start, stop, 2**22))

    def sample(self) -> Iterator[np.ndarray]:
        """Evenly spread stretches, 8M tokens at most. A sequence shorter than that is covered whole."""
        return (self.read(start, 2**16) for start in range(0, len(self), max(2**16, len(self) // 128)))


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    """A tokenizer with a chat template may meet conversations, whose marks need the room."""
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 and not tokenizer.chat_template else "<u4")


class ShardWriter:
    """Appends tokens to SPLIT_000.npy, SPLIT_001.npy and so on, after the `length` that an earlier writer left."""

    def __init__(self, folder: Path, split: str, dtype: np.dtype, length: int = 0) -> None:
        self.folder, self.split, self.dtype, self.length = folder, split, dtype, length
        self.synced = length
        for path in {*folder.glob(f"{split}_*.npy")} - {shard.path for shard in self.shards()}:
            path.unlink()
            path.with_suffix(".crc").unlink(missing_ok=True)
        for shard in self.shards():
            size = NPY_HEADER + shard.length * dtype.itemsize
            if shard.path.stat().st_size > size:
                os.truncate(shard.path, size)
            shard.checked()

    def shard(self, index: int) -> Shard:
        length = min(SHARD_TOKENS, self.length - index * SHARD_TOKENS)
        return Shard(self.folder / f"{self.split}_{index:03d}.npy", self.dtype, NPY_HEADER, length)

    def shards(self, since: int = 0) -> list[Shard]:
        return [self.shard(index) for index in range(since // SHARD_TOKENS, -(-self.length // SHARD_TOKENS))]

    def append(self, tokens: np.ndarray) -> None:
        while len(tokens):
            index, used = divmod(self.length, SHARD_TOKENS)
            part, tokens = tokens[: SHARD_TOKENS - used], tokens[SHARD_TOKENS - used :]
            with self.shard(index).path.open("r+b" if used else "wb") as file:
                file.seek(NPY_HEADER + used * self.dtype.itemsize)
                file.write(part.astype(self.dtype, copy=False).data)
            self.length += len(part)
            if self.length % SHARD_TOKENS == 0:
                seal(self.shard(index))  # now, while it is still in the operating system's cache

    def sync(self) -> None:
        sync(*(shard.path for shard in self.shards(since=self.synced)), self.folder)
        self.synced = self.length

    def finish(self) -> list[Shard]:
        shards = self.shards()
        if self.length % SHARD_TOKENS:
            seal(shards[-1])
        return [shard._replace(checksum=zlib.crc32(shard.path.with_suffix(".crc").read_bytes())) for shard in shards]


def seal(shard: Shard) -> None:
    """Write a shard's header and its checksums."""
    with shard.path.open("r+b") as file:
        header = dict(descr=shard.dtype.str, fortran_order=False, shape=(shard.length,))
        np.lib.format.write_array_header_1_0(file, header)
        assert file.tell() == NPY_HEADER
        checksums = [zlib.crc32(block) for block in iter(partial(file.read, BLOCK * shard.dtype.itemsize), b"")]
    shard.path.with_suffix(".crc").write_bytes(np.array(checksums, "<u4").tobytes())
    sync(shard.path.with_suffix(".crc"))
