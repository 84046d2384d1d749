"""Documents in, token shards out.

    python prepare.py                                      # the default: Python's standard library, in bytes
    python prepare.py input.txt --out data/mine
    python prepare.py corpus/ --out data/small --train_tokenizer 8192
    python prepare.py 'c4/*.json.gz' --val heldout.jsonl --out data/c4 --tokenizer gpt2
    python prepare.py hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT --out data/fineweb_gpt2 --tokenizer gpt2
    python prepare.py chats.jsonl --out data/chats --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

A text file is one document, unless it has --separator lines. So is each record of JSON or Parquet.
After an interruption, the same command goes on from where it stopped. Only --overwrite replaces prepared data.
"""

import shutil
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nanopause.configurator import fill, parse_flags
from nanopause.data import folder
from nanopause.data.bpe import with_trained_tokenizer
from nanopause.data.build import Job, tokenize
from nanopause.data.dataset import open_dataset
from nanopause.data.progress import digest
from nanopause.data.readers import Reading
from nanopause.data.sources import find_sources
from nanopause.data.split import Split, Validation
from nanopause.data.tokenizer import Tokenizer, get_tokenizer
from nanopause.errors import UserError, say, script
from nanopause.files import locked

DEFAULT_OUT = "data/stdlib"
STDLIB = "Python's standard library"


@dataclass(frozen=True)
class Options:
    out: str | None = None  # data/stdlib for the default source
    tokenizer: str = "bytes"  # a tiktoken encoding, a tokenizer.json, a Hub model, or a data set or checkpoint
    train_tokenizer: int | None = None  # instead, train a byte-level BPE with this many ids
    eot: str | None = None  # the end-of-text token of a tokenizer.json, where its name is unusual
    val: list[Path] = field(default_factory=list)  # separate validation sources
    val_fraction: float = 0.02  # the share of the text that is held out of a source with no validation split
    max_tokens: int | None = None  # stop at this many training tokens
    overwrite: bool = False  # replace the prepared data that is in `out`

    def __post_init__(self) -> None:
        if not 0 < self.val_fraction <= 0.5:
            raise UserError("val_fraction must be above 0 and at most 0.5")
        if self.max_tokens is not None and self.max_tokens < 2:
            raise UserError("max_tokens must be above 1")
        if self.train_tokenizer is not None and not 257 <= self.train_tokenizer <= 2**20:
            raise UserError("train_tokenizer must be from 257, the bytes and end-of-text, to 1,048,576")
        if self.train_tokenizer and (self.tokenizer != "bytes" or self.eot):
            raise UserError("--train_tokenizer makes its own tokenizer: leave --tokenizer and --eot out")


def recipe_of(names: list[str], job: Job, options: Options, tokenizer: Tokenizer) -> dict[str, Any]:
    """All that the prepared data depends on."""
    return dict(
        sources=digest([source.stamp for source in job.sources]) if names else STDLIB,
        tokenizer=tokenizer.files_digest,
        train_tokenizer=options.train_tokenizer,
        val_fraction=options.val_fraction,
        max_tokens=options.max_tokens,
        **asdict(job.how),
    )


def is_up_to_date(out: Path, recipe: dict[str, Any], options: Options) -> bool:
    """Whether `out` holds this data already. If it holds other data, that may be replaced only on request."""
    if not folder.holds_data(out):
        return False
    before = folder.read_meta(out)["recipe"] if (out / "meta.json").exists() else None
    if recipe["sources"] == STDLIB and options.out and (before or {}).get("sources") != STDLIB:
        raise UserError(f"no source is named, and {out} holds other data than {STDLIB}: name the sources")
    if options.overwrite:
        return False
    if before == recipe or (before is None and options == Options()):  # format 1 of the default has no recipe
        try:
            open_dataset(out)
        except UserError as error:
            raise UserError(f"{error}, with --overwrite") from None
        return True
    changed = [key for key in recipe if before and before.get(key) != recipe[key]]
    reason = f", made with a difference in {', '.join(changed)}" if changed else ""
    raise UserError(f"{out} holds prepared data{reason}: pass --overwrite to replace it, or choose another --out")


def report(split: Split, val: Validation, skipped: Counter[str]) -> None:
    skipped += Counter({"training documents that are copies of validation documents": split.tally.copies})
    if skipped:
        say("skipped " + ", ".join(f"{count:,} {what}" for what, count in skipped.items()))
    if split.tally.lossy:
        say(f"the tokenizer normalised or dropped characters in {split.tally.lossy:,} documents or parts of them")
    if (share := split.tally.val_threshold) < 1:
        say(f"the validation sources have very many documents: one in {1 / share:.0f} is kept, chosen by its text")
    if val.tails:
        say(f"documents too long to hold out whole give their last tokens to validation: {val.tails:,} of them")


def prepare(names: list[str], options: Options, how: Reading) -> None:
    if (names or options.val) and not (names and options.out):
        raise UserError(
            "name the sources first, then --out: python prepare.py SOURCE... --out data/NAME [--val FILE...]"
        )
    out, skipped = Path(options.out or DEFAULT_OUT).expanduser(), Counter[str]()
    output = {str((out / name).resolve()) for name in folder.own_files(out)}
    sources = find_sources(names, [str(path) for path in options.val], skipped, output)
    job = Job(sources, how, options.val_fraction, options.max_tokens)
    tokenizer = get_tokenizer(options.tokenizer, options.eot)
    recipe = recipe_of(names, job, options, tokenizer)

    with locked(out):
        folder.install(out)  # what a crash left half done
        if is_up_to_date(out, recipe, options):
            say(f"{out} is up to date")
            return
        folder.check_unused(out)
        work = out / folder.PARTIAL

        def tokenize_with(tokenizer: Tokenizer) -> tuple[Split, Counter[str]]:
            folder.check_nothing_in_the_way(out, tokenizer)
            return tokenize(job, tokenizer, work / "tokens")

        if options.train_tokenizer:
            split, skipped_in_files = with_trained_tokenizer(tokenize_with, job, options.train_tokenizer, work)
        else:
            split, skipped_in_files = tokenize_with(tokenizer)
        tokenizer, train, val = split.tokenizer, split.train, split.finish()
        report(split, val, skipped + skipped_in_files)
        if min(train.length, val.shards.length) < 2:
            shutil.rmtree(work)
            short = options.val if options.val and train.length >= 2 else names
            raise UserError(f"too little text in {', '.join(map(str, short))} for both training and validation")
        facts = dict(conversations=split.tally.conversations, lossy=val.lossy, recipe=recipe)
        folder.write_meta(split.staged, out, tokenizer, train.finish(), val.shards.finish(), **facts)
        folder.replace_data(split.staged, out)
        shutil.rmtree(work)
    sizes = f"{train.length:,} training and {val.shards.length:,} validation tokens"
    say(f"{out}: {sizes}, tokenizer {tokenizer.spec['name']}")


@script
def main() -> None:
    names, flags = parse_flags(__doc__, Options, Reading)
    prepare(names, fill(Options, flags), fill(Reading, flags))


if __name__ == "__main__":
    main()
