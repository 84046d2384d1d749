"""Scores the endings of token sequences. Sequences that begin alike, as an item's choices do, share that work."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm

from nanopause.decode.cache import Cache, prefill
from nanopause.devices.ranks import gather, rank, world_size
from nanopause.model import GPT


class Option(NamedTuple):
    tokens: list[int]
    scored: int  # how many of the last tokens are targets


class Result(NamedTuple):
    logprob: float  # summed over the targets
    greedy: bool  # every target was the likeliest token


class Group(NamedTuple):
    place: int  # among the caller's groups
    prefix: list[int]  # shared, and free of scored positions
    tails: list[Option]


def shared_length(sequences: Sequence[list[int]]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, column in columns if len(set(column)) > 1), min(map(len, sequences)))


def split(place: int, options: list[Option], longest: int) -> Group:
    options = [Option(tokens[-max(longest, scored + 1) :], scored) for tokens, scored in options]
    shared = min(shared_length([o.tokens for o in options]), *(len(o.tokens) - max(1, o.scored) - 1 for o in options))
    shared = shared if 8 * shared > len(options[0].tokens) else 0  # a short prefix saves less than its cache costs
    return Group(place, options[0].tokens[:shared], [Option(tokens[shared:], scored) for tokens, scored in options])


def batched(groups: list[Group], budget: int) -> Iterator[list[Group]]:
    """Groups of like sizes, with about `budget` cached positions a batch."""

    def tail(group: Group) -> int:
        return max(len(option.tokens) for option in group.tails)

    # Tails are padded once for each option, so they are matched first, to within a factor of about 1.4.
    batch: list[Group] = []
    for group in sorted(groups, key=lambda g: ((tail(g) ** 2).bit_length(), len(g.prefix))):
        rows = sum(len(g.tails) for g in [*batch, group])
        if batch and (rows * (len(group.prefix) + tail(group)) > budget or len(group.prefix) < len(batch[-1].prefix)):
            yield batch
            batch = []
        batch.append(group)
    if batch:
        yield batch


def cached_prefixes(model: GPT, groups: list[Group], room: int) -> Cache:
    """A cache with a row for each option, from one pass over each group's prefix."""
    cache = Cache(model, len(groups))
    prefixes = cache.start([group.prefix for group in groups])
    cache.reserve(prefixes.size(1) + room)
    prefill(model, prefixes, cache)
    rows = [row for row, group in enumerate(groups) for _ in group.tails]
    return cache.select(prefixes.new_tensor(rows)) if len(rows) > len(groups) else cache


@torch.no_grad()
def score_batch(model: GPT, groups: list[Group]) -> list[list[Result]]:
    tails = [tail for group in groups for tail in group.tails]
    longest = max(2, *(len(tail.tokens) for tail in tails))
    device = model.embed.weight.device
    cache = cached_prefixes(model, groups, longest) if any(group.prefix for group in groups) else None

    tokens = torch.tensor([tail.tokens + [0] * (longest - len(tail.tokens)) for tail in tails], device=device)
    ends, counts = tokens.new_tensor([(len(tail.tokens), tail.scored) for tail in tails]).T[:, :, None]
    place = torch.arange(1, longest, device=device)
    scored = (place >= ends - counts) & (place < ends)
    predictions, targets = model.predict(tokens[:, :-1], cache=cache)[scored], tokens[:, 1:][scored]

    logprobs, hits = [], []
    for prediction, target in zip(predictions.split(512), targets.split(512), strict=True):  # the head runs only here
        logits = model.logits(prediction).float()
        logprobs.append(logits.log_softmax(dim=1).gather(1, target[:, None])[:, 0])
        hits.append(logits.argmax(dim=1) == target)
    parts = (torch.cat(values).cpu().split([tail.scored for tail in tails]) for values in (logprobs, hits))
    results = (Result(logprob.sum().item(), bool(hit.all())) for logprob, hit in zip(*parts, strict=True))
    return [[next(results) for _ in group.tails] for group in groups]


def score_options(model: GPT, groups: list[list[Option]], label: str = "", longest: int = 0) -> list[list[Result]]:
    """A result for each option of each group, from its last `longest` tokens, by default the model's context.

    The ranks share the batches.
    """
    longest = longest or model.config.context
    budget = 8192 if model.embed.weight.is_cpu else 65_536
    batches = list(batched([split(i, options, longest) for i, options in enumerate(groups)], budget))
    found: dict[int, list[Result]] = {}
    for batch in tqdm(batches[rank() :: world_size()], label, leave=False, disable=True if rank() else None):
        found.update(zip((group.place for group in batch), score_batch(model, batch), strict=True))
    found = {place: results for part in gather(found) for place, results in part.items()}
    return [found[place] for place in range(len(groups))]
