"""A map over batches on every core, in order and in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from nanopause.errors import UserError

SMALL = 2**24  # characters; threads do this much first, since it takes less time than starting processes
SHARE = 2**22  # characters in hand for each worker, unless one batch alone is larger

job: Callable[[Any], Any]  # in a worker process


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of paging each batch in anew."""
    bytes(2**24)


def end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def start_worker(make: Callable[[], Callable[[Any], Any]]) -> None:
    global job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a process already
    keep_freed_memory()
    job = make()


def do_job(batch: Any) -> Any:
    return job(batch)


def start_processes(workers: int, make: Callable[[], Callable[[Any], Any]]) -> Executor:
    """Ctrl-C is the parent's to answer, so they inherit deafness to it, which covers their start-up too."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker, (make,))
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        for _ in range(workers):
            pool.submit(os.getpid)  # a pool starts a process for each task that finds none idle
    finally:
        signal.signal(signal.SIGINT, handler)
    return pool


def in_parallel[T](
    function: Callable[[Any], T], make: Callable[[], Callable[[Any], T]], batches: Iterable[tuple[int, Any]]
) -> Generator[T, None, None]:
    """`function` of each batch, which comes with its size. In another process `make()` gives the same function."""
    workers = min(cores(), 61) if os.name == "nt" else cores()  # Windows waits on no more
    pools: list[Executor] = [ThreadPoolExecutor(workers)]
    pending: deque[tuple[int, Future[T]]] = deque()
    sent = done = 0
    keep_freed_memory()
    try:
        for size, batch in batches:
            if sent >= SMALL and workers > 1 and len(pools) == 1:
                pools.append(start_processes(workers, make))
                function = do_job
            pending.append((size, pools[-1].submit(function, batch)))
            sent += size
            # Reading runs ahead by little at first, so that a small --max_tokens downloads no file in vain.
            while sent - done > min(2 * done, workers * SHARE):
                size, future = pending.popleft()
                done += size
                yield future.result()
        while pending:
            yield pending.popleft()[1].result()
    except BrokenExecutor:
        raise UserError("a worker was killed, perhaps for want of memory: repeat the command to go on") from None
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)
