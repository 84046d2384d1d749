"""Documents in, token shards out.

    python prepare.py                                      # the default: Python's standard library, in bytes
    python prepare.py input.txt --out data/mine
    python prepare.py 'c4/*.json.gz' --val heldout.jsonl --out data/c4 --tokenizer gpt2
    python prepare.py hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT --out data/fineweb_gpt2 --tokenizer gpt2

A text file is one document. So is each record of a JSON lines file, a JSON array or a Parquet file.
"""

import dataclasses
import sysconfig
import tokenize
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nanopause.configurator import fill, parse_flags
from nanopause.data.dataset import own_files, staging, write_meta
from nanopause.data.encode import Piece, cut, encode_all
from nanopause.data.readers import NotText, Reading, read_documents
from nanopause.data.shards import ShardWriter, Tokens
from nanopause.data.sources import Source, find_sources
from nanopause.data.tokenizer import Tokenizer, get_tokenizer
from nanopause.errors import UserError, say, script

Documents = Iterable[Iterable[str]]
MAX_VAL = 2**25  # tokens; no more than about this is held out of a large corpus


@dataclass(frozen=True)
class Options:
    out: str | None = None  # data/stdlib for the default source
    tokenizer: str = "bytes"  # a tiktoken encoding, a tokenizer.json, a Hub model, or a data set or checkpoint
    eot: str | None = None  # the end-of-text token of a tokenizer.json, where its name is unusual
    val: list[Path] = dataclasses.field(default_factory=list)  # separate validation sources
    val_fraction: float = 0.02  # the share of documents held out when there are none
    max_tokens: int | None = None  # stop at this many training tokens

    def __post_init__(self) -> None:
        if not 0 < self.val_fraction <= 0.5:
            raise UserError("val_fraction must be above 0 and at most 0.5")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise UserError("max_tokens must be above 0")


def standard_library() -> Documents:
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
    for top in sorted(path for path in root.iterdir() if path.name not in left_out):
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if path.suffix == ".py" and not left_out & set(path.relative_to(root).parts):
                with tokenize.open(path) as file:
                    yield [file.read()]


def documents_in(sources: Iterable[Source], how: Reading, skipped: Counter[str]) -> Documents:
    for source in sources:
        try:
            yield from read_documents(source.fetch(), source.name, how, skipped)
        except NotText as error:
            if source.named:
                raise
            skipped["files that are not text"] += 1
            if skipped["files that are not text"] <= 5:
                say(f"skipping a file: {error}")


def assign(documents: Documents, split: str, val_fraction: float, skipped: Counter[str]) -> Iterator[Piece]:
    """Cut documents into pieces, and hold some out by a hash of their text, so that copies stay on one side."""
    sizes = Counter[str]()
    for document in documents:
        pieces = cut(document)
        head = list(islice(pieces, 64))
        whole, size = len(head) < 64, sum(map(len, head))
        if whole and all(text.isspace() for text in head):
            skipped["empty documents"] += 1
            continue
        drawn = zlib.crc32(head[0].encode()) * 0x9E3779B1 % 2**32 < val_fraction * 2**32
        side = "val" if drawn and whole and sizes["val"] + size <= min(sizes["train"], 4 * MAX_VAL) else split
        sizes[side] += size
        for index, text in enumerate(chain(head, pieces)):
            yield Piece(text, index == 0, side)


def top_up(train: ShardWriter, val: ShardWriter, val_fraction: float, tokenizer: Tokenizer) -> None:
    """With few documents the hash holds out too little. Move the end of the training tokens over."""
    wanted = max(2, min(int(val_fraction * train.length), MAX_VAL))
    if val.length >= max(2, wanted / 4):
        return
    reach = min(train.length * 2 // 3, 2 * MAX_VAL)
    tail = Tokens(train.shards(), tokenizer.vocab_size).read(train.length - reach, reach)
    lengths = reach - np.flatnonzero(tail == tokenizer.eot)  # of the tails that start with a document
    lengths = lengths[lengths >= wanted / 4]
    if len(lengths):
        length = int(lengths[np.abs(lengths - wanted).argmin()])
    else:
        length = min(wanted, reach)
        say(f"too few documents to hold out whole ones: the last {length:,} tokens become validation")
        val.append(np.array([tokenizer.eot]))
    val.append(tail[reach - length :])
    train.length -= length


def prepare(names: list[str], options: Options, how: Reading) -> None:
    if (names or options.val) and not (names and options.out):
        raise UserError(
            "name the sources first, then --out: python prepare.py SOURCE... --out data/NAME [--val FILE...]"
        )
    out, skipped = Path(options.out or "data/stdlib"), Counter[str]()
    val_sources = find_sources([str(path) for path in options.val], skipped)
    not_training = {*val_sources, *(str(path.resolve()) for path in own_files(out))}
    sources = [source for key, source in find_sources(names, skipped).items() if key not in not_training]
    tokenizer = get_tokenizer(options.tokenizer, options.eot)
    documents = documents_in(sources, how, skipped) if names else standard_library()
    pieces = chain(
        assign(documents_in(val_sources.values(), how, skipped), "val", 0, skipped),
        assign(documents, "train", 0 if options.val else options.val_fraction, skipped),
    )

    with staging(out, tokenizer) as staged:
        train, val = (ShardWriter(staged, split, tokenizer.vocab_size) for split in ("train", "val"))
        checksums, lossy = {"train": 0, "val": 0}, 0
        with tqdm(total=options.max_tokens, unit=" tokens", unit_scale=True, disable=None) as bar:
            for splits, changed in encode_all(tokenizer, pieces):
                lossy += changed
                for split, tokens in splits.items():
                    if split == "train" and options.max_tokens:
                        tokens = tokens[: options.max_tokens - train.length]
                    (train if split == "train" else val).append(tokens)
                    checksums[split] = zlib.crc32(tokens.astype("<u4", copy=False).data, checksums[split])
                    if bar.disable and split == "train" and train.length % 10**8 < len(tokens):
                        say(f"{train.length:,} tokens")
                bar.update(train.length - bar.n)
                if train.length == options.max_tokens:
                    break
        if skipped:
            say("skipped " + ", ".join(f"{count:,} {what}" for what, count in skipped.items()))
        if lossy:
            say(f"the tokenizer normalised or dropped characters in {lossy:,} documents or parts of them")
        if not options.val and train.length > 2:
            top_up(train, val, options.val_fraction, tokenizer)
        if min(train.length, val.length) < 2:
            raise UserError(f"too little text in {', '.join(names if train.length < 3 else map(str, options.val))}")
        facts = dict(tokenizer=tokenizer.spec["name"], vocab_size=tokenizer.vocab_size, eot=tokenizer.eot)
        write_meta(staged, train.finish(), val.finish(), checksum="{train:08x}{val:08x}".format(**checksums), **facts)
    say(f"{out}: {train.length:,} training and {val.length:,} validation tokens, tokenizer {tokenizer.spec['name']}")


@script
def main() -> None:
    names, flags = parse_flags(__doc__, Options, Reading)
    prepare(names, fill(Options, flags), fill(Reading, flags))


if __name__ == "__main__":
    main()
