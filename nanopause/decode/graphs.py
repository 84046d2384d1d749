"""A decode step as a CUDA graph, which serves every position and prompt."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from nanopause.decode.cache import Cache

TIMED_STEPS = 8


@contextmanager
def undone(cache: Cache, generator: torch.Generator, token: Tensor, steps: int) -> Iterator[None]:
    """Whatever up to `steps` steps do in here leaves no trace."""
    length, random_state, token_before = cache.length, generator.get_state(), token.clone()
    written = length + torch.arange(steps, device=token.device)
    rings = [(x, written % x.size(2)) for ring in chain(*cache.layers) for x in (ring.k, ring.v)]
    contents = [x[:, :, slots] for x, slots in rings]
    try:
        yield
    finally:
        for (x, slots), content in zip(rings, contents, strict=True):
            x[:, :, slots] = content
        cache.seek(length)
        generator.set_state(random_state)
        token.copy_(token_before)


def capture(
    step: Callable[[], None], cache: Cache, capacity: int, generator: torch.Generator, token: Tensor
) -> tuple[torch.cuda.CUDAGraph, float]:
    """The graph, and the seconds that it takes."""
    graph, side, main = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.current_stream()
    graph.register_generator_state(generator)  # newer torch does this unasked
    with undone(cache, generator, token, 2 + TIMED_STEPS):
        side.wait_stream(main)
        try:
            for context in (torch.cuda.stream(side), torch.cuda.graph(graph, stream=side)):  # warm up, then capture
                cache.length = capacity - 1  # so that the step's shapes cover the whole of each ring
                with context:
                    step()
        finally:
            torch.cuda.set_stream(main)  # a capture that fails leaves its own stream current
            torch.cuda.synchronize()
        graph.replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            graph.replay()
        torch.cuda.synchronize()
        return graph, (time.perf_counter() - start) / TIMED_STEPS
