"""The machine at hand: its device, and which precision and attention back end work on it."""

import os
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanopause.devices.ranks import gather, join_ranks, world_size
from nanopause.errors import UserError, first_line, say
from nanopause.model import GPT, Attention, Config, Linear
from nanopause.train_kernels import FLASH, Keys, Matmul, attention, documents, linear, low_precision_linear

LOW_PRECISIONS = {"fp8": (8, 9), "mxfp8": (10, 0)}  # and the compute capability that each needs
ATTENTION_TOLERANCE = 0.02  # relative errors: bf16 rounding gives under 0.01
MATMUL_TOLERANCE = 0.1  # fp8 rounding gives 0.04 to 0.06

# Dense bf16 TFLOP/s, from the makers' data sheets, by the device's exact name. MFU is against this in every precision.
PEAK_TFLOPS = {
    "NVIDIA B200": 2250,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L40S": 362,
    "NVIDIA GeForce RTX 4090": 165,
}


@dataclass(frozen=True)
class Hardware:
    device: str = "auto"  # cpu, cuda, cuda:1 or mps
    precision: Literal["auto", "fp32", "bf16", "fp8", "mxfp8"] = "auto"  # auto: bf16 on a GPU that has it, else fp32
    attention: Literal["auto", "fa4", "varlen", "sdpa"] = "auto"  # auto: the fastest that passes its check
    compile: bool | None = None  # None: on CUDA only


def open_device(name: str) -> torch.device:
    """This rank's device. Under torchrun it also joins the other ranks."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available() and world_size() == 1, "cpu": True}
    usable = [kind for kind in available if available[kind]]
    kind, _, index = (usable[0] if name == "auto" else name).partition(":")
    if kind not in usable or not (index or "0").isdigit():
        raise UserError(f"device {name} is not available here: use --device={' or '.join(usable)}")
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) + int(index or 0))
        if device.index >= torch.cuda.device_count():
            raise UserError(
                f"there is no {device}: this node has {torch.cuda.device_count()} GPUs, so start fewer ranks"
            )
        torch.cuda.set_device(device)
    join_ranks(device)
    return device


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type}, {torch.get_num_threads()} threads"


def mfu(flops_per_second: float, device: torch.device) -> float | None:
    """The share of one device's peak, or None for a device whose peak is unknown."""
    peak = PEAK_TFLOPS.get(device_name(device))
    return flops_per_second / (peak * 1e12) if peak else None


def environment(device: torch.device) -> dict[str, Any]:
    """The code, versions and hardware, to record with a result."""
    source, commit = Path(__file__).parent, None
    if (source / ".git").exists():
        command = "git describe --always --dirty --abbrev=40"
        commit = subprocess.run(command, shell=True, cwd=source, capture_output=True, text=True).stdout.strip()
    names = ("nanopause", "torch", "triton", "flash-attn-4", "torchao", "transformers", "numpy")
    versions = {name: found.version for name in names for found in metadata.distributions(name=name)}
    machine = dict(python=platform.python_version(), system=platform.platform(), cuda=torch.version.cuda)
    return dict(commit=commit, versions=versions, **machine, device=device_name(device), ranks=world_size())


# ---------------------------------------------------------------------------------------------------- checks


def relative_error(found: Tensor, expected: Tensor) -> float:
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def worst_error(
    function: Callable[..., Tensor], reference: Callable[..., Tensor], shapes: list[tuple[int, ...]], like: Tensor
) -> float:
    """The largest relative error of `function`'s output and gradients, against `reference` in fp32."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(like).requires_grad_() for shape in shapes]
    with torch.enable_grad():
        outputs = function(*inputs), reference(*(x.float() for x in inputs))
    grad = torch.randn(outputs[0].shape, generator=generator).to(like)
    found, expected = ([out, *torch.autograd.grad(out, inputs, grad.to(out))] for out in outputs)
    return max(map(relative_error, found, expected))


def attention_error(backend: str, config: Config, like: Tensor) -> float:
    """A back end against masked SDPA on packed documents, at the model's head shape, with and without a window."""
    tokens = torch.zeros(2, 384, dtype=torch.long)
    tokens[0, [5, 6, 300]] = 1
    span = documents(tokens == 1, like.device)
    head = (*tokens.shape, config.n_kv_head, config.head_dim)
    group = config.n_head // config.n_kv_head

    def run(backend: str, windows: list[int], q: Tensor, *kv: Tensor) -> Tensor:
        return attention(q, [Keys(kv[2 * i], kv[2 * i + 1], w) for i, w in enumerate(windows)], span, backend)

    # Short windows, in which one key too many or too few shows.
    cases = [(2 * group, [384]), (2 * group, [7])] + ([(group, [384, 3])] if config.pause_window else [])
    errors = []
    for queries, windows in cases:
        shapes = [(*head[:3], queries, head[3])] + [head] * 2 * len(windows)
        errors.append(worst_error(partial(run, backend, windows), partial(run, "sdpa", windows), shapes, like))
    return max(errors)


