"""How far a mean loss can be trusted, given the seeds and the documents that it was measured on."""

import math
from functools import cache

import numpy as np

RISK = 0.05  # the chance that an interval misses the truth
ENOUGH_DOCUMENTS = 10  # with fewer, their spread is itself too uncertain, and rows stand in for them


def t_coverage(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)) for Student's T: the finite series of Abramowitz and Stegun, 26.7.3 and 4."""
    odd = freedom % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


@cache
def t_quantile(freedom: int, risk: float) -> float:
    """The size that Student's T exceeds, in either direction, with probability `risk`."""
    freedom = min(freedom, 500)  # more would lengthen the series, and narrow an interval by under 1%
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        if t_coverage(middle, freedom) < 1 - risk:
            low = middle
        else:
            high = middle
    return math.sqrt(freedom) * math.tan(high)


def seed_margin(values: np.ndarray, risk: float = RISK) -> float | None:
    """Half the width of the t interval for the mean of one value a seed."""
    if len(values) < 2:
        return None
    return t_quantile(len(values) - 1, risk) * float(values.std(ddof=1)) / math.sqrt(len(values))


def effective_count(tokens: np.ndarray) -> float:
    """How many units of equal size these are worth. One long document among short ones is worth little more than 1."""
    return float(tokens.sum() ** 2 / np.square(tokens, dtype=float).sum())


def choose_units(documents: np.ndarray, rows: np.ndarray, tokens: np.ndarray) -> tuple[str, np.ndarray]:
    """What to count as independent, since the tokens of a document are not: its name, and each entry's number."""
    if round(effective_count(np.bincount(documents, tokens))) >= ENOUGH_DOCUMENTS:
        return "documents", documents
    return "rows", rows


def text_margin(nats: np.ndarray, tokens: np.ndarray, risk: float = RISK) -> float | None:
    """Half the width of the interval for sum(nats) / sum(tokens), from each unit's totals."""
    count = np.count_nonzero(tokens)
    if count < 2:
        return None
    share = tokens / tokens.sum()
    # The jackknife: how far the mean moves without each unit. A large one cannot hide its error by drawing it near.
    moves = (nats - share * nats.sum()) / (tokens.sum() - tokens)
    variance = np.sum(moves**2) * (count - 1) / count
    freedom = max(1, round(effective_count(tokens)) - 1)
    return t_quantile(freedom, risk) * math.sqrt(variance)
