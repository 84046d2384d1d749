"""FlashAttention on packed documents, as ops that the compiler and autograd can take. It needs a CUDA GPU."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanopause.errors import require

OPS = re.sub(r"\W", "_", f"nanopause_{__name__}")  # an exported model brings its own copy of this file


def fa4_arguments(starts: Tensor, length: int, window: int) -> dict[str, Any]:
    packing = dict(cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=length, max_seqlen_k=length, causal=True)
    return packing | (dict(window_size_left=window - 1, window_size_right=0) if window < length else {})


def fa4_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, length: int, window: int) -> Any:
    fa4 = require("flash_attn.cute.interface", "flash")
    return fa4._flash_attn_fwd(q, k, v, return_lse=True, **fa4_arguments(starts, length, window))[:2]


def fa4_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, length: int, window: int
) -> Any:
    fa4 = require("flash_attn.cute.interface", "flash")
    return fa4._flash_attn_bwd(q, k, v, out, grad, lse, **fa4_arguments(starts, length, window))


def varlen_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, length: int, window: int) -> Any:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn  # which takes a second, that sampling can do without

    keys: dict[str, Any] = dict(window_size=(window - 1 if window < length else -1, 0), return_aux=AuxRequest(True))
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # from torch 2.13
        keys["enable_gqa"] = True
    return varlen_attn(q, k, v, starts, starts, length, length, **keys)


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