def matmul_error(matmul: Matmul, like: Tensor) -> float:
    return worst_error(matmul, linear, [(256, 384), (512, 384)], like)


def failure(measure: Callable[[], float], tolerance: float) -> str | None:
    """Why a kernel cannot be used here, or None if it can. Importing is no proof: some fail only at launch."""
    try:
        error = measure()
    except Exception as problem:
        return first_line(problem)[:200]
    return None if error <= tolerance else f"it is off by {error:.1%} from the reference"


def choose_attention(name: str, config: Config, like: Tensor) -> str:
    reasons: list[str] = []
    for backend in FLASH if name == "auto" else {name} - {"sdpa"}:
        reason = failure(partial(attention_error, backend, config, like), ATTENTION_TOLERANCE)
        reason = next(filter(None, gather(reason)), None)  # all ranks take the same one
        if reason is None:
            say(f"attention: {backend}, which matches the reference" + "".join(f"; not {why}" for why in reasons))
            return backend
        if not like.is_cuda or like.dtype != torch.bfloat16:
            reason = "it needs a CUDA GPU and bf16"
        if name != "auto":
            raise UserError(f"attention={name} does not work here ({reason}): use --attention=auto")
        reasons.append(f"{backend} ({reason})")
    say("attention: sdpa" + "".join(f"; not {why}" for why in reasons))
    return "sdpa"


def choose_matmul(precision: str, config: Config, like: Tensor) -> Matmul:
    if precision not in LOW_PRECISIONS:
        return linear
    capability = torch.cuda.get_device_capability(like.device) if like.is_cuda else (0, 0)
    instead = "fp8" if precision == "mxfp8" and capability >= LOW_PRECISIONS["fp8"] else "bf16"
    if like.device.type != "cpu" and capability < LOW_PRECISIONS[precision]:
        raise UserError(f"{device_name(like.device)} has no {precision}: use --precision={instead}")
    sizes = (config.d_model, config.d_ffn, config.n_head * config.head_dim, config.n_kv_head * config.head_dim)
    if any(size % 32 for size in (*sizes, config.seq_len)):
        raise UserError(f"{precision} needs seq_len and the widths {sizes} to divide by 32: use --precision=bf16")
    matmul = low_precision_linear(precision, emulate=not like.is_cuda)
    if reason := failure(partial(matmul_error, matmul, like), MATMUL_TOLERANCE):
        raise UserError(f"{precision} does not work here ({reason}): use --precision={instead}")
    say(f"precision: {precision}, which passed its check" + ("" if like.is_cuda else " (emulated, so slow)"))
    return matmul


# ---------------------------------------------------------------------------------------------------- applying it


def resolve_precision(name: str, device: torch.device) -> Any:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return name if name != "auto" else "bf16" if has_bf16 else "fp32"


def recomputed(forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """A function of our own, since Dynamo does not start tracing inside torch's."""
    return checkpoint(forward, *arguments, use_reentrant=False)


class Runtime:
    """What a `Hardware` comes to on this machine. It is applied to a model from the outside."""

    def __init__(self, hardware: Hardware, config: Config, training: bool = True) -> None:
        torch._dynamo.config.recompile_limit = 256  # kinds of block, times training and evaluation, times phases
        torch._dynamo.config.optimize_ddp = False  # it would cut a block's graph at every bucket
        self.device = open_device(hardware.device)
        self.precision = resolve_precision(hardware.precision, self.device)
        self.dtype = torch.float32 if self.precision == "fp32" else torch.bfloat16
        self.compile = self.device.type == "cuda" if hardware.compile is None else hardware.compile
        like = torch.empty(0, device=self.device, dtype=self.dtype)
        self.matmul = choose_matmul(self.precision, config, like) if training else linear
        self.attention = choose_attention(hardware.attention, config, like)

    def apply(self, model: GPT, recompute: bool = False) -> GPT:
        """Each block is compiled alone: like blocks share a graph, and DDP gets each block's gradients as they come."""
        model.to(self.device)
        model.dtype, model.loss.matmul = self.dtype, self.matmul
        for module in model.blocks.modules():
            if isinstance(module, Attention):
                module.backend = self.attention
            elif isinstance(module, Linear) and not any(size % 32 for size in module.weight.shape):
                module.matmul = self.matmul
        for block in model.blocks if recompute else ():
            block.forward = partial(recomputed, block.forward)  # type: ignore[method-assign]
        for module in [*model.blocks, model.loss] if self.compile else ():
            module.compile(fullgraph=True, dynamic=False)
        return model
