"""What depends on the device in training: attention, low-precision matmuls and the loss.

Do not call this file kernels.py: transformers imports a package of that name, which it would hide.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from nanopause.errors import require

Matmul = Callable[[Tensor, Tensor], Tensor]
X86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()

# ---------------------------------------------------------------------------------------------------- attention


class Span(NamedTuple):
    """Where a batch's tokens stand."""

    position: Tensor  # (T,)
    first: Tensor  # (B, T): the position at which each token's document starts
    starts: Tensor | None = None  # (documents + 1,): their offsets in the flattened batch, for the flash back ends


class Keys(NamedTuple):
    """Keys and values. A query reads those of its own document that lie 0 to `window` - 1 positions back."""

    k: Tensor  # (B, length, n_kv_head, head_dim)
    v: Tensor
    window: int
    position: Tensor | None = None  # (length,); None when they belong to the queries' own tokens


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def documents(opens: Tensor, device: torch.device) -> Span:
    """The documents of packed rows, from a mask of their first tokens. It counts them, so give it on the host."""
    position = torch.arange(opens.size(1))
    opens = opens | (position == 0)
    first = (position * opens).cummax(dim=1).values
    starts = F.pad(opens.flatten().nonzero()[:, 0], (0, 1), value=opens.numel()).int()
    span = Span(*(to_device(tensor, device) for tensor in (position, first, starts)))
    torch._dynamo.maybe_mark_dynamic(span.starts, 0)  # one graph serves any number of documents
    return span


Batch = tuple[Tensor, Tensor, Span]  # inputs, targets and the inputs' documents


def as_batch(inputs: Tensor, targets: Tensor, opens: Tensor, device: torch.device) -> Batch:
    return to_device(inputs, device), to_device(targets, device), documents(opens, device)


def attention(q: Tensor, sources: list[Keys], span: Span, backend: str = "sdpa") -> Tensor:
    """Causal attention with one softmax over all `sources`. q is (B, T, n_kv_head, queries a KV head, head_dim)."""
    if backend == "sdpa" or span.starts is None:
        return masked_attention(q, sources, span)
    keys, values = [s.k.flatten(0, 1) for s in sources], [s.v.flatten(0, 1) for s in sources]
    packed = q.flatten(2, 3).flatten(0, 1)  # (B * T, heads, head_dim)
    out, _ = flash(packed, keys, values, [s.window for s in sources], span.starts, q.size(1), backend)
    return out.view(q.shape)


def masked_attention(q: Tensor, sources: list[Keys], span: Span) -> Tensor:
    """SDPA under a mask, a block of queries at a time, so that keys out of the block's reach cost nothing."""
    outputs, stop = [], 0
    for block in q.split(128 if q.is_cpu else 512, dim=1):
        start, stop = stop, stop + block.size(1)
        position, first = span.position[start:stop, None], span.first[:, start:stop, None]
        parts = []
        for k, v, window, at in sources:
            if at is None:
                reach = slice(max(0, start - window + 1), stop)
                k, v, at = k[:, reach], v[:, reach], span.position[reach]
            parts.append((k, v, ((at <= position) & (at > position - window) & (at >= first)).mT))
        k, v, visible = parts[0] if len(parts) == 1 else (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
        # A KV head's queries go in as extra rows. Every SDPA kernel takes that, and reads the keys once for them all.
        rows = block.permute(0, 2, 3, 1, 4)  # (B, n_kv_head, group, block, head_dim)
        mask = visible.mT.repeat(1, rows.size(2), 1)[:, None]
        out = F.scaled_dot_product_attention(rows.flatten(2, 3), k.transpose(1, 2), v.transpose(1, 2), mask)
        outputs.append(out.unflatten(2, rows.shape[2:4]).permute(0, 3, 1, 2, 4))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def fa4_arguments(starts: Tensor, length: int, window: int) -> dict[str, Any]:
    packing = dict(cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=length, max_seqlen_k=length, causal=True)
    return packing | (dict(window_size_left=window - 1, window_size_right=0) if window < length else {})


def fa4_forward(q: Tensor, k: Tensor, v: Tensor, *mask: Any) -> Any:
    fa4 = require("flash_attn.cute.interface", "flash")
    return fa4._flash_attn_fwd(q, k, v, return_lse=True, **fa4_arguments(*mask))[:2]


def fa4_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *mask: Any) -> Any:
    fa4 = require("flash_attn.cute.interface", "flash")
    return fa4._flash_attn_bwd(q, k, v, out, grad, lse, **fa4_arguments(*mask))


GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def varlen_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, length: int, window: int) -> Any:
    sides = (window - 1 if window < length else -1, 0)
    return varlen_attn(q, k, v, starts, starts, length, length, window_size=sides, return_aux=AuxRequest(True), **GQA)


def varlen_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, length: int, window: int
) -> Any:
    left = window - 1 if window < length else -1
    no_dropout = torch.empty(2, dtype=torch.uint64, device=q.device), torch.empty(0, device=q.device)
    return torch.ops.aten._flash_attention_backward(  # varlen_attn's own backward, which takes `out` and `lse`
        *(grad, q, k, v, out, lse, starts, starts, length, length, 0.0, left < 0, *no_dropout),
        window_size_left=left,
        window_size_right=0,
    )


FLASH: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {  # fastest first
    "fa4": (fa4_forward, fa4_backward),
    "varlen": (varlen_forward, varlen_backward),
}
OPS = re.sub(r"\W", "_", f"nanopause_{__name__}")  # an exported model brings its own copy of this file


@torch.library.custom_op(f"{OPS}::flash", mutates_args=())
def flash(
    q: Tensor, keys: list[Tensor], values: list[Tensor], windows: list[int], starts: Tensor, length: int, backend: str
) -> tuple[Tensor, Tensor]:
    """One FlashAttention call a source, merged into one softmax. Returns the output and its log-sum-exp."""
    (out, lse), *others = (
        FLASH[backend][0](q.contiguous(), k.contiguous(), v.contiguous(), starts, length, window)
        for k, v, window in zip(keys, values, windows, strict=True)
    )
    for other, other_lse in others:
        out = out.lerp(other, (other_lse - lse).sigmoid().T[..., None].to(out.dtype))
        lse = torch.logaddexp(lse, other_lse)
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op(f"{OPS}::flash_backward", mutates_args=())
def flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    starts: Tensor, length: int, window: int, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    tensors = (tensor.contiguous() for tensor in (grad, q, k, v, out, lse))
    dq, dk, dv = FLASH[backend][1](*tensors, starts, length, window)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


def save_flash(ctx: Any, inputs: Any, output: Any) -> None:
    q, keys, values, ctx.windows, starts, ctx.length, ctx.backend = inputs
    ctx.save_for_backward(q, *output, starts, *keys, *values)
    ctx.mark_non_differentiable(output[1])


def flash_gradients(ctx: Any, grad: Tensor, _: Tensor) -> Any:
    # Given the merged output and log-sum-exp, each source's backward pass yields its exact share of the joint
    # softmax's gradient. So nothing is differentiated through the log-sum-exp, whose gradient varlen_attn drops.
    q, out, lse, starts, *kv = ctx.saved_tensors
    shares = [
        flash_backward(grad, q, k, v, out, lse, starts, ctx.length, window, ctx.backend)
        for k, v, window in zip(kv, kv[len(ctx.windows) :], ctx.windows, strict=False)
    ]
    dq, dk, dv = zip(*shares, strict=True)
    return sum(dq[1:], dq[0]), list(dk), list(dv), None, None, None, None


flash.register_autograd(flash_gradients, setup_context=save_flash)
flash.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.size(1), q.size(0), dtype=torch.float32)))
flash_backward.register_fake(lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))

