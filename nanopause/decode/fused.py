"""Puts the decode kernels in the place of their plain twins in model.py, but only where the two agree.

A kernel knows nothing of an edit to its twin. So at start-up each kind of kernel is run against the model as it now
stands, and one that differs, or fails on this GPU, is left out with a message.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from triton import cdiv, next_power_of_2

from nanopause.decode import kernels
from nanopause.decode.cache import Ring
from nanopause.devices.hardware import failure, relative_error
from nanopause.errors import say
from nanopause.model import GPT, Attention, FeedForward, Linear, Mix, RMSNorm
from nanopause.train_kernels import Span

PROGRAMS = 256  # attention is split until it has about two for each multiprocessor
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.04}  # of one block's change to its input


def launch(kernel: Any, x: Tensor, widths: list[int], *arguments: Any) -> None:
    rows = x.numel() // x.size(-1)
    block = min(64, max(16, next_power_of_2(rows)))

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return sum(cdiv(width, meta["BLOCK_N"]) for width in widths), cdiv(rows, block)

    kernel[grid](x.contiguous(), *arguments[:-1], rows, *widths[:2], arguments[-1], K=x.size(-1), BLOCK_M=block)


def project(self: Attention, x: Tensor, norm: RMSNorm, readers: slice, writers: slice) -> list[Tensor]:
    weights = [self.q.weight, self.k.weight, self.v.weight]
    q, k, v = (x.new_empty(*x.shape[:-1], len(weight)) for weight in weights)
    launch(kernels.qkv_kernel, x, [len(weight) for weight in weights], norm.weight, *weights, q, k, v, norm.eps)
    return [q[readers], k[writers], v[writers]]


def hidden(self: FeedForward, x: Tensor, norm: RMSNorm | None = None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], len(self.gate.weight))
    gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    launch(kernels.linear_kernel, x, [out.size(-1)], gain, self.gate.weight, self.up.weight, None, out, eps)
    return out


def add_to(self: Linear, residual: Tensor, x: Tensor) -> Tensor:
    if x.numel() > 16 * x.size(-1):  # with few columns and more rows, cuBLAS's split along the sum is the better way
        return residual.flatten(0, -2).addmm(x.flatten(0, -2), self.weight.T).view(residual.shape)
    out = residual.new_empty(residual.shape)
    launch(kernels.linear_kernel, x, [out.size(-1)], None, self.weight, None, residual.contiguous(), out, 0.0)
    return out


def attend(self: Attention, q: Tensor, k: Tensor, v: Tensor, rope: Tensor, span: Span, rings: list[Ring]) -> Tensor:
    if len(rings) > 1:  # pause_window has no kernel of its own
        return Attention.forward(self, q, k, v, rope, span, rings)
    streams, batch, _, width = q.shape
    ring, head, pairs = rings[0], self.head_dim, batch * self.n_kv_head
    group, queries, block_d = width // head // self.n_kv_head, q.numel() // head, max(16, next_power_of_2(head))
    splits = min(32, next_power_of_2(cdiv(PROGRAMS, pairs)))
    out, lse = q.new_empty(q.shape), q.new_empty(queries, splits, dtype=torch.float32)
    parts = out if splits == 1 else lse.new_empty(queries, splits, head)
    gains = (getattr(norm, "weight", None) for norm in (self.q_norm, self.k_norm))
    kernels.attention_kernel[pairs, splits](
        *(q.contiguous(), k.contiguous(), v.contiguous(), *gains, rope.contiguous(), ring.k, ring.v),
        *(span.position, span.first, parts, lse, ring.k.size(2), batch, getattr(self.q_norm, "eps", 0.0)),
        **dict(STREAMS=streams, KV_HEADS=self.n_kv_head, GROUP=group, HEAD=head, ROTARY=2 * rope.size(-1)),
        **dict(BLOCK_Q=max(16, next_power_of_2(streams * group)), BLOCK_D=block_d, BLOCK_T=128 // q.element_size()),
    )
    if splits > 1:
        kernels.merge_kernel[(queries,)](parts, lse, out, splits, head, block_d)
    return out


def mix(self: Mix, x: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    _, batch, _, width = x.shape
    blend, takes = x.new_empty(x.shape[1:]), x.new_empty(2 if self.state else 1, batch, 1, 1)
    gates = (self.pool.weight, self.state.weight if self.state else None, self.predict.weight)
    kernels.mix_kernel[(batch,)](
        x.contiguous(), norm.weight, *gates, blend, takes, norm.eps, width, next_power_of_2(width)
    )
    return blend, takes


def draw(scores: Tensor, race: Tensor, top_p: float) -> Tensor:
    winners = scores.new_empty(len(scores), 1, dtype=torch.long)
    kernels.draw_kernel[(len(scores),)](scores, race, winners, top_p, scores.size(1), BLOCK=8192, num_warps=32)
    return winners


TWINS: dict[str, tuple[type, str, Callable[..., Any]]] = {
    "Attention.project": (Attention, "project", project),
    "Attention.forward": (Attention, "forward", attend),
    "Linear.add_to": (Linear, "add_to", add_to),
    "FeedForward.hidden": (FeedForward, "hidden", hidden),
    "Mix.forward": (Mix, "forward", mix),
}


def with_kernels(module: nn.Module, names: Collection[str], dtype: torch.dtype) -> Any:
    """A copy of a module that calls the named kernels. It shares the weights that have `dtype` already."""
    weights = {id(p): nn.Parameter(p.to(dtype), requires_grad=False) for p in module.parameters()}
    clone = copy.deepcopy(module, weights)
    for part in clone.modules():
        part._compiled_call_impl = None  # it would call the original
        vars(part).pop("forward", None)  # as would a wrapper for recomputation
        for kind, method, twin in (TWINS[name] for name in names):
            if isinstance(part, kind):
                setattr(part, method, MethodType(twin, part))
    return clone


@torch.no_grad()
def kernel_error(model: GPT, names: Collection[str], batch: int, capacity: int, dtype: torch.dtype) -> float:
    """The worst difference that the named kernels make to any block's output or cache, at the last position."""
    generator = torch.Generator(model.embed.weight.device).manual_seed(0)
    plain, errors = with_kernels(model, (), model.dtype), [0.0]
    cache = plain.new_cache(batch)
    cache.reserve(1)
    cache.position += capacity - 1
    cache.padding[1::2] = max(0, capacity - 3)  # some rows have only just begun

    def compare(block: nn.Module, arguments: tuple[Any, ...]) -> None:
        def full_ring(x: Any) -> Any:
            if not isinstance(x, Ring):
                return x
            size = min(capacity, x.window)
            k, v = x.k.new_empty(2, *x.k.shape[:2], size, x.k.size(3), dtype=dtype).normal_(generator=generator)
            return replace(x, k=k, v=v, filled=size)

        given = tree_map(full_ring, (arguments[0].to(dtype), *arguments[1:]))
        results = []
        for chosen in (names, ()):
            inputs, twin = copy.deepcopy(given), with_kernels(block, chosen, dtype)
            output = twin.forward(*inputs)
            written = [x[:, :, (capacity - 1) % x.size(2)] for ring in inputs[3] for x in (ring.k, ring.v)]
            results.append([output - inputs[0][-len(output) :] if dtype == torch.float32 else output, *written])
        errors.extend(map(relative_error, *results))

    for block in plain.blocks:
        block.register_forward_pre_hook(compare)
    plain(torch.randint(model.config.vocab_size, (batch, 1), generator=generator, device=generator.device), cache=cache)
    return max(errors)


