"""Token shards on disk: flat arrays that are read as one long sequence, and written so."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanopause.errors import UserError

SHARD_TOKENS = 2**30
NPY_HEADER = 128  # bytes; numpy pads a flat array's header to this, whatever its length


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int  # of the first token, in bytes
    length: int

    def checked(self) -> "Shard":
        if not self.path.is_file():
            raise UserError(f"{self.path} is missing: copy or prepare the data again")
        size, expected = self.path.stat().st_size, self.offset + self.length * self.dtype.itemsize
        if size != expected:
            raise UserError(
                f"{self.path} is truncated or damaged, {size} bytes for {expected}: copy or prepare it again"
            )
        return self


class Tokens:
    """Shards, memory-mapped on demand, as one sequence."""

    def __init__(self, shards: list[Shard], vocab_size: int) -> None:
        self.shards, self.vocab_size = [shard for shard in shards if shard.length], vocab_size
        self.starts = [0, *accumulate(shard.length for shard in self.shards)]
        self.written = [shard.path.stat().st_mtime_ns for shard in self.shards]
        self.mapped = lru_cache(maxsize=64)(self.map)  # each holds a file open

    def __len__(self) -> int:
        return self.starts[-1]

    def map(self, index: int) -> np.ndarray:
        path, dtype, offset, length = self.shards[index]
        if path.stat().st_mtime_ns != self.written[index]:
            raise UserError(f"{path} changed while it was in use: prepare new data in another folder")
        return np.asarray(np.memmap(path, dtype, "r", offset, (length,)))

    def read(self, start: int, count: int) -> np.ndarray:
        """Up to `count` tokens from `start`."""
        parts, stop = [np.empty(0, np.uint32)], min(start + count, len(self))
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            part = self.mapped(index)[start - self.starts[index] : stop - self.starts[index]]
            if part.max() >= self.vocab_size:
                raise UserError(
                    f"{self.shards[index].path} holds id {part.max()}, outside the vocabulary of {self.vocab_size}: "
                    "it is damaged, or was made with another tokenizer"
                )
            parts.append(part)
            start += len(part)
        return np.concatenate(parts)


class ShardWriter:
    """Appends tokens to SPLIT_000.npy, SPLIT_001.npy and so on."""

    def __init__(self, folder: Path, split: str, vocab_size: int) -> None:
        self.folder, self.split, self.length = folder, split, 0
        self.dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")

    def path(self, index: int) -> Path:
        return self.folder / f"{self.split}_{index:03d}.npy"

    def append(self, tokens: np.ndarray) -> None:
        while len(tokens):
            index, used = divmod(self.length, SHARD_TOKENS)
            part, tokens = tokens[: SHARD_TOKENS - used], tokens[SHARD_TOKENS - used :]
            with self.path(index).open("r+b" if used else "wb") as file:
                file.seek(NPY_HEADER + used * self.dtype.itemsize)
                file.write(part.astype(self.dtype, copy=False).data)
            self.length += len(part)

    def shards(self) -> list[Shard]:
        lengths = (min(SHARD_TOKENS, self.length - start) for start in range(0, self.length, SHARD_TOKENS))
        return [Shard(self.path(index), self.dtype, NPY_HEADER, length) for index, length in enumerate(lengths)]

    def finish(self) -> list[Shard]:
        """Cut the files to `length`, which the caller may have lowered, and write their headers."""
        shards = self.shards()
        for path in set(self.folder.glob(f"{self.split}_*.npy")) - {shard.path for shard in shards}:
            path.unlink()
        for shard in shards:
            with shard.path.open("r+b") as file:
                header = dict(descr=self.dtype.str, fortran_order=False, shape=(shard.length,))
                np.lib.format.write_array_header_1_0(file, header)
                assert file.tell() == NPY_HEADER
                file.truncate(NPY_HEADER + shard.length * self.dtype.itemsize)
        return shards
