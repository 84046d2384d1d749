"""Several files downloaded and unpacked at once, since one thread cannot feed many cores from a compressed file."""

import pickle
import tempfile
import threading
from collections.abc import Generator, Iterator
from pathlib import Path

SPOOL = 2**31  # bytes of disk for each file that is read before its turn


class HeadStart[T]:
    """A thread takes items from an iterator and keeps them on disk, until they are asked for."""

    def __init__(self, items: Iterator[T], folder: Path) -> None:
        self.items, self.count, self.stop = items, 0, threading.Event()
        self.error: Exception | None = None
        self.spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.thread = threading.Thread(target=self.fill, daemon=True)  # so that no download holds up an exit
        self.thread.start()

    def fill(self) -> None:
        try:
            for item in self.items:
                pickle.dump(item, self.spool)
                self.count += 1
                if self.stop.is_set() or self.spool.tell() >= SPOOL:
                    return
        except Exception as error:
            self.error = error

    def all_items(self) -> Generator[T, None, None]:
        self.stop.set()
        self.thread.join()
        with self.spool:
            self.spool.seek(0)
            for _ in range(self.count):
                yield pickle.load(self.spool)
        if self.error:
            raise self.error
        yield from self.items
