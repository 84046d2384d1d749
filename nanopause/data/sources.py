"""From the sources that the user names to the files to read, each once, and the side that each is for."""

from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from nanopause.data.layout import Use, split_named, uses_of
from nanopause.data.listing import File, list_files, stamp, standard_library
from nanopause.errors import UserError, say

HASHED = 2**27  # bytes; sources up to this size in all are known by their content, and larger ones by size and time
Side = Literal["train", "val", "both"]  # both: a share of its documents is held out
PLACES = {"train": "training", "both": "training", "val": "validation"}
LEFT_OUT = {"metadata": "metadata", "other": "not in the default configuration", "plain": "of no split"}


class Source(NamedTuple):
    file: File
    side: Side
    named: bool = False  # by the user, who is told when it cannot be used; a folder's other files are skipped
    argument: int = 0  # which of the user's names led to it
    stamp: str = ""


def say_what_went_where(name: str, uses: dict[File, Use], sides: dict[Use, Side]) -> None:
    places: dict[str, list[File]] = {"training": [], "validation": []}
    for file, use in uses.items():
        place = PLACES[sides[use]] if use in sides else f"left out as {LEFT_OUT.get(use, f'the {use} split')}"
        places.setdefault(place, []).append(file)
    parts = []
    for place, files in places.items():
        if files:
            parts.append(f"{place}: {files[0].inside}" + (f" and {len(files) - 1:,} more" if files[1:] else ""))
    say(f"{name}: " + "; ".join(parts))


def sides_for(name: str, uses: Collection[Use], for_val: bool, val_given: bool) -> dict[Use, Side]:
    """Where the files of each use go. Those of any other are left out."""
    if for_val:
        for use in ("validation", "plain", "test", "train"):
            if use in uses:
                return {use: "val"}
    if not {"train", "plain", "validation"} & set(uses):
        raise UserError(f"{name} holds only a test split or metadata: name a file to read it all the same")
    if val_given:
        return {"train": "train", "plain": "train"}
    if "validation" in uses:
        return {"train": "train", "plain": "train", "validation": "val"}
    return {"train": "both", "plain": "both"}


def find_sources(
    names: list[str], val_names: list[str], skipped: Counter[str], output: Collection[str] = ()
) -> list[Source]:
    """Validation files come first. `output` holds the paths that we wrote ourselves, which are never a source."""
    found: dict[str, Source] = {}
    for argument, name in enumerate([*val_names, *names]):
        listing = list_files(name, skipped)
        uses = uses_of(name, listing._replace(files=[file for file in listing.files if file.identity not in output]))
        sides = sides_for(name, uses.values(), argument < len(val_names), bool(val_names))
        if set(uses.values()) != {"plain"}:
            say_what_went_where(name, uses, sides)
        named = listing.kind == "file"
        for file, use in uses.items():
            if use in sides and file.identity not in found:
                found[file.identity] = Source(file, sides[use], named, argument)
            elif named:
                found[file.identity] = found[file.identity]._replace(named=True)
    sources = list(found.values()) if names else [Source(file, "both") for file in standard_library()]
    if all(source.side == "val" for source in sources):
        raise UserError(f"{', '.join(names)} holds only validation files: name something else to train on")
    tests = [s.file.name for s in sources if s.named and s.side != "val" and split_named(s.file.inside.name) == "test"]
    if tests and len(names) > 1:  # as when the shell expands a glob
        say(f"training on {tests[0]} because it is named: give its folder instead to leave a test split out")
    by_content = sum(source.file.size for source in sources) <= HASHED
    sources.sort(key=lambda source: source.side != "val")
    return [source._replace(stamp=f"{source.side} {stamp(source.file, by_content)}") for source in sources]
