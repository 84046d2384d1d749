"""Attention back ends and low precisions are chosen by running them against a plain reference."""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nanopause.devices.batches import documents
from nanopause.devices.device import device_name
from nanopause.devices.gradients import tickets
from nanopause.devices.precisions import Plain, matmul_in
from nanopause.devices.ranks import gather
from nanopause.errors import UserError, first_line, say
from nanopause.flash import FLASH
from nanopause.model import Config
from nanopause.train_kernels import Keys, Span, attention

LOW_PRECISIONS = {"fp8": (8, 9), "mxfp8": (10, 0)}  # and the compute capability that each needs
ATTENTION_TOLERANCE = 0.02  # relative errors: bf16 rounding gives under 0.01
MATMUL_TOLERANCE = 0.1  # fp8 rounding gives 0.04 to 0.06


def relative_error(found: Tensor, expected: Tensor) -> float:
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def worst_error(
    function: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    shapes: list[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """The largest relative error of `function`'s output and gradients, against `reference` in fp32."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    with torch.enable_grad():
        outputs = function(*inputs), reference(*(x.float() for x in inputs))
    grad = torch.randn(outputs[0].shape, generator=generator).to(device, dtype)
    found, expected = ([out, *torch.autograd.grad(out, inputs, grad.to(out))] for out in outputs)
    return max(map(relative_error, found, expected))


def plain_attention(q: Tensor, sources: list[Keys], span: Span) -> Tensor:
    """The definition, which shares no kernel with any back end."""
    group = q.size(3) // sources[0].k.size(2)
    k = torch.cat([source.k for source in sources], dim=1).repeat_interleave(group, dim=2)
    v = torch.cat([source.v for source in sources], dim=1).repeat_interleave(group, dim=2)
    distance = span.position[:, None] - span.position
    earlier = (distance >= 0) & (span.document_start[:, :, None] == span.document_start[:, None])
    visible = torch.cat([earlier & (distance < source.window) for source in sources], dim=2)
    scores = torch.einsum("sbihd,bjhd->sbhij", q, k) * q.size(4) ** -0.5
    return torch.einsum("sbhij,bjhd->sbihd", scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1), v)


def attention_error(backend: str, config: Config, device: torch.device, dtype: torch.dtype) -> float:
    """A back end at the model's head shape, in each case for which FlashAttention has another kernel."""
    length = 384
    few, many = torch.zeros(2, 2, length, dtype=torch.bool)
    few[0, [5, 6, 300]] = True
    many[:, ::2] = True  # over 256 documents
    # One stream and two; a full layer, and a window so short that one key too many or too few shows.
    cases = [(opens, streams, [window]) for opens in (few, many) for streams in (1, 2) for window in (length, 7)]
    if config.pause_window:
        cases.append((few, 1, [length, 3]))

    def run(attend: Callable[..., Tensor], span: Span, windows: list[int], q: Tensor, *kv: Tensor) -> Tensor:
        return attend(q, [Keys(kv[2 * i], kv[2 * i + 1], window) for i, window in enumerate(windows)], span)

    errors = []
    for opens, streams, windows in cases:
        span = documents(opens, device)
        shapes: list[tuple[int, ...]] = [(streams, 2, length, config.n_head, config.head_dim)]
        shapes += [(2, length, config.n_kv_head, config.head_dim)] * 2 * len(windows)
        candidate = partial(run, partial(attention, backend=backend), span, windows)
        errors.append(worst_error(candidate, partial(run, plain_attention, span, windows), shapes, device, dtype))
    return max(errors)


def matmul_error(matmul: Plain, device: torch.device) -> float:
    return worst_error(matmul, F.linear, [(256, 384), (512, 384)], device, torch.bfloat16)


@torch.enable_grad()
def accumulation_error(matmul: Plain, device: torch.device) -> float:
    """Of the product with a step's copies, and of the gradients after two micro-batches."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 384, generator=generator).to(device).requires_grad_() for rows in (256, 512))
    product = F.linear(x, weight)
    expected = [product, *torch.autograd.grad(2 * product.square().sum(), (x, weight))]
    with tickets([weight]) as (ticket,):
        for _ in range(2):
            found = matmul.from_copies(x.bfloat16(), weight, ticket, *matmul.copies(weight.detach()))
            found.float().square().sum().backward()
    return max(map(relative_error, (found, x.grad, weight.grad), expected))  # type: ignore[arg-type]


def failure(measure: Callable[[], float], tolerance: float) -> str | None:
    """Why a kernel cannot be used here, or None if it can. Importing is no proof: some fail only at launch."""
    try:
        error = measure()
    except Exception as problem:
        return first_line(problem)[:200]
    return None if error <= tolerance else f"it is off by {error:.1%} from the reference"


def choose_attention(name: str, config: Config, device: torch.device, dtype: torch.dtype) -> str:
    """The back end that was asked for, or the fastest that is right on every rank."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # or each process compiles FA4 again
    passed_over = ""
    for backend in [backend for backend in FLASH if name in ("auto", backend)]:
        reason = failure(partial(attention_error, backend, config, device, dtype), ATTENTION_TOLERANCE)
        reasons = [reason for reason in gather(reason) if reason]
        if not reasons:
            say(f"attention: {backend}, which matches the reference{passed_over}")
            return backend
        reason = reasons[0] if device.type == "cuda" and dtype == torch.bfloat16 else "it needs a CUDA GPU and bf16"
        if name != "auto":
            raise UserError(f"attention={name} does not work here ({reason}): use --attention=auto")
        passed_over += f"; not {backend} ({reason})"
    say(f"attention: sdpa{passed_over}")
    return "sdpa"


def choose_matmul(precision: str, config: Config, device: torch.device) -> Plain:
    if precision not in LOW_PRECISIONS:
        return Plain()
    on_gpu = device.type == "cuda"
    capability = torch.cuda.get_device_capability(device) if on_gpu else (0, 0)
    instead = "fp8" if precision == "mxfp8" and capability >= LOW_PRECISIONS["fp8"] else "bf16"
    if device.type != "cpu" and capability < LOW_PRECISIONS[precision]:
        raise UserError(f"{device_name(device)} has no {precision}: use --precision={instead}")
    sizes = (config.d_model, config.d_ffn, config.n_head * config.head_dim, config.n_kv_head * config.head_dim)
    if any(size % 32 for size in (*sizes, config.seq_len)):
        raise UserError(f"{precision} needs seq_len and the widths {sizes} to divide by 32: use --precision=bf16")
    matmul = matmul_in(precision, emulate=not on_gpu)
    if reason := failure(partial(matmul_error, matmul, device), MATMUL_TOLERANCE):
        raise UserError(f"{precision} does not work here ({reason}): use --precision={instead}")
    say(f"precision: {precision}, which passed its check" + ("" if on_gpu else " (emulated, so slow)"))
    return matmul


def can_fix_weights(matmul: Plain, device: torch.device) -> bool:
    if reason := failure(partial(accumulation_error, matmul, device), MATMUL_TOLERANCE):
        say(f"weights are cast for each micro-batch, since adding gradients in place does not work here ({reason})")
    return not reason
