"""What the compiler is told, so that a step moves few bytes outside its matmuls."""

from typing import Any

import torch
from torch import Tensor, nn

from nanopause.train_kernels import AVX512

KEEPS_OFFSETS = torch.__version__ >= "2.14"  # 2.11 compiles as_strided wrongly for a view that starts inside a tensor


def fusing_options() -> dict[str, Any]:
    """Arithmetic is free beside memory, so a long expression is computed again rather than written out."""
    from torch._inductor import list_options  # which takes a second

    options: dict[str, Any] = {
        "realize_reads_threshold": 64,
        "realize_acc_reads_threshold": 64,
        "realize_opcount_threshold": 300,
        "triton.mix_order_reduction_max_reads": 12,  # in fp8, a norm's backward pass also reads three scales a row
    }
    if AVX512:  # for Intel, GCC would write a vector in halves, and reading it back whole stalls the processor
        options["cpp.march"] = "native -mprefer-vector-width=512"
    return {name: value for name, value in options.items() if name in list_options()}


def stored(x: Tensor) -> Tensor:
    """x, computed once. Left to itself, the compiler may compute it anew in each loop that reads it."""
    x = x.contiguous()
    if torch.compiler.is_compiling() and not KEEPS_OFFSETS:  # this may cost a copy, and has no gradient
        return torch.ops.prims.inductor_force_stride_order(x, x.stride())
    return x.as_strided(x.shape, x.stride())


class Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = stored(x)
        return torch.ops.prims.inductor_force_stride_order(x, x.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def kept(x: Tensor) -> Tensor:
    """x, written out once. The backward pass reads it, where the compiler would make it again from larger tensors."""
    return Kept.apply(x) if torch.compiler.is_compiling() else x


def keep_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook for a block's second norm. With its input kept, each norm's backward pass is one kernel."""
    return kept(inputs[0]), *inputs[1:]
