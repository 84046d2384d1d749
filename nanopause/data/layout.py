"""What each file in a data set's folder is for, by the data set's card or else by the file's name."""

import re
from pathlib import PurePath
from typing import Any, Literal

from nanopause.data.listing import File, Listing, glob_pattern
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


def text_splits(texts: list[File]) -> dict[File, Use]:
    """Among essays, the-acid-test.txt is one more. The words count where most names have them, or one stands alone."""
    uses = {file: split_named(*file.inside.parts) for file in texts}
    if 2 * sum(use != "plain" for use in uses.values()) > len(texts):
        return uses
    return {file: split_named(*re.findall(r"^[a-zA-Z]+(?=[\W\d_]*\.|$)", file.inside.name)) for file in texts}


def by_name(files: list[File], published: bool) -> dict[File, Use]:
    uses: dict[File, Use] = {file: "metadata" if is_metadata(file.inside) else "plain" for file in files}
    rest = [file for file in files if uses[file] == "plain"]
    records = [file for file in rest if holds_records(file)]
    texts = [file for file in rest if suffix_of(file.name) in TEXT_SUFFIXES]
    uses |= {file: split_named(*file.inside.parts) for file in records} | text_splits(texts)

    # A data set keeps scripts, notes and statistics beside its data. In any other folder they may be the data.
    data = {file for file in records if file.inside.suffix.lower() != ".json"}
    if not (published and data):
        data.update(texts)
    data.update(file for file in rest if uses[file] != "plain")
    extras = [file for file in rest if file not in data]
    has_train_split = "train" in uses.values()
    training = sum(file.size for file in data if uses[file] in ("train", "plain"))
    if (has_train_split or published) and training > sum(file.size for file in extras):
        uses |= dict.fromkeys(extras, "metadata")
    return uses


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
        return by_name([file for file in files if file.inside.is_relative_to(folder)], published=True)
    uses: dict[File, Use] = {}
    for entry in as_list(config["data_files"]):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        for path in as_list(paths):
            pattern = glob_pattern((folder / str(path)).as_posix())
            uses |= {file: split_named(str(split)) for file in files if pattern.match(file.inside.as_posix())}
    if "train" in uses.values():
        uses |= {file: "other" for file, use in uses.items() if use == "plain"}
    return {file: use for file, use in uses.items() if not is_metadata(file.inside)}


def by_card(name: str, files: list[File], card: File) -> dict[File, Use]:
    """Of the default configuration, or of the only one that was downloaded. Empty if the card does not say."""
    configs = read_configs(card)
    for config in configs:
        is_default = config.get("default") or config.get("config_name", "default") == "default"
        if is_default and (uses := by_config(files, config)):
            return uses
    present = filter(None, (by_config(files, config) for config in configs))
    first = next(present, {})
    if other := next((uses for uses in present if uses.keys() != first.keys()), None):
        examples = " and ".join(str(next(iter(uses)).inside) for uses in (first, other))
        raise UserError(
            f"{name} has {len(configs)} configurations and no default: name the folder or a glob of one "
            f"({examples} belong to two)"
        )
    return first


def uses_of(name: str, listing: Listing) -> dict[File, Use]:
    files = listing.files
    if listing.kind == "file":
        return dict.fromkeys(files, "plain")
    cards = [file for file in files if str(file.inside) == "README.md" and listing.kind == "folder"]
    if cards and (uses := by_card(name, files, cards[0])):
        return {file: uses.get(file, "metadata" if is_metadata(file.inside) else "other") for file in files}
    on_hub = name.startswith("hf:/") and listing.kind == "folder"
    uses = by_name(files, published=on_hub or (bool(cards) and any(map(holds_records, files))))
    if listing.kind == "glob" and len(set(uses.values())) == 1:  # such as 'test-*.jsonl', which can mean nothing else
        return dict.fromkeys(files, "plain")
    return uses
