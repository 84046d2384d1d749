"""The processes of a torchrun job. Without torchrun there is one, and all this costs nothing."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanopause.errors import UserError, failures, first_line

ALONE = ContextVar("alone", default=False)


def rank() -> int:
    return 0 if ALONE.get() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return 1 if ALONE.get() else int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def alone() -> Iterator[None]:
    """Work as if there were no other ranks, so that one can fail without leaving the others in a collective."""
    before = ALONE.set(True)
    try:
        yield
    finally:
        ALONE.reset(before)


def join_ranks(device: torch.device) -> None:
    if world_size() > 1 and not dist.is_initialized():
        backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        store = clean_store()
        dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), device_id=bound)
        ending = threading.Event()
        watcher = threading.Thread(target=end_if_a_rank_fails, args=(store, ending), daemon=True)
        watcher.start()
        atexit.register(leave_ranks, store, ending, watcher)


def end_if_a_rank_fails(store: dist.Store, ending: threading.Event) -> None:
    """On any node, and even while this rank waits in a collective."""
    with suppress(dist.DistError):  # the store may go first
        while not ending.wait(2):
            if store.check(["failed"]):
                print(f"error: {store.get('failed').decode()}", file=sys.stderr, flush=True)
                os._exit(1)


def leave_ranks(store: dist.Store, ending: threading.Event, watcher: threading.Thread) -> None:
    ending.set()
    watcher.join(5)
    bug = getattr(sys, "last_value", None)
    if bug is None and not failures:
        dist.destroy_process_group()
        return
    # Leaving in good order would wait for the other ranks, which are waiting for this one.
    message = failures[-1] if bug is None else f"{type(bug).__name__}: {first_line(bug)}"
    with suppress(dist.DistError):
        store.compare_set("failed", "", f"rank {rank()}: {message}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(2 if bug is None else 1)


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


def gather[T](value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_first_rank[T](action: Callable[[], T]) -> T:
    """Act once for the whole job. Every rank gets the result, or the error."""
    result: Any = None
    if rank() == 0:
        try:
            result = action()
        except (UserError, OSError) as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, UserError | OSError):
        raise result
    return result


def mean_over_ranks(*values: Tensor | float) -> list[float]:
    """In one collective, and with one wait for the device. The first value is a tensor."""
    like = torch.as_tensor(values[0])
    sums = torch.stack([x if isinstance(x, Tensor) else torch.full_like(like, x) for x in values])
    if world_size() > 1:
        dist.all_reduce(sums)
    return [total / world_size() for total in sums.tolist()]


def join_shares(share: Tensor) -> Tensor:
    """Every rank's share of a tensor's first axis, end to end."""
    if world_size() == 1:
        return share
    whole = share.new_empty(world_size() * len(share), *share.shape[1:])
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # newer torch renames it
    all_gather(whole, share.contiguous())
    return whole


def on_every_rank(model: nn.Module) -> nn.Module:
    """The model under DDP, if there are several ranks."""
    return DistributedDataParallel(model, gradient_as_bucket_view=True) if world_size() > 1 else model


def averaging(model: nn.Module, now: bool) -> AbstractContextManager[None]:
    """Around a forward and backward pass: whether the ranks average their gradients in this one."""
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not now else nullcontext()
