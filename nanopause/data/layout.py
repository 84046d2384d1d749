"""What each file in a data set's folder is for, by the data set's card or else by the file's name."""

import re
from pathlib import PurePath
from typing import Any, Literal

from nanopause.data.listing import File, Listing, matches
from nanopause.data.readers import kind_of, suffix_of
from nanopause.errors import UserError, first_line, require

Use = Literal["plain", "train", "validation", "test", "metadata", "other"]  # plain: of no split
WORDS: dict[Use, set[str]] = {
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "val", "dev"},
    "train": {"train", "training"},
}
TEXT_SUFFIXES = {".txt", ".text", ".raw", ".tokens", ""}
PAPERS = re.compile(r"(?i)(readme|licen[cs]e|copying|citation|notice|changelog)(\.\w+)?")  # at the top of a folder
SETTINGS = re.compile(r"(dataset_(infos?|dict)|state|(generation_)?config|meta|tokenizer\w*|special_tokens_map)\.json")


def split_named(*names: str) -> Use:
    """The split that the first telling name speaks of, as in c4-train.00001.json.gz or data/dev/0.jsonl."""
    for name in names:
        words = set(re.split(r"[^a-z]+", name.lower()))
        for use, spellings in WORDS.items():
            if words & spellings:
                return use
    return "plain"


def holds_records(file: File) -> bool:
    return kind_of(file.name) in ("json", "parquet")


def is_metadata(inside: PurePath) -> bool:
    return bool(PAPERS.fullmatch(str(inside)) or SETTINGS.fullmatch(inside.name))


def by_name(files: list[File], has_card: bool) -> dict[File, Use]:
    data = [file for file in files if not is_metadata(file.inside)]
    records = [file for file in data if holds_records(file)]
    texts = [file for file in data if suffix_of(file.name) in TEXT_SUFFIXES]
    uses = {file: split_named(*file.inside.parts) for file in records + texts}

    # Among essays, "the-acid-test.txt" is one more. The words count where most names have them, or one stands alone.
    if 2 * sum(uses[file] != "plain" for file in texts) <= len(texts):
        uses |= {file: split_named(*re.findall(r"^[a-zA-Z]+(?=[\W\d_]*\.|$)", file.inside.name)) for file in texts}

    has_splits = any(use != "plain" for use in uses.values())
    has_records = any(suffix_of(file.name) != ".json" or uses[file] != "plain" for file in records)
    if has_splits and has_records:  # then a .json file of no split holds statistics or the like
        uses |= {file: "metadata" for file in records if uses[file] == "plain" and suffix_of(file.name) == ".json"}
    rest: Use = "metadata" if uses and has_card and (records or has_splits) else "plain"  # scripts, notes, figures
    return {file: "metadata" if is_metadata(file.inside) else uses.get(file, rest) for file in files}


def read_configs(card: File) -> list[dict[str, Any]]:
    """A card opens with YAML, whose `configs` may say which files make up which split."""
    with card.fetch().open(encoding="utf-8-sig", errors="replace") as file:
        header = re.match(r"(?s)\s*---\n(.*?)\n---", file.read(2**24))
    if not header or not re.search("(?m)^configs:", header[1]):
        return []
    yaml = require("yaml", "data")
    try:
        return [config for config in yaml.safe_load(header[1])["configs"] if isinstance(config, dict)]
    except (yaml.YAMLError, TypeError) as error:
        raise UserError(f"{card.name} has a broken header ({first_line(error)}): name the data files") from None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def by_config(files: list[File], config: dict[str, Any]) -> dict[File, Use]:
    """The uses of the files that this configuration takes in."""
    folder = PurePath(config.get("data_dir") or "")
    if not config.get("data_files"):
        return by_name([file for file in files if file.inside.is_relative_to(folder)], has_card=True)
    uses: dict[File, Use] = {}
    for entry in as_list(config["data_files"]):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        for pattern in ((folder / str(path)).as_posix() for path in as_list(paths)):
            uses |= {file: split_named(str(split)) for file in files if matches(pattern, file.inside)}
    if "train" in uses.values():
        uses |= {file: "other" for file, use in uses.items() if use == "plain"}
    return {file: use for file, use in uses.items() if not is_metadata(file.inside)}


def by_card(name: str, files: list[File], card: File) -> dict[File, Use]:
    """Of the default configuration, or of the only one that was downloaded. Empty if the card does not say."""
    found = {}
    for config in read_configs(card):
        if uses := by_config(files, config):
            if config.get("default") or config.get("config_name", "default") == "default":
                return uses
            found[config["config_name"]] = uses
    if len({frozenset(uses) for uses in found.values()}) > 1:
        examples = ", ".join(f"{config} ({next(iter(uses)).inside})" for config, uses in list(found.items())[:4])
        raise UserError(
            f"{name} has {len(found)} configurations and no default, such as {examples}: name one's folder or glob"
        )
    return next(iter(found.values()), {})


def uses_of(name: str, listing: Listing) -> dict[File, Use]:
    files = listing.files
    if listing.kind == "file":
        return dict.fromkeys(files, "plain")
    cards = [file for file in files if str(file.inside) == "README.md" and listing.kind == "folder"]
    if cards and (uses := by_card(name, files, cards[0])):
        return {file: uses.get(file, "metadata" if is_metadata(file.inside) else "other") for file in files}
    uses = by_name(files, has_card=bool(cards) or (name.startswith("hf:/") and listing.kind == "folder"))
    if listing.kind == "glob" and len(set(uses.values())) == 1:  # such as 'test-*.jsonl', which can mean nothing else
        return dict.fromkeys(files, "plain")
    return uses
