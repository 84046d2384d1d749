"""SIGTERM, Ctrl-C and a deadline ask the loop to save on a step boundary. A second Ctrl-C stops it at once."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from nanopause.devices.ranks import gather

received: list[int] = []
deadline = math.inf


def set_deadline(minutes: float | None) -> None:
    global deadline
    deadline = time.monotonic() + 60 * minutes if minutes else math.inf


def requested() -> bool:
    """On this rank."""
    return bool(received) or time.monotonic() > deadline


def agreed() -> bool:
    """On any rank."""
    return any(gather(requested()))


def note(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in received:
        raise KeyboardInterrupt
    received.append(number)


@contextmanager
def on_signals() -> Iterator[None]:
    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        received.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
