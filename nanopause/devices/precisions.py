"""x @ weight.T and its gradients in bf16, fp8 and mxfp8, from an fp32 master weight.

A precision is a matmul leaf for any weight. For one that holds still over several passes, `copies` does the work on the
weight once, and `from_copies` multiplies with those and adds the gradient to the weight's `.grad` by its ticket.
"""

from typing import Any

import torch
from torch import Tensor

from nanopause.devices.fusion import kept, stored
from nanopause.devices.gradients import StandIn, add_gradient, addmm_gradient
from nanopause.errors import require
from nanopause.train_kernels import linear

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1))


class Bf16Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ticket: Tensor, copy: Tensor) -> Tensor:
        ctx.save_for_backward(x, ticket, copy)
        return (x @ copy.T)[:, : len(weight)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, ticket, copy = ctx.saved_tensors
        if spare := len(copy) - grad.size(1):  # unlike F.pad's, this is written by the kernel that makes `grad`
            grad = torch.cat([grad, grad.new_zeros(len(grad), spare)], dim=1)
        addmm_gradient(ticket, grad.T, x)
        return grad @ copy, None, None, None


class Plain:
    """In the activations' dtype."""

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return linear(x, weight)

    def copies(self, weight: Tensor) -> tuple[Tensor, ...]:
        return (weight.bfloat16(),)

    def from_copies(self, x: Tensor, weight: Tensor, ticket: Tensor, *copies: Tensor) -> Tensor:
        return Bf16Product.apply(as_rows(x), weight, ticket, *copies).view(*x.shape[:-1], len(weight))


def by_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x in fp8, and each row's scale. The kernel that makes x finds those; one for all would take a second pass."""
    x = x.float()
    scales = (x.abs().amax(dim=1, keepdim=True) / torch.finfo(dtype).max).clamp(min=1e-30).log2().ceil().exp2()
    return kept((x / scales).to(dtype)), kept(scales)


def transposed(x: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """With one scale, since the rows are to be summed over. The scales are powers of two, so this hardly rounds."""
    largest = scales.amax()
    return kept((x.float() * (scales / largest)).to(x.dtype).T.contiguous()), largest


def fp8_mm(a: Tensor, b: Tensor, scale: Tensor, fast: bool = False) -> Tensor:
    """scale * a @ b.T"""
    return torch._scaled_mm(a, b.T, scale, torch.ones_like(scale), out_dtype=torch.bfloat16, use_fast_accum=fast)


class Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ticket: Tensor | None, w: Tensor, w_t: Tensor, scale: Tensor
    ) -> Tensor:
        rows, x_scales = by_rows(as_rows(x), VALUES)
        ctx.save_for_backward(rows, x_scales, ticket, w_t, scale)
        return (fp8_mm(rows, w, scale, fast=True) * x_scales.bfloat16()).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, x_scales, ticket, w_t, scale = ctx.saved_tensors
        if grad.size(-1) == x.size(-1):  # it may be the residual stream's, which has another reader
            grad = stored(grad)
        rows, grad_scales = by_rows(as_rows(grad), GRADIENTS)
        d_x = (fp8_mm(rows, w_t, scale) * grad_scales.bfloat16()).view(*grad.shape[:-1], -1)
        (grad_t, grad_scale), (x_t, x_scale) = transposed(rows, grad_scales), transposed(x, x_scales)
        d_weight = fp8_mm(grad_t, x_t, grad_scale * x_scale)
        if ticket is None:
            return d_x, d_weight, None, None, None, None
        add_gradient(ticket, d_weight)
        return d_x, None, None, None, None, None


class Fp8(Plain):
    """All three matmuls of training are in fp8. Evaluation stays in bf16."""

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return linear(x, weight)
        return self.from_copies(x, weight, None, *self.copies(weight.detach()))

    def copies(self, weight: Tensor) -> tuple[Tensor, ...]:
        scale = (weight.float().abs().amax() / torch.finfo(VALUES).max).clamp(min=1e-30)
        copy = (weight.float() / scale).to(VALUES).contiguous()
        return copy, copy.T.contiguous(), scale

    def from_copies(self, x: Tensor, weight: Tensor, ticket: Tensor | None, *copies: Tensor) -> Tensor:
        return Fp8Product.apply(x, weight, ticket, *copies)


class Mxfp8(Plain):
    """The same with a scale for every 32 values, by torchao."""

    def __init__(self, emulate: bool) -> None:
        mx = require("torchao.prototype.moe_training.mxfp8_linear", "fp8")
        self.scaled_mm = mx._to_mxfp8_then_scaled_mm
        self.recipe = (
            mx.KernelPreference.EMULATED if emulate else mx.KernelPreference.AUTO,
            mx.ScaleCalculationMode.RCEIL,
        )

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return linear(x, weight)
        return self.scaled_mm(x.contiguous(), weight.to(x.dtype), *self.recipe)

    def from_copies(self, x: Tensor, weight: Tensor, ticket: Tensor, *copies: Tensor) -> Tensor:
        return self(x, StandIn.apply(weight, ticket, *copies))


def matmul_in(precision: str, emulate: bool) -> Plain:
    return Mxfp8(emulate) if precision == "mxfp8" else Fp8() if precision == "fp8" else Plain()
