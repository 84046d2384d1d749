"""The fast path: precision, kernels and compiling, chosen for this machine and applied to a model from outside."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanopause.devices.device import has_bf16, open_device
from nanopause.devices.fusion import fusing_options, keep_input
from nanopause.devices.kernel_checks import LOW_PRECISIONS, can_fix_weights, choose_attention, choose_matmul
from nanopause.devices.precisions import Plain
from nanopause.devices.step_weights import StepMatmul
from nanopause.errors import first_line, say
from nanopause.model import GPT, Attention, Config, Linear
from nanopause.train_kernels import Keys, Matmul, Span, attention, chunked_mean, linear, loss_and_gradients

REPAYS_COMPILING = 3e13  # FLOPs of training on a CPU: about seven minutes of two cores


@dataclass(frozen=True)
class DeviceSettings:
    device: str = "auto"  # cpu, cuda, cuda:1 or mps
    precision: Literal["auto", "fp32", "bf16", "fp8", "mxfp8"] = "auto"  # auto: bf16 where it is faster, else fp32
    attention: Literal["auto", "fa4", "varlen", "sdpa"] = "auto"  # auto: the fastest that passes its check
    compile: bool | None = None  # None: on CUDA, and on a CPU where the work repays it


def choose_speed(
    device: torch.device, precision: str, compile: bool | None, training_flops: float = 0
) -> tuple[str, bool]:
    """What `auto` and None come to. No clock is read, so the same command makes the same choice."""
    long_on_cpu = device.type == "cpu" and training_flops >= REPAYS_COMPILING
    if compile is None:
        compile = device.type == "cuda" or long_on_cpu
    if precision == "auto":
        wants_bf16 = device.type == "cuda" or (long_on_cpu and compile)
        precision = "bf16" if wants_bf16 and has_bf16(device) else "fp32"
    return precision, compile


@cache
def compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x + 1)(torch.ones(1, device=device))
    except torch._dynamo.exc.BackendCompilerFailed as error:
        say(f"running without compiling, which needs a C++ compiler and Python's headers ({first_line(error)[:120]})")
        return False
    return True


def recomputed(forward: Callable[..., Tensor], *arguments: Any, **keys: Any) -> Tensor:
    """A function of our own, since Dynamo does not start tracing inside torch's."""
    return checkpoint(forward, *arguments, use_reentrant=False, **keys)


def in_fp32(forward: Callable[..., Tensor], x: Tensor, *more: Any) -> Tensor:
    return forward(x.float(), *more).to(x.dtype)


def adopt_linears(model: GPT) -> None:
    """Give a fork's nn.Linear a matmul leaf."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__, module.matmul = Linear, linear  # type: ignore[assignment]


def compile_loss(model: GPT, **keys: Any) -> None:
    """For scoring, a chunk's losses. For training, those and their gradients as one graph."""
    torch._dynamo.config.trace_autograd_ops = True
    model.losses = torch.compile(model.losses, dynamic=False, **keys)  # type: ignore[method-assign]
    model.mean_loss = partial(chunked_mean, differentiate=torch.compile(loss_and_gradients, dynamic=False, **keys))


class FastPath:
    """What a `DeviceSettings` comes to on this machine."""

    def __init__(self, hardware: DeviceSettings, config: Config, training: bool = True) -> None:
        self.device, self.training = open_device(hardware.device), training
        self.precision, compile = choose_speed(self.device, hardware.precision, hardware.compile)
        self.dtype = torch.float32 if self.precision == "fp32" else torch.bfloat16
        self.compile = compile and compiler_works(self.device)
        self.kernel = choose_matmul(self.precision, config, self.device) if training else Plain()
        self.fixes_weights = training and self.precision != "fp32" and can_fix_weights(self.kernel, self.device)
        self.attention = choose_attention(hardware.attention, config, self.device, self.dtype)

    def matmul_for(self, weight: Tensor, multiple: int = 1) -> Matmul:
        if self.precision == "fp32":
            return linear
        make_copies = self.kernel.copies
        if self.compile and self.precision == "fp8":
            make_copies = torch.compile(make_copies, dynamic=False)
        return StepMatmul(weight if self.fixes_weights else None, self.kernel, make_copies, multiple)

    # The leaves cast what they are given, so that a fork's fp32 parameter does not take them off the fast path.
    def attend(self, q: Tensor, sources: list[Keys], span: Span, backend: str = "") -> Tensor:
        sources = [Keys(k.to(self.dtype), v.to(self.dtype), window, at) for k, v, window, at in sources]
        return attention(q.to(self.dtype), sources, span, self.attention)

    def swap_leaves(self, model: GPT) -> None:
        adopt_linears(model)
        for module in model.modules():
            if isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm | nn.Conv1d | nn.PReLU):
                module.forward = partial(in_fp32, module.forward)  # type: ignore[method-assign]  # as their weights are
        for module in model.blocks.modules():
            if isinstance(module, Attention):
                module.attend = self.attend
            elif isinstance(module, Linear) and not any(size % 32 for size in module.weight.shape):
                module.matmul = self.matmul_for(module.weight)
        on_tensor_cores = self.device.type == "cuda" or self.precision in LOW_PRECISIONS
        head = model.head or model.embed
        (model.head or model).matmul = self.matmul_for(head.weight, 128 if on_tensor_cores else 1)

    def apply(self, model: GPT, recompute: bool = False) -> GPT:
        """Each block is compiled alone: like blocks share a graph, and DDP gets each block's gradients as they come."""
        model.to(self.device)
        model.dtype = self.dtype
        self.swap_leaves(model)
        if recompute:
            for block in model.blocks:
                block.forward = partial(recomputed, block.forward)  # type: ignore[method-assign]
        if self.compile:
            torch._dynamo.config.recompile_limit = 256  # kinds of block, times training and evaluation, times phases
            torch._dynamo.config.optimize_ddp = False  # it would cut a block's graph at every bucket
            options = fusing_options() if self.device.type == "cuda" else None
            for block in model.blocks:
                if options and self.training and (norm := dict(block.named_children()).get("ffn_norm")):
                    norm.register_forward_pre_hook(keep_input)
                block.compile(dynamic=False, options=options)
            model.norm.compile(dynamic=False)
            compile_loss(model, options=options)
        return model
