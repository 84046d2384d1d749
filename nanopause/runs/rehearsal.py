"""A step of each phase at start-up, on a copy of the model, so that a run cannot run out of memory hours in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from nanopause.devices.batches import micro_batch_sizes, training_batches
from nanopause.devices.device import device_name
from nanopause.devices.fast_path import FastPath
from nanopause.devices.ranks import alone, gather, on_every_rank, world_size
from nanopause.errors import UserError, say
from nanopause.evaluation.loss import score_tokens
from nanopause.model import GPT, Config
from nanopause.runs.flops import CountedAttention
from nanopause.runs.folder import Run
from nanopause.runs.start import switched
from nanopause.runs.state import pack, training_state

HEADROOM = 0.03  # of a GPU's memory, for DDP, saving and fragmentation


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)


def least_bytes(config: Config, dtype: torch.dtype) -> int:
    """Weights, gradients and one tensor of optimizer state, and what one row keeps under recomputation."""
    kept: list[int] = []
    with torch.device("meta"):
        model, tokens = GPT(config), torch.zeros(1, config.seq_len, dtype=torch.long)
        model.dtype = dtype
        CountedAttention(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):  # type: ignore[func-returns-value]
            inputs = model.predict(tokens).nbytes * config.n_layer * (2 if config.free_pause else 1)
    return 3 * sum(p.nbytes for p in model.parameters()) + inputs + sum(kept) // config.n_layer


def rehearse(
    model: GPT,
    pauses: list[bool],
    fast_path: FastPath,
    run: Run,
    make_optimizers: Callable[[GPT], list[Optimizer]],
    take_step: Callable[..., Any],
) -> tuple[int, bool]:
    """The largest micro-batch that fits on every rank, and whether that takes recomputation."""
    keys, seq_len, device = run.keys, run.config.seq_len, fast_path.device
    choices = [
        (size, keys["recompute"]) for size in micro_batch_sizes(keys["batch_tokens"], seq_len, keys["micro_batch"])
    ]
    if not keys["recompute"]:
        choices.append((1, True))

    def try_phase(pause: bool, micro_batch: int, recompute: bool) -> None:
        spare = HEADROOM * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        _headroom = torch.empty(int(spare), dtype=torch.uint8, device=device)
        copy = fast_path.apply(switched(model, pause, keys["seed"], device), recompute)
        optimizers = make_optimizers(copy)
        first, second = training_batches(run.data, copy, range(2), micro_batch * seq_len, micro_batch, keys["seed"])
        take_step(copy, optimizers, first, 0.0)
        take_step(copy, [], second, 0.0)  # with the gradients and the optimizers' state in place
        score_tokens(copy, run.data, min(keys["eval_tokens"], micro_batch * seq_len), micro_batch)
        pack(training_state(copy, optimizers), "", {})  # refuses a state that cannot be saved

    def fits(micro_batch: int, recompute: bool) -> bool:
        try:
            with alone():  # one rank may fail where another does not
                for pause in reversed(pauses):
                    try_phase(pause, micro_batch, recompute)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    for micro_batch, recompute in choices:
        fitted = fits(micro_batch, recompute)
        if all(gather(fitted)):
            if (micro_batch, recompute) != choices[0]:
                using = f"micro_batch={micro_batch}" + (" with recomputation" if recompute else "")
                say(f"micro_batch={choices[0][0]} does not fit in memory: using {using}, and the same batch")
            return micro_batch, recompute
    needed = least_bytes(replace(run.config, free_pause=pauses[-1]), fast_path.dtype) / 2**30
    raise UserError(
        f"out of memory on {device_name(device)}, even with --micro_batch=1 --recompute: this model needs more than "
        f"{needed:.3g} GiB free on each device, so free some, or lower seq_len or the model's size"
    )


def under_ddp(model: GPT, run: Run, micro_batch: int) -> nn.Module:
    """DDP lays its buckets out anew after one pass. That pass is made here, so that a resumed run sums in one order."""
    wrapped = on_every_rank(model)
    if wrapped is not model:
        buffers = [buffer.clone() for buffer in model.buffers()]
        tokens = micro_batch * run.config.seq_len * world_size()
        (batch,) = next(training_batches(run.data, model, range(1), tokens, micro_batch, 0))
        wrapped(batch.inputs, batch.targets, batch.span).backward()
        model.zero_grad(set_to_none=False)
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
    return wrapped
