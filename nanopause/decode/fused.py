"""A decode step's block in six Triton launches: a hand-written twin of model.py's Block.

A twin knows nothing of an edit, however rarely the edit matters. So it serves only the model that it was written for,
and only after it has agreed with that model on this GPU.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from nanopause.decode import kernels
from nanopause.decode.cache import Cache, Layer, Ring, positions_held
from nanopause.decode.twins import shallow_copy, why_no_twin
from nanopause.devices.kernel_checks import failure, relative_error
from nanopause.errors import say
from nanopause.model import GPT, Attention, Block, FeedForward, Linear, Mix, RMSNorm
from nanopause.train_kernels import Span

PROGRAMS = 256  # attention is split until it has about two for each multiprocessor
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.04}  # of one block's change to its input


def tiles(x: Tensor, widths: list[int]) -> tuple[Callable[..., tuple[int, int]], dict[str, int]]:
    """The grid of a product of x with matrices of these widths, and the arguments that describe x."""
    rows = x.numel() // x.size(-1)
    block = min(64, max(16, next_power_of_2(rows)))

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return sum(cdiv(width, meta["BLOCK_N"]) for width in widths), cdiv(rows, block)

    return grid, dict(rows=rows, width=widths[0], K=x.size(-1), BLOCK_M=block)


def project(attn: Attention, x: Tensor, norm: RMSNorm) -> list[Tensor]:
    """Queries, keys and values of every stream."""
    weights = [attn.q.weight, attn.k.weight, attn.v.weight]
    outputs = [x.new_empty(*x.shape[:-1], len(weight)) for weight in weights]
    grid, sizes = tiles(x, [len(weight) for weight in weights])
    kernels.qkv_kernel[grid](
        x.contiguous(), norm.weight, *weights, *outputs, kv_width=len(attn.k.weight), eps=norm.eps, **sizes
    )
    return outputs


def swiglu(ffn: FeedForward, x: Tensor, norm: RMSNorm | None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], len(ffn.gate.weight))
    gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    grid, sizes = tiles(x, [out.size(-1)])
    kernels.linear_kernel[grid](x.contiguous(), gain, ffn.gate.weight, ffn.up.weight, None, out, eps=eps, **sizes)
    return out


def add_product(residual: Tensor, layer: Linear, x: Tensor) -> Tensor:
    if x.numel() > 16 * x.size(-1):  # with few columns and more rows, cuBLAS's split along the sum is the better way
        return residual.flatten(0, -2).addmm(x.flatten(0, -2), layer.weight.T).view(residual.shape)
    out = residual.new_empty(residual.shape)
    grid, sizes = tiles(x, [out.size(-1)])
    kernels.linear_kernel[grid](x.contiguous(), None, layer.weight, None, residual.contiguous(), out, eps=0.0, **sizes)
    return out


def attend(attn: Attention, q: Tensor, k: Tensor, v: Tensor, rope: Tensor, span: Span, ring: Ring) -> Tensor:
    streams, batch, _, width = q.shape
    head, kv_heads = attn.head_dim, ring.k.size(1)
    group, queries, block_d = width // head // kv_heads, q.numel() // head, max(16, next_power_of_2(head))
    splits = min(32, next_power_of_2(cdiv(PROGRAMS, batch * kv_heads)))
    out, lse = q.new_empty(q.shape), q.new_empty(queries, splits, dtype=torch.float32)
    parts = out if splits == 1 else lse.new_empty(queries, splits, head)
    gains = (getattr(norm, "weight", None) for norm in (attn.q_norm, attn.k_norm))
    kernels.attention_kernel[batch * kv_heads, splits](
        *(q.contiguous(), k.contiguous(), v.contiguous(), *gains, rope.contiguous(), ring.k, ring.v),
        *(span.position, span.document_start, parts, lse, ring.k.size(2), batch, getattr(attn.q_norm, "eps", 0.0)),
        **dict(STREAMS=streams, KV_HEADS=kv_heads, GROUP=group, HEAD=head, ROTARY=2 * rope.size(-1)),
        **dict(BLOCK_Q=max(16, next_power_of_2(streams * group)), BLOCK_D=block_d, BLOCK_T=128 // q.element_size()),
    )
    if splits > 1:
        kernels.merge_kernel[(queries,)](parts, lse, out, splits, head, block_d)
    return out


def blend_and_shares(mix: Mix, x: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    _, batch, _, width = x.shape
    blend, shares = x.new_empty(x.shape[1:]), x.new_empty(2 if mix.state else 1, batch, 1, 1)
    gates = (mix.pool.weight, mix.state.weight if mix.state else None, mix.predict.weight)
    kernels.mix_kernel[(batch,)](
        x.contiguous(), norm.weight, *gates, blend, shares, norm.eps, width, next_power_of_2(width)
    )
    return blend, shares


def fused_block(block: Block, x: Tensor, state: Tensor | None, rope: Tensor, span: Span, cache: Layer) -> Tensor:
    if state is None:
        q, k, v = project(block.attn, x, block.attn_norm)
    else:  # split depth: both rows go through one read of the weights
        q, k, v = project(block.attn, torch.cat([state, x]), block.attn_norm)
        q = q[1:]
    y = attend(block.attn, q[block.readers], k[:1], v[:1], rope, span, cache[0])
    x = add_product(x[block.readers], block.attn.o, y)
    if block.mix:
        blend, shares = blend_and_shares(block.mix, x, block.ffn_norm)
        return x[block.outputs].addcmul(shares, block.ffn.down(swiglu(block.ffn, blend, None)))
    return add_product(x, block.ffn.down, swiglu(block.ffn, x, block.ffn_norm))


def draw(scores: Tensor, race: Tensor, top_p: float) -> Tensor:
    winners = scores.new_empty(len(scores), 1, dtype=torch.long)
    kernels.draw_kernel[(len(scores),)](scores, race, winners, top_p, scores.size(1), BLOCK=8192, num_warps=32)
    return winners


def with_kernels(model: GPT) -> GPT:
    """For single-token steps. It shares the model's weights."""
    twin = shallow_copy(model)
    for block in twin.blocks:
        block.forward = partial(fused_block, block)  # type: ignore[method-assign, arg-type]
    return twin


