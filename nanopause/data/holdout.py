"""Which documents validate, and in what order. Sizes are bytes of text, so the choice is the same for any tokenizer."""

import numpy as np

MIN_SHARE = 0.05  # of the text: a file or a source this large gives its own share of the validation set
MIN_TAIL = 1024  # bytes; a shorter end is not worth cutting a document for
MIN_DOCUMENTS = 8  # a stratum with this many gives one, even if that is more than its share
PASSAGE = 2**13  # tokens
SPAN = np.dtype([("start", int), ("tokens", int), ("document", int)])  # a stretch of the pool


def whole_documents(entries: np.ndarray) -> np.ndarray:
    """With the passages of each long document as one entry."""
    firsts = np.flatnonzero(entries["opens"])
    documents = entries[firsts]
    for field in ("tokens", "bytes", "lossy"):
        documents[field] = np.add.reduceat(entries[field], firsts)
    return documents


def strata_of(files: np.ndarray, arguments: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A label for each document: its file's if that is large, else its source's if that is, else one for the rest."""
    labels = np.full(len(files), -1)
    for parts, offset in ((arguments[files], len(arguments)), (files, 0)):
        large = np.bincount(parts, sizes)[parts] >= MIN_SHARE * sizes.sum()
        labels[large] = parts[large] + offset
    return labels


def held_out(documents: np.ndarray, arguments: np.ndarray, rate: float, threshold: float) -> np.ndarray:
    """How many tokens at the end of each document validate: all or none, unless it is too long to hold out whole.

    `documents` are all those with a key below `threshold`, and all the long ones. `rate` is the share wanted.
    Documents with one key are copies, and from here on count as one.
    """
    _, first, copy_of, copies = np.unique(documents["key"], return_index=True, return_inverse=True, return_counts=True)
    distinct, sizes = documents[first], np.bincount(copy_of, documents["bytes"])  # in the order of their keys
    stand_for = np.where(distinct["long"], sizes, sizes / threshold)  # bytes of the corpus
    strata = strata_of(distinct["file"], arguments, stand_for)

    whole, tail = np.zeros(len(distinct), bool), np.zeros(len(distinct), bool)
    can_cut = ~distinct["conversation"]
    for stratum in np.unique(strata):  # each gives the ends of its longest documents, and whole ones up to its quota
        members = strata == stratum
        too_long = members & (distinct["long"] | (sizes > 2 * rate * stand_for[members].sum()))
        tail |= too_long & can_cut & (copies == 1) & (rate * sizes >= MIN_TAIL)
        fitting = np.flatnonzero(members & ~too_long)
        quota = rate * stand_for[members & ~tail].sum()
        whole[fitting[sizes[fitting].cumsum() - sizes[fitting] / 2 <= quota]] = True
        if members.sum() >= MIN_DOCUMENTS and not (whole | tail)[members].any():
            whole[shortest(sizes, first, members)] = True

    if not (whole | tail).any():
        last_resort = shortest(sizes, first, np.ones(len(distinct), bool))
        if len(distinct) > 1 and not (distinct["long"] & can_cut)[last_resort]:
            whole[last_resort] = True
        else:
            tail[last_resort] = can_cut[last_resort]

    # Copies are cut at one place, so that no text falls on both sides.
    kept = distinct["tokens"] - np.maximum(2, rate * distinct["tokens"]).astype(int)
    tails = np.where(tail[copy_of], documents["tokens"] - kept.clip(min=1)[copy_of], 0).clip(min=0)
    return np.where(whole[copy_of], documents["tokens"], tails)


def shortest(sizes: np.ndarray, places: np.ndarray, among: np.ndarray) -> int:
    """Of several, the last in the corpus."""
    return int(np.lexsort((-places, sizes, ~among))[0])


def in_passages(spans: np.ndarray, can_cut: np.ndarray) -> np.ndarray:
    """Cut long spans evenly, so that no book fills the part of the validation set that a run scores."""
    counts = np.where(can_cut, -(-spans["tokens"] // PASSAGE), 1)
    passages = spans.repeat(counts)
    index = np.arange(len(passages)) - (counts.cumsum() - counts).repeat(counts)
    begins, ends = (passages["tokens"] * edge // counts.repeat(counts) for edge in (index, index + 1))
    passages["start"] += begins
    passages["tokens"] = ends - begins
    return passages


def spread(count: int) -> np.ndarray:
    """A number from 0 to 1 for each item in a row. The items below any bound lie evenly along the row."""
    return np.arange(count) * (5**0.5 - 1) / 2 % 1


def places_in_proportion(tokens: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """A number from 0 to 1 for each span. The spans below any bound hold the same share of each stratum's tokens."""
    places = np.empty(len(tokens))
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        members = members[spread(len(members)).argsort()]
        places[members] = (tokens[members].cumsum() - tokens[members] / 2) / tokens[members].sum()
    return places
