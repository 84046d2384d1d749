"""The leaves that model.py stands on: attention, matmuls and the chunked loss. They know nothing of the architecture.

Do not call this file kernels.py: transformers imports a package of that name, which it would hide.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from nanopause.flash import flash

X86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
BAND = 32  # the fewest queries that share their keys in banded_attention
OPS = re.sub(r"\W", "_", f"nanopause_{__name__}")  # an exported model brings its own copy of this file


class Span(NamedTuple):
    """Where a batch's tokens stand."""

    position: Tensor  # (T,)
    document_start: Tensor  # (B, T): the position at which each token's document starts
    starts: Tensor | None = None  # (documents + 1,): their offsets in the flattened batch, for the flash back ends
    masks: dict[Any, Tensor] | None = None  # with a dict here, layers that read alike make their mask only once

    @staticmethod
    def of_rows(tokens: Tensor) -> "Span":
        """Each row is one document."""
        return Span(torch.arange(tokens.size(1), device=tokens.device), torch.zeros_like(tokens), masks={})


class Keys(NamedTuple):
    """Keys and values. A query reads those of its own document that lie 0 to `window` - 1 positions back."""

    k: Tensor  # (B, length, n_kv_head, head_dim)
    v: Tensor
    window: int
    position: Tensor | None = None  # (length,); None when they are in order, and end with the queries' own tokens'


Matmul = Callable[[Tensor, Tensor], Tensor]  # x @ weight.T
LayerCache = Callable[[list[Keys], Span], list[Keys]]  # stores new keys, and returns all that their queries can read
Losses = Callable[[Tensor, Tensor], Tensor]  # from predictions and targets to each token's loss


class Cache(Protocol):
    @property
    def layers(self) -> Sequence[LayerCache]: ...

    def advance(self, count: int) -> Span:
        """Take the next `count` positions."""


def attention(q: Tensor, sources: list[Keys], span: Span, backend: str = "sdpa") -> Tensor:
    """Causal attention with one softmax over all `sources`. q and the result are (S, B, T, n_head, head_dim).

    The streams share keys, values and mask, so one call serves them all: a stream is just more queries of a KV head.
    """
    if len(q) == 0:
        return q
    q = q.unflatten(3, (sources[0].k.size(2), -1))  # (S, B, T, n_kv_head, group, head_dim)
    if backend == "sdpa" or span.starts is None:
        return fastest_way(q, sources)(q, sources, span).flatten(3, 4)
    q = q.movedim(0, 3)  # (B, T, n_kv_head, S, group, head_dim)
    keys, values = [s.k.flatten(0, 1) for s in sources], [s.v.flatten(0, 1) for s in sources]
    packed = q.flatten(2, 4).flatten(0, 1)  # (B * T, heads, head_dim)
    out, _ = flash(packed, keys, values, [s.window for s in sources], span.starts, q.size(1), backend)
    return out.view(q.shape).movedim(3, 0).flatten(3, 4)


