"""Where the readers' threads leave frames, and the next batch is taken from."""

import threading
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_FILE_FRAMES = 4  # a file's reader waits when this many of its frames are not taken


class Mailbox(Generic[T]):
    def __init__(self, names: Iterable[str]) -> None:
        self._waiting: dict[str, list[T]] = {name: [] for name in names}
        self._readers = len(self._waiting)
        self._failure: BaseException | None = None
        lock = threading.Lock()
        self._filled, self._emptied = threading.Condition(lock), threading.Condition(lock)
        self.closed = threading.Event()

    def append(self, name: str, frame: T) -> None:
        """For a file, which loses no frame."""
        with self._emptied:
            waiting = self._waiting[name]
            while len(waiting) >= _FILE_FRAMES and not self.closed.is_set():
                self._emptied.wait()
            waiting.append(frame)
            self._filled.notify()

    def replace(self, name: str, frame: T) -> None:
        """For a live source, of which only the newest frame counts."""
        with self._filled:
            self._waiting[name][:] = [frame]
            self._filled.notify()

    def leave(self, failure: BaseException | None) -> None:
        """A reader's last call. `take` raises its failure."""
        with self._filled:
            self._readers -= 1
            self._failure = self._failure or failure
            self._filled.notify()

    def take(self) -> list[T]:
        """All that is there, once something is. Empty when every reader has left."""
        with self._filled:
            while not self._failure and self._readers and not any(self._waiting.values()):
                self._filled.wait()
            if self._failure:
                raise self._failure
            frames = [frame for waiting in self._waiting.values() for frame in waiting]
            for waiting in self._waiting.values():
                waiting.clear()
            self._emptied.notify_all()
            return frames

    def close(self) -> None:
        with self._emptied:
            self.closed.set()
            self._emptied.notify_all()
