"""Leaves for a decode step, whose few rows make its time the reading of weights and cache. Each reads them once."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nanopause.train_kernels import Keys, Span, linear, reachable

FEW_ROWS = 4  # up to here a GPU does better with a reduction than with cuBLAS

# FBGEMM's packed weights are objects that the compiler cannot hold, so a tensor stands for each and carries its kernel.
# This is not a torch.library.custom_op, whose wrapper would take as long as a small product does.
LIBRARY = torch.library.Library("nanopause_decode", "DEF")
LIBRARY.define("packed_product(Tensor x, Tensor handle) -> Tensor")
LIBRARY.impl("packed_product", lambda x, handle: handle.kernel(x), "CPU")
LIBRARY.impl("packed_product", lambda x, handle: x.new_empty(*x.shape[:-1], len(handle)), "Meta")
packed_product = torch.ops.nanopause_decode.packed_product.default


def handle_for(kernel: Callable[[Tensor], Tensor], rows: int) -> Tensor:
    handle: Any = torch.empty(rows, 0)
    handle.kernel = kernel
    return handle


def aligned(x: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS has its fast kernels only for sizes that divide by 8, so a vocabulary's last few ids go apart."""
    spare = len(weight) % 8
    if not spare or len(weight) < 8:
        return linear(x, weight)
    return torch.cat([linear(x, weight[:-spare]), linear(x, weight[-spare:])], dim=-1)


def reduced(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T as a sum for each row of x. The compiler puts the sums in one kernel, with whatever follows."""
    rows = x.reshape(-1, x.size(-1))
    if len(rows) > FEW_ROWS or not x.is_cuda or not torch.compiler.is_compiling():
        return aligned(x, weight) if x.is_cuda else linear(x, weight)
    sums = [(weight.float() * row.float()).sum(dim=1) for row in rows]
    return torch.stack(sums).view(*x.shape[:-1], len(weight)).to(x.dtype)


class Fp16:
    """A packed copy in 16 bits, multiplied in fp32."""

    def __init__(self, weight: Tensor) -> None:
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
        product = torch.ops.quantized.linear_dynamic_fp16.default._op  # without the search for fake arguments
        self.handle = handle_for(lambda x: product(x, packed), len(weight))

    def __call__(self, x: Tensor) -> Tensor:
        return packed_product(x.float(), self.handle).to(x.dtype)


class Int8:
    """A copy in 8 bits, with a scale for each column and for each row."""

    def __init__(self, weight: Tensor) -> None:
        weight = weight.float()
        self.columns = weight.square().mean(dim=0).sqrt().clamp(min=1e-12)  # so that no column sets the rows' scales
        weight = weight / self.columns
        self.rows = weight.abs().amax(dim=1).clamp(min=1e-12) / 127
        self.integers = (weight / self.rows[:, None]).round().to(torch.int8)

    def __call__(self, x: Tensor) -> Tensor:
        return (reduced((x * self.columns).to(x.dtype), self.integers) * self.rows).to(x.dtype)


class PackedInt8(Int8):
    """FBGEMM's kernel takes activations of 7 bits, so each row goes in twice: rounded, and as what rounding lost."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # quantized tensors are deprecated, and `works` notices when they go
            packed = torch.ops.quantized.linear_prepack(
                torch._make_per_tensor_quantized_tensor(self.integers, 1, 0), None
            )
        product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default._op
        self.handle = handle_for(lambda x: product(x, 1.0, 64, packed), len(weight))
        del self.integers

    def __call__(self, x: Tensor) -> Tensor:
        scaled = x * self.columns
        step = scaled.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 63
        coarse = (scaled / step).round()
        fine = (scaled / step - coarse) * 126
        products = packed_product(torch.stack([coarse, fine]), self.handle)
        return ((products[0] + products[1] / 126) * step * self.rows).to(x.dtype)


@cache
def works(kind: type) -> bool:
    """Whether this torch and processor have a packed form's kernel."""
    weight = torch.linspace(-1, 1, 64 * 32).view(64, 32)
    try:
        return torch.allclose(kind(weight)(weight[:2]), weight[:2] @ weight.T, rtol=0.02, atol=0.02)
    except (AttributeError, RuntimeError):
        return False


def smaller_copy(weight: Tensor, quantize: str | None) -> Callable[[Tensor], Tensor] | None:
    """The product with a copy of `weight` that is quicker to read, if there can be one."""
    if weight.numel() < 2**12 or len(weight) == 1:
        return None
    if quantize:
        return PackedInt8(weight) if weight.is_cpu and works(PackedInt8) else Int8(weight)
    largest = weight.abs().max()
    fits = 2**-10 < largest <= torch.finfo(torch.float16).max  # smaller ones would lose their digits
    return Fp16(weight) if weight.is_cpu and fits and works(Fp16) else None


def with_copy(product: Callable[[Tensor], Tensor], original: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """A fork may hand the leaf something that it has made of the weight."""
    return product(x) if weight is original else reduced(x, weight)


class Copies:
    """A model's smaller weights, each made again when the weight has changed, by whatever means."""

    def __init__(self, quantize: str | None) -> None:
        self.quantize = quantize
        self.made: dict[str, tuple[Tensor, Any]] = {}
        self.version = 0

    def leaf(self, name: str, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        signature = linear(torch.arange(1.0, weight.size(1) + 1, device=weight.device).sin().to(weight)[None], weight)
        before = self.made.get(name, (None, None))[0]
        if before is None or before.device != signature.device or not torch.equal(before, signature):
            self.made[name] = signature, smaller_copy(weight.detach(), self.quantize)
            self.version += 1
        product = self.made[name][1]
        return partial(with_copy, product, weight) if product else reduced


def thin_attention(q: Tensor, sources: list[Keys], span: Span, backend: str = "") -> Tensor:
    """For one position, as a sum for each query of a KV head. The compiler puts them in one pass over the cache."""
    parts = [reachable(source, span, 0, 1) for source in sources]
    k, v, visible = parts[0]
    for more_k, more_v, more_visible in parts[1:]:
        k, v = torch.cat([k, more_k], dim=1), torch.cat([v, more_v], dim=1)
        visible = torch.cat([visible, more_visible], dim=2)
    k, v = k.transpose(1, 2), v.transpose(1, 2)  # (B, n_kv_head, keys, head_dim)
    grouped = q[:, :, 0].unflatten(2, (k.size(1), -1)).movedim(3, 1)  # (S, group, B, n_kv_head, head_dim)
    queries = torch.stack([query.float() * q.size(-1) ** -0.5 for stream in grouped for query in stream])

    scores = torch.stack([(query[:, :, None] * k).sum(dim=-1) for query in queries])  # (queries, B, n_kv_head, keys)
    scores = scores + torch.where(visible, 0.0, -torch.inf)
    weights = (scores - scores.amax(dim=-1, keepdim=True)).exp()
    out = torch.stack([(row[..., None] * v).sum(dim=-2) for row in weights]) / weights.sum(dim=-1, keepdim=True)
    return out.view(grouped.shape).movedim(1, 3).reshape(q.shape).to(q.dtype)