def fastest_way(q: Tensor, sources: list[Keys]) -> partial[Tensor]:
    """To attend without FlashAttention. On a CPU, SDPA is slow for short windows and for a backward pass in bf16."""
    (k, _, window, at), length, bf16 = sources[0], q.size(2), q.dtype == torch.bfloat16
    if not q.is_cpu:
        return partial(masked_attention, size=512, attend=fused_attention)
    if len(sources) == 1 and at is None and k.size(1) == length and length % BAND == 0:  # no cache
        if window <= min(256, length // 2):  # bands keep their scores, so their reach must be short
            return partial(banded_attention, band=math.gcd(length, BAND if window <= 128 else 2 * BAND))
        if bf16 and length <= 256:
            return partial(banded_attention, band=length)
    if bf16 and q.requires_grad and length <= 1024:  # more blocks than that would compile slowly
        return partial(masked_attention, size=256, attend=partial(checkpoint, explicit_attention, use_reentrant=False))
    if q.dtype == torch.float32 and length > 1 and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        large_heads = length >= 192 and q.size(-1) >= 64 and len(q) * q.size(-2) > 1
        if X86 and AVX512 and large_heads and min(window, k.size(1)) >= 512:  # a long prompt
            return partial(masked_attention, size=256, attend=one_dnn_attention)
        return partial(masked_attention, size=64, attend=grouped_attention)
    return partial(masked_attention, size=128, attend=fused_attention)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as what to add to the scores."""
    bias = torch.where(mask, 0.0, -torch.inf).to(dtype).contiguous()
    return bias.as_strided(bias.shape, bias.stride())  # so that the compiler makes it once, not in each loop


def can_read(position: Tensor, document_start: Tensor, window: int, key_position: Tensor) -> Tensor:
    oldest = torch.maximum(document_start, position - window + 1)
    return (key_position.int() >= oldest.int()) & (key_position.int() <= position.int())  # 32 bits are quicker


def reach(source: Keys, span: Span, start: int, stop: int) -> slice:
    """The keys that queries `start` to `stop` may reach."""
    if source.position is not None:
        return slice(None)
    earlier = source.k.size(1) - span.position.size(0)
    return slice(max(0, earlier + start - source.window + 1), earlier + stop)


def reachable(sources: list[Keys], span: Span, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The keys and values in reach, of every source end to end, for one softmax."""
    near = [reach(source, span, start, stop) for source in sources]
    keys = [source.k[:, some] for source, some in zip(sources, near, strict=True)]
    values = [source.v[:, some] for source, some in zip(sources, near, strict=True)]
    return end_to_end(keys), end_to_end(values)


def end_to_end(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    # With the heads flattened, since torch 2.11 cannot compile this in four dimensions for a cache of any length.
    return torch.cat([part.flatten(2) for part in parts], dim=1).unflatten(2, parts[0].shape[2:])


def visible(sources: list[Keys], span: Span, start: int, stop: int) -> Tensor:
    """Which of the `reachable` keys each query reads, (B, queries, keys)."""
    position, first, masks = span.position[start:stop, None], span.document_start[:, start:stop, None], []
    for source in sources:
        at = source.position
        if at is None:
            at, earlier = span.position, source.k.size(1) - len(span.position)
            if earlier:
                at = torch.cat([at[0] + torch.arange(-earlier, 0, device=at.device), at])
        masks.append(can_read(position, first, source.window, at[reach(source, span, start, stop)]))
    return masks[0] if len(masks) == 1 else torch.cat(masks, dim=2)


def shared_bias(sources: list[Keys], span: Span, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """`visible` as a bias, (B, 1, queries, keys). Uncompiled, making it in each layer is a sixth of the attention."""
    if span.masks is None or torch.compiler.is_compiling():
        return as_bias(visible(sources, span, start, stop)[:, None], dtype)
    layouts = [(source.k.size(1), source.window, source.position) for source in sources]
    key = span.position, span.document_start, start, stop, dtype, *layouts  # as a key, a tensor equals only itself
    if key not in span.masks:
        span.masks[key] = shared_bias(sources, span._replace(masks=None), start, stop, dtype)
    return span.masks[key]


def masked_attention(q: Tensor, sources: list[Keys], span: Span, size: int, attend: Callable[..., Tensor]) -> Tensor:
    """`size` queries at a time, under a mask, so that keys out of their reach cost nothing."""
    outputs, stop = [], 0
    for block in q.split(size, dim=2):
        start, stop = stop, stop + block.size(2)
        k, v = reachable(sources, span, start, stop)
        bias = shared_bias(sources, span, start, stop, q.dtype)
        rows = block.permute(1, 3, 0, 4, 2, 5)  # (B, n_kv_head, S, group, block, head_dim)
        out = attend(rows, k.transpose(1, 2), v.transpose(1, 2), bias)
        outputs.append(out.permute(2, 0, 4, 1, 3, 5))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)


def fused_attention(rows: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """A KV head's queries go in end to end, as one head's, so that its keys are read once for them all."""
    mask = bias.repeat(1, 1, rows.size(2) * rows.size(3), 1)
    # Left to itself Hopper takes cuDNN, which builds a plan for each new shape.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if rows.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(rows.flatten(2, 4), k, v, mask).unflatten(2, rows.shape[2:5])


def grouped_attention(rows: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """The same with the heads kept apart, which spares a prompt the copies of its queries and its mask."""
    return F.scaled_dot_product_attention(rows.flatten(1, 3), k, v, bias, enable_gqa=True).view(rows.shape)


def explicit_attention(rows: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """The same as two matmuls and a softmax."""
    scores = Scores.apply(rows.flatten(-4, -2), k).unflatten(-2, (-1, bias.size(-2))) * rows.size(-1) ** -0.5
    weights = (scores + bias.unsqueeze(-3)).softmax(dim=-1)
    return (weights.to(v.dtype).flatten(-3, -2) @ v).view(rows.shape)


def one_dnn_attention(rows: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """The same a head at a time, without gradients. SDPA multiplies with MKL, which leaves AMD's AVX-512 unused."""
    heads = []
    for b, h in product(range(k.size(0)), range(k.size(1))):
        scores = one_dnn(rows[b, h].contiguous(), k[b, h] * k.size(-1) ** -0.5).add_(bias[b])
        heads.append(one_dnn(torch.softmax(scores, dim=-1, out=scores), v[b, h].contiguous().T))
    return torch.stack(heads).view(rows.shape)


@torch.library.custom_op(f"{OPS}::product_of_bf16", mutates_args=())
def product_of_bf16(q: Tensor, k: Tensor) -> Tensor:
    """q @ k.T of fp32 tensors that hold bf16 values. Told so, torch takes oneDNN, at twice MKL's rate on AMD."""
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        return q @ k.mT
    finally:
        setting.fp32_precision = before


product_of_bf16.register_fake(lambda q, k: q @ k.mT)


class Scores(torch.autograd.Function):
    """q @ k.T in fp32, since the softmax magnifies a score's rounding. Its gradients need no more bits than q has."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> Tensor:
        ctx.save_for_backward(q, k)
        if q.dtype == torch.bfloat16:
            return product_of_bf16(q.float(), k.float())
        exact = torch.promote_types(q.dtype, torch.float32)
        return q.to(exact) @ k.to(exact).mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k = ctx.saved_tensors
        grad = grad.to(q.dtype)
        return grad @ k, grad.mT @ q


def banded_attention(q: Tensor, sources: list[Keys], span: Span, band: int) -> Tensor:
    """All blocks of `band` queries in one batched matmul, each with the keys of its window."""
    k, v, window, _ = sources[0]
    count = q.size(2) // band
    back = min(count - 1, math.ceil((window - 1) / band))

    def with_earlier(x: Tensor, padding: int = 0) -> Tensor:  # from (..., T, d) to (..., count, keys, d)
        blocks = F.pad(x, (0, 0, back * band, 0), value=padding).unflatten(-2, (-1, band))
        return torch.cat([blocks[..., i : i + count, :, :] for i in range(back + 1)], dim=-2)

    position, first = span.position.view(count, band, 1), span.document_start.reshape(-1, 1, count, band, 1)
    bias = as_bias(can_read(position, first, window, with_earlier(span.position[:, None], -1).mT), torch.float32)
    rows = q.unflatten(2, (count, band)).permute(1, 4, 2, 0, 5, 3, 6)  # (B, n_kv_head, count, S, group, band, head_dim)
    k, v = with_earlier(k.transpose(1, 2)), with_earlier(v.transpose(1, 2))
    return explicit_attention(rows, k, v, bias).permute(3, 0, 2, 5, 1, 4, 6).flatten(2, 3)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in the activations' dtype, whatever the master weight's."""
    weight = weight.to(x.dtype)
    if not (X86 and x.is_cpu and x.dtype == torch.float32 and weight.numel() >= 2**14) or torch.compiler.is_compiling():
        return F.linear(x, weight)
    (size, width), rows = weight.shape, x.numel() // weight.size(1)
    if 0 < rows <= 4 and size % 2 == 0 and not torch.is_grad_enabled():
        # A decode step. On AMD processors MKL's own way takes twice as long, and twice that for two streams.
        halves = torch.bmm(weight.reshape(2, -1, width), x.reshape(rows, width).T.expand(2, -1, -1))
        return halves.view(size, rows).T.contiguous().view(*x.shape[:-1], size)
    # MKL leaves AMD's AVX-512 unused, and is slow for few rows.
    if not rows or (rows >= 64 and not AVX512):
        return F.linear(x, weight)
    return OneDnnLinear.apply(x, weight) if torch.is_grad_enabled() else one_dnn(x, weight)


def one_dnn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return one_dnn(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        return one_dnn(grad, weight.T), grad.reshape(-1, len(weight)).T @ x.reshape(-1, x.size(-1))


def in_chunks(predictions: Tensor, targets: Tensor, vocab_size: int) -> Iterable[tuple[Tensor, Tensor]]:
    """So that the whole logits never exist. A GPU wants few, large matmuls, and a CPU wants to stay in its cache."""
    logits_at_once = 2**21 if predictions.is_cpu else 2**29
    fewest = max(256, 2 * predictions.size(-1))  # or adding up the head's gradients would cost more than the logits
    rows = 2 ** (max(fewest, logits_at_once // vocab_size).bit_length() - 1)
    return zip(predictions.detach().flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)


@torch.no_grad()
def chunked_losses(losses: Losses, predictions: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    return torch.cat([losses(*chunk) for chunk in in_chunks(predictions, targets, vocab_size)]).view(targets.shape)


def loss_and_gradients(losses: Losses, chunk: Tensor, targets: Tensor, parameters: Sequence[Tensor]) -> Any:
    """Compiled as one graph, this finds the loss and the logits' gradient in one kernel."""
    loss = losses(chunk, targets).sum()
    return loss.detach(), *torch.autograd.grad(loss, [chunk, *parameters], allow_unused=True)


def chunked_mean(
    losses: Losses, predictions: Tensor, targets: Tensor, parameters: Iterable[Tensor], vocab_size: int,
    differentiate: Callable[..., Any] = loss_and_gradients,
) -> Tensor:  # fmt: skip
    """The mean of `losses` over the targets that are not -1. Any of `parameters` that it uses gets its gradient."""
    if torch.is_grad_enabled():
        trained = [p for p in parameters if p.requires_grad]
        total = ChunkedSum.apply(partial(differentiate, losses), vocab_size, targets, predictions, *trained)
    else:
        total = chunked_losses(losses, predictions, targets, vocab_size).sum()
    return total / (targets >= 0).sum().clamp(min=1)


@contextmanager
def fresh_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    before = [p.grad for p in parameters]
    try:
        for p in parameters:
            p.grad = None
        yield
    finally:
        for p, grad in zip(parameters, before, strict=True):
            p.grad = grad


class ChunkedSum(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand. Nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, of_chunk: Any, vocab_size: int, targets: Tensor, predictions: Tensor, *parameters: Tensor
    ) -> Tensor:
        total, d_chunks = predictions.new_zeros((), dtype=torch.float32), []
        with fresh_gradients(parameters):  # a matmul leaf may add to .grad by itself
            for chunk, chunk_targets in in_chunks(predictions, targets, vocab_size):
                with torch.enable_grad():
                    loss, d_chunk, *grads = of_chunk(chunk.requires_grad_(), chunk_targets, parameters)
                total += loss
                d_chunks.append(d_chunk)
                for p, grad in zip(parameters, grads, strict=True):
                    if grad is not None:  # it is copied, since autograd may hand two parameters the same tensor
                        p.grad = grad.clone() if p.grad is None else p.grad.add_(grad)
            ctx.save_for_backward(torch.cat(d_chunks).view(predictions.shape), *(p.grad for p in parameters))
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        grads = (None if grad is None else grad * scale for grad in ctx.saved_tensors)
        return None, None, None, *grads
