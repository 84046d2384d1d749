"""Other trainers' data, read in place: nanoGPT's and llm.c's .bin files."""

import pickle
from pathlib import Path
from typing import NoReturn

import numpy as np

from nanopause.data.shards import Shard, Tokens
from nanopause.data.tokenizer import SPEC, Tokenizer, described, get_tokenizer
from nanopause.errors import UserError, first_line

LLMC = {20240520: "<u2", 20240801: "<u4"}  # magic numbers: GPT-2's ids and Llama 3's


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


def open_bin_files(folder: Path) -> tuple[Tokens, Tokens, Tokenizer]:
    """The training tokens, the validation tokens and the tokenizer."""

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
    elif not train[0].offset and all(part.max() < 2**14 for part in Tokens(train, 2**16).sample()):
        # A few lines of any text reach the upper part of GPT-2's vocabulary. An alphabet never does.
        raise UserError(
            f"the ids in {train[0].path} are too small for GPT-2's: put its meta.pkl or tokenizer.json beside it"
        )
    else:
        tokenizer = get_tokenizer("gpt2")
    vocab_size = len(tokenizer.spec.get("characters", tokenizer.pieces))
    return Tokens(train, vocab_size), Tokens(val, vocab_size), tokenizer
