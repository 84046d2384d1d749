"""Beam search, with the defaults of transformers: a finished sequence is ranked by its mean log-probability."""

from collections.abc import Callable, Collection

import torch

from nanopause.decode.cache import Cache, prefill
from nanopause.model import GPT


@torch.no_grad()
def beam_search(
    model: GPT,
    prompt: list[int],
    width: int,
    max_new_tokens: int,
    stops: Collection[int],
    ends_search: Callable[[list[int]], bool],
) -> list[int]:
    """The best continuation found. A token of `stops` finishes a beam, and `ends_search` of the leader finishes all."""
    cache = Cache(model.eval(), 1)
    tokens = cache.start([prompt])
    prefill(model, tokens[:, :-1], cache)
    newest, totals = tokens[:, -1:], torch.zeros(1, device=tokens.device)
    beams: list[list[int]] = [[]]
    finished: list[tuple[float, list[int]]] = []

    for length in range(1, max_new_tokens + 1):
        scores = totals[:, None] + model(newest, cache=cache)[:, 0].log_softmax(dim=1, dtype=torch.float32)
        totals, places = scores.flatten().topk(min((1 + len(stops)) * width, scores.numel()))  # enough to go on with
        parents, newest = places // scores.size(1), places[:, None] % scores.size(1)
        beams = [beams[parent] + token for parent, token in zip(parents.tolist(), newest.tolist(), strict=True)]
        means = (totals / length).tolist()

        last = length == max_new_tokens or ends_search(beams[0])
        finished += [(means[i], beam) for i, beam in enumerate(beams[:width]) if last or beam[-1] in stops]
        finished = sorted(finished, reverse=True)[:width]
        running = [i for i, beam in enumerate(beams) if beam[-1] not in stops][:width]
        if last or (len(finished) == width and means[running[0]] <= finished[-1][0]):
            break
        beams, totals, newest = [beams[i] for i in running], totals[running], newest[running]
        cache = cache.select(parents[running])
    return finished[0][1] if finished else []
