"""A thread pool that works for as long as the process lives, and on both sides of a fork."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_IDLE_SECONDS = 10.0  # after which a thread ends
_Task = tuple[float, int, Future[Any], Callable[[], Any]]  # when it is due, and its turn


class DaemonThreads:
    """The standard pool takes no work once the main thread has ended (python/cpython#148280),
    while our caller may be a thread that goes on. It also cannot put work off."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._idle_seconds = _IDLE_SECONDS
        self._turns = count()
        self._start_empty()
        _POOLS.add(self)

    def _start_empty(self) -> None:
        self._changed = threading.Condition()
        self._tasks: list[_Task] = []
        self._threads = self._idle = 0

    def submit(self, work: Callable[[], T], after: float = 0.0) -> Future[T]:
        """`work` runs once `after` seconds have passed and a thread is free."""
        future: Future[T] = Future()
        with self._changed:
            heappush(self._tasks, (time.monotonic() + after, next(self._turns), future, work))
            if len(self._tasks) > self._idle and self._threads < self._most:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            self._changed.notify()
        return future

    def close(self) -> None:
        """From now on a thread ends as soon as it has nothing to do."""
        with self._changed:
            self._idle_seconds = 0.0
            self._changed.notify_all()

    def _serve(self) -> None:
        while task := self._next_task():
            _run(*task[2:])
            del task  # it holds a caller's images

    def _next_task(self) -> _Task | None:
        with self._changed:
            idle_since = time.monotonic()
            while True:
                due = self._tasks[0][0] if self._tasks else idle_since + self._idle_seconds
                if (wait := due - time.monotonic()) <= 0:
                    break
                self._idle += 1
                self._changed.wait(wait)
                self._idle -= 1
            if self._tasks:
                return heappop(self._tasks)
            self._threads -= 1
            return None


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # the error's traceback holds this frame


def settle(future: Future[T], outcome: T | BaseException) -> None:
    """Gives a future its result or its error, unless it has been cancelled or settled already."""
    with suppress(InvalidStateError):
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _forget_the_parents_threads() -> None:
    for pool in _POOLS:
        pool._start_empty()


_POOLS: WeakSet[DaemonThreads] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_threads)
