"""The key-value cache: one ring a layer, no larger than the layer's window. The free pause adds nothing to it."""

import copy
from dataclasses import dataclass, replace
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from nanopause.model import GPT
from nanopause.train_kernels import Keys, Span


@dataclass
class Ring:
    """Position p lives in slot p % size. A ring smaller than its window has not wrapped yet."""

    k: Tensor  # (B, n_kv_head, size, head_dim)
    v: Tensor
    window: int
    filled: int = 0  # the slots past this one are empty, the tokens in hand included

    def update(self, new: Keys, span: Span) -> Keys:
        """Write new keys and values, and return all that their queries can read."""
        if new.k.size(1) == 1:
            self.write(new, span.position)
            return self.read(span.position[0], self.filled)
        # A chunk overwrites keys that its own first queries need, so those are copied out first.
        wrapped = self.filled == self.k.size(2)
        old = self.read(span.position[0] - 1, self.filled if wrapped else self.filled - new.k.size(1))
        assert old.position is not None
        k, v = torch.cat([old.k, new.k], dim=1), torch.cat([old.v, new.v], dim=1)
        self.write(new, span.position)
        return Keys(k, v, self.window, torch.cat([old.position, span.position]))

    def read(self, newest: Tensor, slots: int) -> Keys:
        position = newest - (newest - torch.arange(slots, device=newest.device)) % self.k.size(2)  # below 0 if empty
        return Keys(self.k[:, :, :slots].transpose(1, 2), self.v[:, :, :slots].transpose(1, 2), self.window, position)

    def write(self, new: Keys, position: Tensor) -> None:
        size = self.k.size(2)
        slots = position[-size:] % size
        self.k.index_copy_(2, slots, new.k[:, -size:].transpose(1, 2))
        self.v.index_copy_(2, slots, new.v[:, -size:].transpose(1, 2))


class Layer(list[Ring]):
    """A layer's rings: the state's and, with `pause_window`, the prediction's."""

    def __call__(self, new: list[Keys], span: Span) -> list[Keys]:
        return [ring.update(keys, span) for ring, keys in zip(self, new, strict=True)]


class Cache:
    """A batch's rings and its place in them. Shorter rows are padded on the left, so all rows share a position."""

    def __init__(self, model: GPT, batch: int) -> None:
        config = model.config
        empty = model.embed.weight.new_zeros(batch, config.n_kv_head, 0, config.head_dim, dtype=model.dtype)
        self.layers = [Layer(Ring(empty, empty, w) for w in config.windows(layer)) for layer in range(config.n_layer)]
        self.padding = empty.new_zeros(len(empty), 1, dtype=torch.long)
        self.position = empty.new_zeros((), dtype=torch.long)  # on the device, where a CUDA graph can advance it
        self.length = 0  # the same on the host, to size the rings by

    def start(self, rows: list[list[int]]) -> Tensor:
        """Empty the cache for these rows of tokens, and return them padded, (B, T)."""
        longest = max(map(len, rows))
        self.padding.copy_(torch.tensor([[longest - len(row)] for row in rows]))
        self.position.zero_()
        self.length = 0
        padded = [[0] * (longest - len(row)) + row for row in rows]
        return torch.tensor(padded, dtype=torch.long, device=self.position.device)

    def reserve(self, length: int) -> None:
        """Make room for `length` positions. Up to there the rings will not move in memory."""
        for ring in chain(*self.layers):
            size = ring.k.size(2)
            if size < min(length, ring.window):
                growth = (0, 0, 0, min(max(length, 2 * size), ring.window) - size)
                ring.k, ring.v = F.pad(ring.k, growth), F.pad(ring.v, growth)

    def advance(self, count: int) -> Span:
        """Take the next `count` positions."""
        self.length += count
        self.reserve(self.length)
        for ring in chain(*self.layers):
            ring.filled = min(self.length, ring.k.size(2))
        position = self.position + torch.arange(count, device=self.position.device)
        self.position += count
        return Span(position, self.padding * (position >= self.padding))  # padding is a document of its own

    def broadcast(self, one: "Cache") -> None:
        """Fill every row from a cache of one row, in place."""
        for ring, source in zip(chain(*self.layers), chain(*one.layers), strict=True):
            ring.k[:, :, : source.filled] = source.k[:, :, : source.filled]
            ring.v[:, :, : source.filled] = source.v[:, :, : source.filled]
        self.advance(one.length)

    def select(self, rows: Tensor) -> "Cache":
        """A copy that holds these rows. Repeat a row to continue it in several ways."""
        other = copy.copy(self)
        other.layers = [Layer(replace(ring, k=ring.k[rows], v=ring.v[rows]) for ring in layer) for layer in self.layers]
        other.padding, other.position = self.padding[rows], self.position.clone()
        return other

    def nbytes(self) -> int:
        return sum(ring.k.nbytes + ring.v.nbytes for ring in chain(*self.layers))


def prefill(model: GPT, tokens: Tensor, cache: Cache) -> None:
    """Write tokens into the cache, in chunks of bounded size, with the state alone where it does not depend on more."""
    state_only = not (model.config.shared_ffn or model.config.pause_window)
    chunk = max(32, min(1024, 8192 // len(tokens)))
    for start in range(0, tokens.size(1), chunk):
        model.predict(tokens[:, start : start + chunk], cache=cache, state_only=state_only)
