"""Leaves for a decode step, whose few rows make its time the reading of weights and cache. Each reads them once."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanopause.devices.fusion import stored
from nanopause.train_kernels import AVX512, Keys, Matmul, Span, as_bias, linear, reachable, visible

REGISTERS = 24 if AVX512 else 12  # a CPU's vector registers that can hold sums: three quarters of them
PANEL = 32 if AVX512 else 16  # two vectors
SUMS = 8  # that a product makes side by side
Product = Callable[[Tensor], Tensor]  # x @ weight.T, for one weight


def aligned(x: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS has its fast kernels only for sizes that divide by 8, so a vocabulary's last few ids go apart."""
    spare = len(weight) % 8
    if not spare or len(weight) < 8:
        return linear(x, weight)
    return torch.cat([linear(x, weight[:-spare]), linear(x, weight[-spare:])], dim=-1)


def sums(x: Tensor, parts: list[Tensor], times: Callable[[Tensor, Tensor], Tensor] = torch.mul) -> Tensor:
    """x @ weight.T as several sums of one shape, which the compiler makes in one pass over the weight's parts.

    So two streams cost what one does, and the product joins the kernels around it. Uncompiled, it is slow.
    """
    pieces, cols = len(parts[0]), x.size(-1) // len(parts[0])
    rows = stored(x.reshape(-1, x.size(-1)).float())
    together = next(count for count in range(SUMS // len(parts), 0, -1) if len(rows) % count == 0)
    groups = rows.view(together, -1, pieces, 1, cols, 1).movedim(1, 3)  # (together, pieces, 1, some rows, cols, 1)
    terms = [times(part[:, :, None], some_rows) for some_rows in groups for part in parts]
    results = torch.stack([term.sum(dim=-2) for term in terms]).sum(dim=1)  # (terms, panels, some rows, width)
    return results.unflatten(0, (together, -1)).movedim(3, 1).reshape(*x.shape[:-1], -1)


def in_parts(weight: Tensor, count: int, width: int, pieces: int = 1) -> list[Tensor]:
    """For `sums`: its rows, padded, in `count` parts of (pieces, panels, cols, width).

    A core reads memory faster from several places at once. A panel is `width` rows side by side: with many rows of x
    arithmetic is the limit, and panels as wide as a vector spare the sums across one. With few, narrow panels give the
    threads more to share out.
    """
    cols = weight.size(1)
    padded = F.pad(weight, (0, 0, 0, -len(weight) % (count * width)))
    return list(padded.view(count, -1, width, pieces, cols // pieces).permute(0, 3, 1, 4, 2).contiguous())


def reduced(x: Tensor, weight: Tensor) -> Tensor:
    """For a weight as it is. With up to four rows, a GPU does better with sums than with cuBLAS."""
    if not x.is_cuda:
        return linear(x, weight)
    if x.numel() <= 4 * x.size(-1) and torch.compiler.is_compiling():
        return sums(x, [weight[None, ..., None]]).to(x.dtype)
    return aligned(x, weight)


class Fp16:
    """A copy in 16 bits, multiplied in fp32, for the compiled step."""

    def __init__(self, weight: Tensor, many_rows: bool = False) -> None:
        cols, pieces = weight.size(1), 1
        if cols > 1024 and not many_rows:  # a second stream slows a longer row by a tenth
            pieces = next((n for n in range(math.ceil(cols / 1024), cols // 256) if cols % (32 * n) == 0), 1)
        self.parts, self.size = in_parts(weight.half(), 2, PANEL if many_rows else 1, pieces), len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        return sums(x, self.parts)[..., : self.size].to(x.dtype)


def in_words(part: Tensor) -> Tensor:
    """Values of -127 to 127, with each quarter of the columns as one byte of the words.

    Shifted to a word's top, a byte is its value times 2**24, with the lower bytes as a fraction. Its rounding allows
    for those, so reading it takes no second shift.
    """
    quarters = part.chunk(4, dim=-2)
    words = quarters[0].new_zeros(quarters[0].shape, dtype=torch.int32)
    for place, values in enumerate(quarters):
        fraction = words / 256**place
        words |= ((values - fraction).round().int() & 255) << (8 * place)
    return words.view(torch.float32)  # the compiler's CPU code loads floats eight times as fast


def words_times(words: Tensor, x: Tensor) -> Tensor:
    integers = words.view(torch.int32)
    a, b, c, d = x.chunk(4, dim=-2)
    return (integers << 24) * a + (integers << 16) * b + (integers << 8) * c + integers * d


class Int8:
    """A copy in 8 bits, with a scale for each column and for each row. The activations are not rounded."""

    def __init__(self, weight: Tensor, many_rows: bool = False) -> None:
        weight = weight.float()
        self.columns = weight.square().mean(dim=0).sqrt().clamp(min=1e-12)  # so that no column sets the rows' scales
        weight = weight / self.columns
        steps = weight.abs().amax(dim=1).clamp(min=1e-12) / 127
        self.rows, self.padding = steps / 2**24, (0, -weight.size(1) % 4)
        count, width = (1, 16) if many_rows else (4, 1)
        self.parts = [in_words(part) for part in in_parts(F.pad(weight / steps[:, None], self.padding), count, width)]

    def __call__(self, x: Tensor) -> Tensor:
        product = sums(F.pad(x * self.columns, self.padding), self.parts, words_times)
        return (product[..., : len(self.rows)] * self.rows).to(x.dtype)


def fbgemm_fp16(weight: Tensor) -> Product:
    """A copy in 16 bits for the step that is not compiled."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    product = torch.ops.quantized.linear_dynamic_fp16.default._op  # without a search for fake tensors at each call
    return lambda x: product(x.float(), packed).to(x.dtype)


@cache
def has_fbgemm() -> bool:
    """Arm has none, and torch has deprecated it."""
    try:
        return torch.equal(fbgemm_fp16(torch.eye(32))(torch.eye(32)), torch.eye(32))
    except (AttributeError, RuntimeError):
        return False


def smaller_copy(weight: Tensor, quantize: str | None, compiled: bool, many_rows: bool = False) -> Product | None:
    """The product with a copy of `weight` that is quicker to read, if there can be one."""
    if weight.numel() < 2**12 or len(weight) == 1:
        return None
    if quantize:
        return Int8(weight, many_rows)
    if not 2**-10 < weight.abs().max() <= torch.finfo(torch.float16).max:  # smaller ones would lose their digits
        return None
    if compiled:
        return Fp16(weight, many_rows)
    return fbgemm_fp16(weight) if has_fbgemm() else None


def with_copy(product: Product, original: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """A fork may hand the leaf something that it has made of the weight."""
    return product(x) if weight is original else reduced(x, weight)


class Copies:
    """A model's smaller weights, each made again when the weight has changed, by whatever means."""

    def __init__(self, quantize: str | None) -> None:
        self.quantize = quantize
        self.made: dict[str, tuple[Any, Product | None]] = {}
        self.version = 0

    def leaf(self, name: str, weight: Tensor, compiled: bool, rows: int = 1) -> Matmul:
        many_rows = compiled and weight.is_cpu and rows >= 8
        mixture = torch.arange(1.0, weight.size(1) + 1, device=weight.device).sin().to(weight.dtype)
        signature = compiled, many_rows, linear(mixture[None], weight).float().cpu().numpy().tobytes()
        if name not in self.made or self.made[name][0] != signature:
            self.made[name] = signature, smaller_copy(weight.detach(), self.quantize, compiled, many_rows)
            self.version += 1
        product = self.made[name][1]
        return partial(with_copy, product, weight) if product else reduced


def thin_attention(q: Tensor, sources: list[Keys], span: Span, backend: str = "") -> Tensor:
    """For one position, as a sum for each query of a KV head. The compiler puts them in one pass over the cache.

    The keys go in blocks, which threads can share out and which stay in the nearest cache.
    """
    k, v = reachable(sources, span, 0, 1)
    length, block = k.size(1), 64 if q.is_cpu else 32
    slots = torch.arange((length + block - 1) // block * block, device=q.device).view(-1, block)
    used = slots.clamp(max=length - 1).clamp(min=0)  # which spares a test for indices from the end
    k, v = k.transpose(1, 2)[:, :, used], v.transpose(1, 2)[:, :, used]  # (B, n_kv_head, blocks, block, head_dim)
    bias = as_bias(visible(sources, span, 0, 1)[:, :, used] & (slots < length), torch.float32)
    grouped = q[:, :, 0].unflatten(2, (k.size(1), -1)).movedim(3, 1)  # (S, group, B, n_kv_head, head_dim)
    queries = stored(grouped.float() * q.size(-1) ** -0.5).flatten(0, 1)

    # (B, n_kv_head, blocks, queries, block): a thread keeps its blocks from the keys through to the values.
    scores = torch.stack([(query[:, :, None, None] * k).sum(dim=-1) for query in queries], dim=3) + bias[..., None, :]
    weights = (scores - scores.amax(dim=(2, 4), keepdim=True)).exp()
    # A sum on a CPU walks down one vector's width of the values. With several side by side, it reads memory in order.
    fitting = [count for count in (2, 4) if count * len(queries) <= REGISTERS and v.size(-1) % (16 * count) == 0]
    columns = v.chunk(max(fitting) if fitting and q.is_cpu else 1, dim=-1)
    out = torch.cat([(row[..., None] * some).sum(dim=-2) for row in weights.unbind(3) for some in columns], dim=-1)
    out = out.unflatten(-1, (len(queries), -1)).sum(dim=2) / weights.sum(dim=(2, 4))[..., None]
    return out.movedim(2, 0).reshape(grouped.shape).movedim(1, 3).reshape(q.shape).to(q.dtype)