# ---------------------------------------------------------------------------------------------------- matmuls


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in the activations' dtype, whatever the master weight's."""
    weight = weight.to(x.dtype)
    if not (X86 and x.is_cpu and x.dtype == torch.float32 and weight.numel() >= 2**14) or torch.compiler.is_compiling():
        return F.linear(x, weight)
    # F.linear would go to MKL, which on AMD processors is two to three times slower than either of these.
    if torch.is_grad_enabled():
        return OneDnnLinear.apply(x, weight)
    rows = x.reshape(-1, x.size(-1))
    if len(rows) <= 4 and len(weight) % 2 == 0:  # a decode step, in which this way two streams cost what one does
        halves = torch.bmm(weight.unflatten(0, (2, -1)), rows.T.expand(2, -1, -1))
        return halves.flatten(0, 1).T.contiguous().view(*x.shape[:-1], len(weight))
    return one_dnn(x, weight)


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


def low_precision_linear(precision: str, emulate: bool) -> Matmul:
    """`linear` with its three training matmuls in tensorwise fp8 or in mxfp8. Evaluation stays in bf16."""
    if precision == "fp8":
        float8 = require("torchao.float8.float8_linear", "fp8")
        layer = float8.Float8Linear(16, 16, device="meta", config=float8.Float8LinearConfig(emulate=emulate))
        function, recipe = float8.matmul_with_hp_or_float8_args, (layer.linear_mm_config, layer.config)

        def quantised(x: Tensor, weight: Tensor) -> Tensor:
            return function.apply(x, weight.T, *recipe)
    else:
        mx = require("torchao.prototype.moe_training.mxfp8_linear", "fp8")
        scaled_mm = mx._to_mxfp8_then_scaled_mm
        recipe = (mx.KernelPreference.EMULATED if emulate else mx.KernelPreference.AUTO, mx.ScaleCalculationMode.RCEIL)

        def quantised(x: Tensor, weight: Tensor) -> Tensor:
            return scaled_mm(x.contiguous(), weight, *recipe)

    def matmul(x: Tensor, weight: Tensor) -> Tensor:
        return quantised(x, weight.to(x.dtype)) if torch.is_grad_enabled() else linear(x, weight)

    return matmul


# ---------------------------------------------------------------------------------------------------- the loss


class HeadLoss(nn.Module):
    """The output head and its cross-entropy, a chunk of tokens at a time, so that the whole logits never exist."""

    def __init__(self) -> None:
        super().__init__()
        self.matmul: Matmul = linear

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
        """The loss of each token in one chunk. Rows of `weight` past `vocab_size` are padding."""
        logits = self.matmul(hidden, weight).float()
        if vocab_size < len(weight):
            logits = logits.masked_fill(torch.arange(len(weight), device=logits.device) >= vocab_size, -torch.inf)
        return F.cross_entropy(logits, targets, reduction="none", ignore_index=-1)

    def each(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """Every token's loss, without gradients. A target of -1 scores 0."""
        padded, chunks = in_chunks(hidden, weight, targets)
        return torch.cat([self(h, padded, t, len(weight)) for h, t in chunks]).view(targets.shape)

    def mean(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return MeanLoss.apply(hidden, weight, targets, self)


def in_chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The head's weight, padded to a size that tensor cores like, and (hidden, targets) pairs."""
    padded = weight.detach().to(hidden.dtype)
    if len(weight) % 128:
        padded = F.pad(padded, (0, 0, 0, -len(weight) % 128))
    logits_at_once = 2**29 if hidden.is_cuda else 2**21  # a GPU wants few, large matmuls; a CPU wants to stay in cache
    rows = 2 ** max(8, (logits_at_once // len(padded)).bit_length() - 1)
    return padded, list(zip(hidden.detach().flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True))


class MeanLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand. Nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: HeadLoss) -> Tensor:
        padded, chunks = in_chunks(hidden, weight, targets)
        total, d_hidden, d_weight = hidden.new_zeros((), dtype=torch.float32), [], torch.zeros_like(weight)
        for h, t in chunks:
            with torch.enable_grad():
                loss = head(h.requires_grad_(), padded.requires_grad_(), t, len(weight)).sum()
            dh, dw = torch.autograd.grad(loss, (h, padded))
            total += loss
            d_hidden.append(dh)
            d_weight += dw[: len(weight)]
        ctx.count = targets.numel()
        ctx.save_for_backward(torch.cat(d_hidden).view(hidden.shape), d_weight)
        return total / ctx.count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        d_hidden, d_weight = ctx.saved_tensors
        scale = grad / ctx.count
        return (d_hidden.float() * scale).to(d_hidden.dtype), d_weight * scale, None, None
