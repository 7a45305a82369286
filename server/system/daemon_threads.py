"""A thread pool that works for as long as the process lives."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreads:
    """The standard pool takes no work once the main thread has ended (python/cpython#148280),
    while a `Detector`'s caller may be a thread that goes on. For use from one thread."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name, self._started = most, name, 0
        self._idle = threading.Semaphore(0)
        self._work: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        future: Future[T] = Future()
        if self._started < self._most and not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._started += 1
        self._work.put((future, work))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """The threads end once they have done what is still wanted."""
        for _ in range(self._started):
            self._work.put(None)

    def _serve(self) -> None:
        while task := self._work.get():
            _do(*task)
            del task  # it holds a caller's images
            self._idle.release()


def _do(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # the error's traceback holds this frame
