"""The processes of a torchrun job. Without torchrun there is one, and all this costs nothing."""

import atexit
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nanopause.errors import UserError

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join_ranks(device: torch.device) -> None:
    if world_size() > 1 and not dist.is_initialized():
        backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, store=clean_store(), rank=rank(), world_size=world_size(), device_id=bound)
        atexit.register(dist.destroy_process_group)


def clean_store() -> dist.Store:
    """A part of torchrun's store that no earlier attempt has used.

    The store outlives a restart, with the dead ranks' addresses in it, and new ranks that read those hang. Nodes do
    not agree on the number of restarts, so the first rank numbers the attempt and tells each rank that takes a ticket.
    """
    store, _, _ = next(dist.rendezvous("env://"))
    if rank() == 0:
        attempt = store.add("attempts", 1)
        while store.add(f"told/{attempt}", 0) < world_size() - 1:
            for ticket in range(store.add("tickets", 0)):
                store.set(f"ticket/{ticket + 1}", str(attempt))
            time.sleep(0.05)
    else:
        attempt = int(store.get(f"ticket/{store.add('tickets', 1)}"))
        store.add(f"told/{attempt}", 1)
    return dist.PrefixStore(f"attempt/{attempt}", store)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def on_first_rank(action: Callable[[], T]) -> T:
    """Act once for the whole job. Every rank gets the result, or the UserError."""
    result: Any = None
    if rank() == 0:
        try:
            result = action()
        except UserError as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, UserError):
        raise result
    return result
