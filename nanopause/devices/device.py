"""The device at hand: opening it, its name and peak, and what to record of the machine."""

import ctypes
import gc
import os
import platform
import subprocess
from importlib import metadata
from typing import Any

import torch

from nanopause.devices.ranks import join_ranks, world_size
from nanopause.errors import UserError
from nanopause.source import ROOT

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
    elif kind == "cpu":
        reuse_freed_pages()
    join_ranks(device)
    return device


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def free_memory() -> None:
    """Of models that are no longer used. A compiled one refers to itself, so it does not go at once."""
    gc.collect()
    torch.cuda.empty_cache()


def reuse_freed_pages() -> None:
    """glibc hands large tensors back to the system, and faulting their pages in again can take a sixth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()
    return f"{' '.join(processor)} {device.type}, {torch.get_num_threads()} threads"


def has_bf16(device: torch.device) -> bool:
    """In hardware. Elsewhere it works, and is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def mfu(flops_per_second: float, device: torch.device) -> float | None:
    """The share of one device's peak, or None for a device whose peak is unknown."""
    peak = PEAK_TFLOPS.get(device_name(device))
    return flops_per_second / (peak * 1e12) if peak else None


def environment(device: torch.device) -> dict[str, Any]:
    """The code, versions and hardware, to record with a result."""
    commit = None
    if (ROOT / ".git").exists():
        command = "git describe --always --dirty --abbrev=40"
        commit = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    names = ("nanopause", "torch", "triton", "flash-attn-4", "torchao", "transformers", "numpy")
    versions = {name: found.version for name in names for found in metadata.distributions(name=name)}
    machine = dict(python=platform.python_version(), system=platform.platform(), cuda=torch.version.cuda)
    return dict(commit=commit, versions=versions, **machine, device=device_name(device), ranks=world_size())
