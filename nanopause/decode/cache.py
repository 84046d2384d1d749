"""The key-value cache: one ring a layer, no larger than the layer's window. The free pause adds nothing to it."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from nanopause.model import GPT
from nanopause.train_kernels import Keys, Span


def positions_held(newest: Tensor, slots: int, size: int) -> Tensor:
    """The position in each of a ring's first slots. It is below 0 for an empty one."""
    return newest - (newest - torch.arange(slots, device=newest.device)) % size


@dataclass
class Ring:
    """Position p lives in slot p % size. A ring smaller than its window has not wrapped yet."""

    k: Tensor  # (B, n_kv_head, size, head_dim)
    v: Tensor
    window: int
    held: Tensor  # the positions in the slots that are in use, once the tokens in hand are written
    past: int = 0  # how many tokens came before those

    def update(self, new: Keys, span: Span) -> Keys:
        """Write new keys and values, and return all that their queries can read."""
        if new.k.size(1) == 1:
            self.write(new, span.position)
            return self.read()
        if not self.past:
            self.write(new, span.position)
            return new
        # A chunk overwrites keys that its own first queries need, so those are copied out first.
        size = self.k.size(2)
        earlier = min(self.past, size)
        slots = (span.position[0] + torch.arange(-earlier, 0, device=self.k.device)) % size
        k = torch.cat([self.k[:, :, slots].transpose(1, 2), new.k], dim=1)
        v = torch.cat([self.v[:, :, slots].transpose(1, 2), new.v], dim=1)
        self.write(new, span.position)
        return Keys(k, v, self.window)

    def read(self) -> Keys:
        # The compiler makes no copy for an index. A slice would have it compile again when the ring is full.
        slots = self.held.size(0)
        used = torch.arange(slots, device=self.k.device) if torch.compiler.is_compiling() else slice(slots)
        return Keys(self.k[:, :, used].transpose(1, 2), self.v[:, :, used].transpose(1, 2), self.window, self.held)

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
        nothing = empty.new_zeros(0, dtype=torch.long)
        windows = [config.windows(layer) for layer in range(config.n_layer)]
        self.layers = [Layer(Ring(empty, empty, window, nothing) for window in layer) for layer in windows]
        self.padding = empty.new_zeros(len(empty), 1, dtype=torch.long)
        self.position = empty.new_zeros((), dtype=torch.long)  # on the device, where a CUDA graph can advance it
        self.length = 0  # the same on the host, to size the rings by

    def start(self, rows: list[list[int]]) -> Tensor:
        """Empty the cache for these rows of tokens, and return them padded, (B, T)."""
        longest = max(map(len, rows))
        self.padding.copy_(torch.tensor([[longest - len(row)] for row in rows]))
        self.seek(0)
        padded = [[0] * (longest - len(row)) + row for row in rows]
        return torch.tensor(padded, dtype=torch.long, device=self.position.device)

    def seek(self, length: int) -> None:
        self.length = length
        self.position.fill_(length)

    def can_go_back(self) -> bool:
        """Whether every position is still there, since no ring has wrapped."""
        return all(self.length <= ring.k.size(2) for ring in chain(*self.layers))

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
        position = self.position + torch.arange(count, device=self.position.device)
        self.position += count
        sizes = {ring.k.size(2) for ring in chain(*self.layers)}
        held = {size: positions_held(position[-1], min(self.length, size), size) for size in sizes}
        for ring in chain(*self.layers):
            ring.held, ring.past = held[ring.k.size(2)], self.length - count
        document_start = self.padding * (position >= self.padding)  # padding is a document of its own
        return Span(position, document_start, masks={})

    def broadcast(self, one: "Cache") -> None:
        """Fill every row from a cache of one row, in place."""
        for ring, source in zip(chain(*self.layers), chain(*one.layers), strict=True):
            used = len(source.held)
            ring.k[:, :, :used] = source.k[:, :, :used]
            ring.v[:, :, :used] = source.v[:, :, :used]
        self.seek(one.length)

    def select(self, rows: Tensor) -> "Cache":
        """A copy that holds these rows. Repeat a row to continue it in several ways."""
        other = copy.copy(self)
        other.layers = [Layer(replace(ring, k=ring.k[rows], v=ring.v[rows]) for ring in layer) for layer in self.layers]
        other.padding, other.position = self.padding[rows], self.position.clone()
        return other

    def nbytes(self) -> int:
        return sum(ring.k.nbytes + ring.v.nbytes for ring in chain(*self.layers))


class Filled(Exception):
    """The last layer has its keys and values, and nothing would read the rest of the forward pass."""


def write_and_stop(layer: Layer, new: list[Keys], span: Span) -> list[Keys]:
    keys = layer(new, span)
    if not torch.compiler.is_compiling():  # a compiled block runs to its end
        raise Filled
    return keys


def chunk_size(batch: int) -> int:
    return max(32, min(1024, 8192 // batch))


def prefill(model: GPT, tokens: Tensor, cache: Cache) -> None:
    """Write tokens into the cache, in chunks of bounded size, with the state alone where it does not depend on more."""
    state_only = not (model.config.shared_ffn or model.config.pause_window)
    layers = [*cache.layers[:-1], partial(write_and_stop, cache.layers[-1])]
    stopping = SimpleNamespace(layers=layers, advance=cache.advance)
    chunk = chunk_size(len(tokens))
    for start in range(0, tokens.size(1), chunk):
        with suppress(Filled):
            model.predict(tokens[:, start : start + chunk], cache=stopping, state_only=state_only)