@torch.no_grad()
def kernel_error(model: GPT, batch: int, capacity: int, dtype: torch.dtype) -> float:
    """The worst difference that the kernels make to any block's output or cache, on a full cache."""
    generator = torch.Generator(model.embed.weight.device).manual_seed(0)
    plain, errors = shallow_copy(model), [0.0]
    cache = Cache(plain, batch)
    cache.reserve(1)
    cache.position += capacity - 1
    cache.padding[1::2] = max(0, capacity - 3)  # some rows have only just begun

    def compare(block: Any, x: Tensor, state: Tensor | None, rope: Tensor, span: Span, layer: Layer) -> Tensor:
        size, shape = min(capacity, layer[0].window), layer[0].k.shape
        k, v = x.new_empty(2, *shape[:2], size, shape[3], dtype=dtype).normal_(generator=generator)
        cast = copy.deepcopy(block, {id(p): nn.Parameter(p.to(dtype), False) for p in block.parameters()})
        streams = x.to(dtype), None if state is None else state.to(dtype)
        results = []
        for forward in (fused_block, Block.forward):
            ring = replace(layer[0], k=k.clone(), v=v.clone(), held=positions_held(span.position[0], size, size))
            output = forward(cast, *streams, rope, span, Layer([ring]))
            change = output - streams[0][-len(output) :] if dtype == torch.float32 else output
            results.append([change, ring.k[:, :, (capacity - 1) % size], ring.v[:, :, (capacity - 1) % size]])
        errors.extend(map(relative_error, *results))
        return output.to(x.dtype)

    for block, original in zip(plain.blocks, shallow_copy(model).blocks, strict=True):
        block.forward = partial(compare, original)  # type: ignore[method-assign]
    plain(torch.randint(model.config.vocab_size, (batch, 1), generator=generator, device=generator.device), cache=cache)
    return max(errors)


def checked_model(model: GPT, batch: int, capacity: int) -> GPT | None:
    """The model with fused blocks, or None with a word of why not."""
    reason = why_no_twin(model)
    # fp32 shows even a slight fault. The model's own dtype and batch show a kernel that fails as it will be run.
    for dtype, rows in {torch.float32: min(batch, 2), model.dtype: batch}.items():
        reason = reason or failure(partial(kernel_error, model, rows, capacity, dtype), TOLERANCE[dtype])
    if reason:
        say(f"decoding with model.py's blocks, not the fused ones: {reason}")
        return None
    return with_kernels(model)


def draw_error(plain: Callable[..., Tensor], vocab_size: int, device: torch.device) -> float:
    """The share of draws in which the kernel and the plain function differ."""
    scores, noise = torch.randn(2, 8, vocab_size, generator=torch.Generator().manual_seed(0)).to(device)
    arguments = 3 * scores, 3 * (scores + noise), 0.3
    return (draw(*arguments) != plain(*arguments)).float().mean().item()


def checked_draw(plain: Callable[..., Tensor], vocab_size: int, device: torch.device) -> Any:
    if reason := failure(partial(draw_error, plain, vocab_size, device), 0):
        say(f"sampling with the plain draw of sampling.py, not its kernel: {reason}")
        return plain
    return draw
