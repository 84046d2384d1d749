"""Every kernel and precision that this device offers, against its reference."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from nanopause.benchmarks.measure import Row
from nanopause.benchmarks.training import random_batches, variants
from nanopause.decode.generation import for_inference
from nanopause.decode.sampling import draw
from nanopause.decode.twins import why_no_twin
from nanopause.devices.device import open_device
from nanopause.devices.fast_path import DeviceSettings, FastPath
from nanopause.devices.kernel_checks import (
    ATTENTION_TOLERANCE,
    LOW_PRECISIONS,
    MATMUL_TOLERANCE,
    attention_error,
    matmul_error,
    relative_error,
)
from nanopause.devices.precisions import matmul_in
from nanopause.devices.step_weights import weights_fixed
from nanopause.errors import UserError, first_line
from nanopause.flash import FLASH
from nanopause.model import GPT, Config


def check(name: str, measure: Callable[[], float], tolerance: float, offered: bool = True) -> Row:
    if not offered:
        return dict(kernel=name, result="skipped: not offered by this device")
    try:
        error = measure()
    except UserError as missing:
        return dict(kernel=name, result=f"skipped: {missing}")
    except Exception as problem:
        return dict(kernel=name, result=f"FAILED: {first_line(problem)[:200]}")
    return dict(
        kernel=name, error=f"{error:.1e}", limit=f"{tolerance:.1e}", result="ok" if error <= tolerance else "FAILED"
    )


def step_error(config: Config, hardware: DeviceSettings) -> float:
    """The gradient of a short model as train.py would run it, against eager fp32 on masked SDPA."""
    gradients = []
    for settings in (hardware, DeviceSettings(hardware.device, "fp32", "sdpa", False)):
        torch.manual_seed(0)
        fast_path = FastPath(settings, config)
        model = fast_path.apply(GPT(config))
        with weights_fixed(model):
            for batch in random_batches(config, 1, 2, fast_path.device):
                model(batch.inputs, batch.targets, batch.span).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    return relative_error(*gradients)


def bench_check(config: Config, hardware: DeviceSettings) -> Iterator[Row]:
    device = open_device(hardware.device)
    on_gpu = device.type == "cuda"
    capability = torch.cuda.get_device_capability(device) if on_gpu else (0, 0)
    length = min(config.seq_len, 1024)
    short = replace(
        config,
        n_layer=3,
        full_every=2,
        state_layers=min(1, config.state_layers),
        seq_len=length,
        window=min(config.window, max(1, length // 2)),
    )

    for backend in [*FLASH, "sdpa"]:
        offered = capability >= {"fa4": (9, 0), "varlen": (8, 0), "sdpa": (0, 0)}[backend]
        measure = partial(
            attention_error, backend, replace(config, pause_window=1, state_layers=0), device, torch.bfloat16
        )
        yield check(f"attention {backend}", measure, ATTENTION_TOLERANCE, offered)
    yield check(
        "a step in bf16", partial(step_error, variants(short)["pause"], replace(hardware, precision="bf16")), 0.05
    )
    for precision, needed in LOW_PRECISIONS.items():
        offered, note = device.type == "cpu" or capability >= needed, "" if on_gpu else " (emulated)"
        measure = partial(lambda precision: matmul_error(matmul_in(precision, not on_gpu), device), precision)
        yield check(f"matmul {precision}{note}", measure, MATMUL_TOLERANCE, offered)
        measure = partial(step_error, variants(short)["pause"], replace(hardware, precision=precision))  # type: ignore[arg-type]
        yield check(f"a step in {precision}{note}", measure, 0.5, offered)  # rounding alone gives 0.2 to 0.4

    if not (find_spec("triton") and (on_gpu or os.environ.get("TRITON_INTERPRET") == "1")):
        yield dict(kernel="decode kernels", result="skipped: not offered by this device")
        return
    from nanopause.decode import fused

    for dtype in fused.TOLERANCE if on_gpu else [torch.float32]:
        for name, shape in variants(short).items():
            model = for_inference(GPT(shape), dtype).to(device)
            for gate in (p for key, p in model.named_parameters() if ".mix." in key):
                torch.nn.init.normal_(gate, std=0.05)
            for batch in (1, 32) if on_gpu else (1,):
                label = f"fused block: {name}, {str(dtype)[6:]}, batch {batch}"
                if reason := why_no_twin(model):
                    yield dict(kernel=label, result=f"skipped: {reason}")
                else:
                    measure = partial(fused.kernel_error, model, batch, 2 * length, dtype)
                    yield check(label, measure, fused.TOLERANCE[dtype])
    yield check("decode top-p", partial(fused.draw_error, draw, config.vocab_size, device), 0)
