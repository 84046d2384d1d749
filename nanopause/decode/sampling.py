"""Choosing the next token from its log-probabilities, with nothing but `draw` that waits for the host."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nanopause.errors import UserError

Draw = Callable[[Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # keep this many of the likeliest tokens; 0 keeps all
    top_p: float = 1.0  # of those, keep the likeliest until their probability reaches this
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.temperature, self.top_k, self.seed) < 0:
            raise UserError("max_new_tokens, temperature, top_k and seed must not be negative")
        if not 0 < self.top_p <= 1:
            raise UserError("top_p must be above 0 and at most 1")


def draw(scores: Tensor, race: Tensor, top_p: float) -> Tensor:
    """The winner of `race`, which is `scores` plus Gumbel noise, among each row's nucleus. It takes no sort.

    A winner outside the nucleus shows that every token at or below it is outside too, so those leave the race.
    """
    winner = race.argmax(dim=1, keepdim=True)
    probabilities = scores.softmax(dim=1)
    while True:
        above = scores > scores.gather(1, winner)
        outside = (probabilities * above).sum(dim=1, keepdim=True) >= top_p
        if not outside.any():
            return winner
        winner = torch.where(outside, race.masked_fill(~above, -torch.inf).argmax(dim=1, keepdim=True), winner)


def choose(scores: Tensor, sampling: Sampling, generator: torch.Generator, draw: Draw = draw) -> Tensor:
    if sampling.temperature < 1e-6:
        return scores.max(dim=1, keepdim=True).indices
    ids = None
    if 0 < sampling.top_k < scores.size(1):
        scores, ids = scores.topk(sampling.top_k, sorted=False)
    scores = scores / sampling.temperature
    race = scores - torch.empty_like(scores).uniform_(1e-20, 1, generator=generator).log_().neg_().log_()
    winner = draw(scores, race, sampling.top_p) if sampling.top_p < 1 else race.max(dim=1, keepdim=True).indices
    return winner if ids is None else ids.gather(1, winner)