def checked_model(model: GPT, batch: int, capacity: int) -> GPT:
    """The model for single-token steps, with each kernel that agrees with its twin."""

    def objection(names: Collection[str]) -> str | None:
        # fp32 shows even a slight edit. The model's own dtype and batch show a kernel that fails as it will be run.
        for dtype, rows in {torch.float32: min(batch, 2), model.dtype: batch}.items():
            if reason := failure(partial(kernel_error, model, names, rows, capacity, dtype), TOLERANCE[dtype]):
                return reason
        return None

    names = list(TWINS)
    if objection(names):
        for name in TWINS:
            if reason := objection([name]):
                say(f"decoding with the plain {name} of model.py, not its fused kernel: {reason}")
                names.remove(name)
    return with_kernels(model, names, model.dtype)


def draw_error(plain: Callable[..., Tensor], vocab_size: int, device: torch.device) -> float:
    """The share of draws in which the kernel and the plain function differ."""
    scores, noise = torch.randn(2, 8, vocab_size, generator=torch.Generator().manual_seed(0)).to(device)
    arguments = 3 * scores, 3 * (scores + noise), 0.3
    return (draw(*arguments) != plain(*arguments)).float().mean().item()


def checked_draw(plain: Callable[..., Tensor], vocab_size: int, device: torch.device) -> Any:
    if reason := failure(partial(draw_error, plain, vocab_size, device), 0):
        say(f"sampling with the plain draw of decode.py, not its kernel: {reason}")
        return plain
    return draw
