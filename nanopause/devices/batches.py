"""Rows of tokens as micro-batches on this rank's device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nanopause.data.dataset import Dataset
from nanopause.data.loader import Rows, training_rows
from nanopause.devices.ranks import rank, world_size
from nanopause.errors import UserError
from nanopause.model import GPT
from nanopause.train_kernels import Span


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    span: Span
    share: Tensor  # of the step's targets. A rank's shares add up to 1 on average, since DDP takes the ranks' mean


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def documents(opens: Tensor, device: torch.device) -> Span:
    """The documents of packed rows, from a mask of their first tokens. It counts them, so give it on the host."""
    position = torch.arange(opens.size(1))
    opens = opens | (position == 0)
    first = (position * opens).cummax(dim=1).values
    starts = F.pad(opens.flatten().nonzero()[:, 0], (0, 1), value=opens.numel()).int()
    span = Span(to_device(position, device), to_device(first, device), to_device(starts, device))
    torch._dynamo.maybe_mark_dynamic(span.starts, 0)  # one graph serves any number of documents
    return span


def on_device(rows: Rows, device: torch.device) -> tuple[Tensor, Tensor, Span]:
    inputs, targets, opens = map(torch.from_numpy, rows)
    return to_device(inputs, device), to_device(targets, device), documents(opens, device)


def micro_batches(rows: Rows, size: int, device: torch.device) -> list[Batch]:
    """This rank's rows of one step. Where not every token is a target, as in chat, the shares differ."""
    parts = [Rows(*(array[at : at + size] for array in rows)) for at in range(0, len(rows.inputs), size)]
    counts = to_device(torch.tensor([int((part.targets >= 0).sum()) for part in parts]), device)
    total = counts.sum()
    if world_size() > 1:
        dist.all_reduce(total)
    shares = counts * world_size() / total.clamp(min=1)
    return [Batch(*on_device(part, device), share) for part, share in zip(parts, shares, strict=True)]


def micro_batch_sizes(batch_tokens: int, seq_len: int, largest: int) -> list[int]:
    """The sizes that divide a rank's share of the batch, from the largest down."""
    rows, spare = divmod(batch_tokens, seq_len)
    if spare:
        raise UserError(f"batch_tokens must be a multiple of seq_len={seq_len}, such as {(rows + 1) * seq_len}")
    if rows % world_size():
        counts = ", ".join(str(n) for n in range(1, rows + 1) if rows % n == 0)
        raise UserError(f"{world_size()} ranks cannot share a batch of {rows} sequences: use one of {counts}")
    return [size for size in range(min(rows, largest), 0, -1) if rows // world_size() % size == 0]


def training_batches(
    data: Dataset, model: GPT, steps: range, batch_tokens: int, micro_batch: int, seed: int
) -> Iterator[list[Batch]]:
    """This rank's micro-batches for each step. A thread reads one step ahead."""
    seq_len, device = model.config.seq_len, model.embed.weight.device
    share = batch_tokens // seq_len // world_size()
    stride, offset = share * world_size(), share * rank()

    def read(step: int) -> Rows:
        return training_rows(data, seq_len, seed, step * stride + offset, share)

    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(read, steps[0])
        for step in steps:
            rows, ahead = ahead.result(), reader.submit(read, step + 1)
            yield micro_batches(rows, micro_batch, device)
