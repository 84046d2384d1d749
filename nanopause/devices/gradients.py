"""Adding to a weight's `.grad` from inside a backward pass, compiled or not.

Autograd would write each micro-batch's gradient out, cast it to fp32 and then add it. A weight is known here by a
ticket, since a compiled graph cannot be handed `.grad` itself: DDP moves it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

WEIGHTS: list[Tensor] = []


@contextmanager
def tickets(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    first = len(WEIGHTS)
    WEIGHTS.extend(weights)
    try:
        yield [torch.tensor([number], device="cpu") for number in range(first, len(WEIGHTS))]
    finally:
        del WEIGHTS[first:]


def gradient_of(ticket: Tensor) -> Tensor:
    weight = WEIGHTS[int(ticket)]
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


@torch.library.custom_op("nanopause::add_gradient", mutates_args=())
def add_gradient(ticket: Tensor, gradient: Tensor) -> None:
    """`gradient` may have more rows than the weight, which are padding."""
    total = gradient_of(ticket)
    total += gradient[: len(total)]


@torch.library.custom_op("nanopause::addmm_gradient", mutates_args=())
def addmm_gradient(ticket: Tensor, a: Tensor, b: Tensor) -> None:
    """add_gradient(ticket, a @ b), which cuBLAS does as it multiplies."""
    total = gradient_of(ticket)
    rows = len(total) // 32 * 32 if total.is_cuda else 0  # its fast kernels want round sizes
    if rows:
        torch.addmm(total[:rows], a[:rows], b, out_dtype=total.dtype, out=total[:rows])
    if rows < len(total):
        total[rows:] += (a[rows:] @ b)[: len(total) - rows]


for op in (add_gradient, addmm_gradient):
    op.register_fake(lambda *_: None)
    op.register_effect(torch.library.EffectType.ORDERED)  # or the compiler would drop it, or merge two calls


class StandIn(torch.autograd.Function):
    """A weight's copy, whose gradient is added to the weight's."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ticket: Tensor, copy: Tensor) -> Tensor:
        ctx.save_for_backward(ticket)
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        add_gradient(*ctx.saved_tensors, gradient)
        return None, None, None
