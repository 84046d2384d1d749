"""From the sources that the user names to the files to read, each once, and the side that each is for."""

from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from nanopause.data.layout import Use, uses_of
from nanopause.data.listing import File, list_files, stamp, standard_library
from nanopause.errors import UserError, say

HASHED = 2**27  # bytes; sources up to this size in all are known by their content, and larger ones by size and time
Side = Literal["train", "val", "both"]  # both: a share of its documents is held out


class Source(NamedTuple):
    file: File
    side: Side
    named: bool = False  # by the user, who is told when it cannot be used; a folder's other files are skipped
    argument: int = 0  # which of the user's names led to it
    stamp: str = ""


def say_what_went_where(name: str, uses: dict[File, Use], sides: dict[Use, Side]) -> None:
    if set(uses.values()) == {"plain"}:
        return
    left_out = {"validation": "the validation split", "test": "the test split", "train": "the train split"}
    left_out |= {"metadata": "metadata", "other": "other parts", "plain": "of no split"}
    places: dict[str, list[File]] = {"training": [], "validation": []}
    for file, use in uses.items():
        place = "validation" if sides.get(use) == "val" else "training" if use in sides else None
        places.setdefault(place or f"left out as {left_out[use]}", []).append(file)
    parts = (
        f"{place}: {files[0].inside}" + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
        for place, files in places.items()
        if files
    )
    say(f"{name}: " + "; ".join(parts))


def sides_for(name: str, uses: Collection[Use], for_val: bool, val_given: bool) -> dict[Use, Side]:
    """Where the files of each use go. Those of any other are left out."""
    if for_val:
        preferred: list[Use] = ["validation", "plain", "test", "train"]
        return {use: "val" for use in [use for use in preferred if use in uses][:1]}
    if not {"train", "plain", "validation"} & set(uses):
        raise UserError(f"{name} holds only a test split or metadata: name a file to train on it all the same")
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
    by_content = sum(source.file.size for source in sources) <= HASHED
    sources.sort(key=lambda source: source.side != "val")
    return [source._replace(stamp=f"{source.side} {stamp(source.file, by_content)}") for source in sources]
