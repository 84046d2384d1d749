"""A data set's folder: ours, nanoGPT's or llm.c's, all read in place."""

import hashlib
import json
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from nanopause.data.shards import NPY_HEADER, Shard, Tokens
from nanopause.data.tokenizer import SPEC, Tokenizer, described, get_tokenizer, load_tokenizer
from nanopause.errors import UserError, first_line
from nanopause.files import locked, publish, read_versioned, sync

FORMAT = 1
LLMC = {20240520: "<u2", 20240801: "<u4"}  # magic numbers: GPT-2's ids and Llama 3's
OURS = ("meta.json", SPEC, "vocab.tiktoken", "tokenizer.json", "train_[0-9]*.npy", "val_[0-9]*.npy")


@dataclass(frozen=True)
class Dataset:
    train: Tokens
    val: Tokens
    tokenizer: Tokenizer
    checksum: str = ""  # of every token, where prepare.py took one

    @cached_property
    def fingerprint(self) -> str:
        """Tells one data set from another wherever it lies, without reading more than a sample."""
        digest = hashlib.sha256(f"{self.tokenizer.vocabulary_fingerprint} {self.checksum}".encode())
        for tokens in (self.train, self.val):
            digest.update(b"%d" % len(tokens))
            for part in sample(tokens):
                digest.update(part.astype("<u4").tobytes())
        return digest.hexdigest()[:16]


def sample(tokens: Tokens) -> Iterator[np.ndarray]:
    """Evenly spread stretches, 8M tokens at most. A sequence shorter than that is covered whole."""
    return (tokens.read(start, 2**16) for start in range(0, len(tokens), max(2**16, len(tokens) // 128)))


def open_dataset(path: str | Path) -> Dataset:
    folder = Path(path)
    if (folder / ".ready").is_dir():
        with locked(folder, wait=True):
            install(folder)
    if (folder / "meta.json").is_file():
        meta, tokenizer = read_versioned(folder / "meta.json", FORMAT), load_tokenizer(folder)
        train, val = (
            [Shard(folder / name, np.dtype(meta["dtype"]), NPY_HEADER, n).checked() for name, n in meta[split].items()]
            for split in ("train", "val")
        )
        return Dataset(
            Tokens(train, tokenizer.vocab_size), Tokens(val, tokenizer.vocab_size), tokenizer, meta["checksum"]
        )
    if any(folder.glob("*.bin")):
        return open_bin_files(folder)
    if folder.is_file():
        raise UserError(f"{folder} is a file: --data takes the folder that prepare.py wrote, or one of .bin shards")
    raise UserError(f"no prepared data in {folder}: run python prepare.py [SOURCE...] --out {folder}")


# ---------------------------------------------------------------------------------------------------- writing ours


def own_files(folder: Path) -> list[Path]:
    return [path for pattern in OURS for path in folder.glob(pattern)]


@contextmanager
def staging(folder: Path, tokenizer: Tokenizer) -> Iterator[Path]:
    """A place to write a data set. It replaces the one in `folder` only when whole, and other files there stay."""
    with locked(folder):
        install(folder)
        if (folder / "meta.json").exists():
            read_versioned(folder / "meta.json", FORMAT)
        else:
            for path in own_files(folder):
                if path.name not in tokenizer.files or path.read_bytes() != tokenizer.files[path.name]:
                    raise UserError(f"{path} is in the way and is not part of a data set: choose another --out")
        staged = folder / ".partial"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        try:
            tokenizer.save(staged)
            yield staged
            publish(staged, folder / ".ready")
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        install(folder)


def write_meta(staged: Path, train: list[Shard], val: list[Shard], **facts: Any) -> None:
    splits = {name: {s.path.name: s.length for s in shards} for name, shards in (("train", train), ("val", val))}
    meta = dict(format=FORMAT, dtype=train[0].dtype.name, **facts, **splits)
    (staged / "meta.json").write_text(json.dumps(meta, indent=1))


def install(folder: Path) -> None:
    """Move a whole data set from .ready into place. After a crash in here, the next reader or writer finishes it."""
    ready = folder / ".ready"
    if (ready / "meta.json").exists():
        meta = read_versioned(ready / "meta.json", FORMAT)
        for path in own_files(folder):
            if path.suffix == ".npy" and path.name not in meta["train"] | meta["val"]:
                path.unlink()
        for path in sorted(ready.iterdir(), key=lambda path: path.name == "meta.json"):
            path.replace(folder / path.name)
        sync(folder)
    if ready.exists():
        ready.rmdir()


# ---------------------------------------------------------------------------------------------------- other trainers'


class PlainUnpickler(pickle.Unpickler):
    """Reads numbers, strings, lists and dicts. Code runs in a pickle only through the classes that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def read_characters(path: Path) -> Tokenizer:
    try:
        with path.open("rb") as file:
            table = PlainUnpickler(file).load()["itos"]
        characters = [table[i] for i in range(len(table))]
        if {len(c) for c in characters} != {1} or len(set(characters)) < len(characters):
            raise ValueError("its itos is not a table of distinct characters")
    except Exception as error:
        raise UserError(f"{path} is not a nanoGPT character table ({first_line(error)}): use prepare.py") from None
    return described(kind="characters", name="characters", characters="".join(characters))


def bin_shard(path: Path) -> Shard:
    header = np.fromfile(path, "<i4", count=3).tolist()
    if len(header) == 3 and header[0] in LLMC:
        return Shard(path, np.dtype(LLMC[header[0]]), 1024, header[2]).checked()
    if path.name not in ("train.bin", "val.bin"):
        raise UserError(f"{path} has no llm.c header and is not nanoGPT's train.bin or val.bin: copy it again")
    return Shard(path, np.dtype("<u2"), 0, (path.stat().st_size + 1) // 2).checked()


def open_bin_files(folder: Path) -> Dataset:
    def split(name: str) -> list[Shard]:
        paths = [path for path in sorted(folder.glob("*.bin")) if name in path.stem.split("_") and path.name[0] != "."]
        if not paths:
            raise UserError(f"{folder} has no {name}.bin or *_{name}_*.bin: both a train and a val part are needed")
        return [bin_shard(path) for path in paths]

    train, val = split("train"), split("val")
    if len({(shard.dtype, shard.offset) for shard in train + val}) > 1:
        raise UserError(f"{folder} mixes .bin files of different formats: keep one data set in a folder")
    if (folder / "meta.pkl").exists():
        tokenizer = read_characters(folder / "meta.pkl")
    elif (folder / "tokenizer.json").exists() or (folder / SPEC).exists():
        tokenizer = get_tokenizer(str(folder))
    elif train[0].dtype.itemsize == 4:
        raise UserError(f"{folder} holds Llama 3's ids: put that model's tokenizer.json beside the shards")
    elif not train[0].offset and all(part.max() < 2**14 for part in sample(Tokens(train, 2**16))):
        # A few lines of any text reach the upper part of GPT-2's vocabulary. An alphabet never does.
        raise UserError(
            f"the ids in {train[0].path} are too small for GPT-2's: put its meta.pkl or tokenizer.json beside it"
        )
    else:
        tokenizer = get_tokenizer("gpt2")
    vocab_size = len(tokenizer.spec.get("characters", tokenizer.pieces))
    return Dataset(Tokens(train, vocab_size), Tokens(val, vocab_size), tokenizer)
