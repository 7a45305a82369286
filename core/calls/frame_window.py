"""The frames of a stream that are waiting or on their way."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from ssdserve.calls.batching import check_process
from ssdserve.errors import invalid
from ssdserve.system.threads import settle

Frame = TypeVar("Frame")

# A window of no stated size grows while results come quickly and shrinks while they do not, so it
# holds many frames only where that adds little delay or memory.
_SMALLEST = 4
_GROUPS = 4  # with fewer on their way, a frame never waits for others to join it
_GATHERING_SECONDS = 0.02  # the least time between a shared window's groups, unless they are full


class FrameGroup(NamedTuple, Generic[Frame]):
    """Frames that were submitted together."""

    frames: list[Frame]
    future: Future[Any]
    sent: float


class FrameWindow(Generic[Frame]):
    """Sources' threads put frames in, and one consumer takes their groups out in order.

    A frame holds its place until its result is taken, so a slow consumer slows the source. Nothing
    here blocks: whoever has to wait is given a future, which a thread and a coroutine can both use.
    """

    _largest = 64
    _quick_seconds, _slow_seconds = 0.025, 0.05

    def __init__(self, submit: Callable[[list[Frame]], Future[Any]], size: int | None) -> None:
        """`submit` is called by any of these threads, one call at a time."""
        if size is not None and size < 1:
            raise invalid(f"max_in_flight is {size}; it must be at least 1")
        self.ended = False  # the sources have no more, or the consumer has left
        self._submit = submit
        self._size, self._adapts = size or _SMALLEST, size is None
        self._lock = threading.RLock()  # garbage collection may close the window under it
        self._waiting: list[Frame] = []
        self._newest: dict[Hashable, Frame] = {}  # of each live source
        self._groups: deque[FrameGroup[Frame]] = deque()
        self._in_flight = 0
        self._error: BaseException | None = None
        self._room: Future[None] | None = None  # what sources wait for
        self._news: Future[None] | None = None  # what the consumer waits for

    def put(self, frame: Frame, source: Hashable = None) -> Future[None] | None:
        """For a frame that must not be lost. If its source gets a future, it waits for that."""
        with self._lock:
            if not self.ended:
                if source in self._newest:  # which came first
                    self._waiting.append(self._newest.pop(source))
                self._waiting.append(frame)
                self._send()
            if self._room is None and self._full() and not self.ended:
                self._room = Future()
            return self._room

    def replace(self, frame: Frame, source: Hashable = None) -> bool:
        """For a live source, which never waits. Tells whether its frame before this was dropped."""
        with self._lock:
            dropped = source in self._newest
            if not self.ended:
                self._newest[source] = frame
                self._send()
            return dropped

    def end(self, error: BaseException | None = None) -> None:
        """No more frames will come. The consumer gets the `error` after the last group."""
        with self._lock:
            self.ended, self._error = True, self._error or error
            self._wake()

    def close(self) -> None:
        """Ends the window, and cancels what is still under way. Any thread may call it."""
        with self._lock:
            groups, self._groups = self._groups, deque()
            self._waiting, self._newest = [], {}
            self.end()
        for group in groups:
            group.future.cancel()

    def steps(self) -> Generator[Future[Any] | FrameGroup[Frame], None, None]:
        """Each group once it is answered, and before it the futures that must be waited for.

        Closing the generator closes the window.
        """
        process = os.getpid()
        try:
            while step := self._step():
                yield step
                check_process(process)
            if self._error is not None:
                raise self._error
        finally:
            if os.getpid() == process:  # in a child, the lock may be held by a thread that is gone
                self.close()

    def _step(self) -> Future[Any] | FrameGroup[Frame] | None:
        with self._lock:
            if not self._groups:
                self._news = None if self.ended else Future()
                return self._news
            if not self._groups[0].future.done():
                return self._groups[0].future
            group = self._groups.popleft()
            count, seconds = len(group.frames), time.monotonic() - group.sent
            if self._adapts and seconds > self._slow_seconds:
                self._size = max(self._size - count, _SMALLEST)
            elif self._adapts and seconds < self._quick_seconds and self._is_tight(count):
                self._size = min(self._size + count, self._largest)
            self._in_flight -= count
            self._send()
            return group

    def _full(self) -> bool:
        return self._in_flight + len(self._waiting) >= self._size

    def _is_tight(self, count: int) -> bool:
        """Whether the window's size held back the source of a group of `count` frames."""
        return self._full()

    def _due(self) -> tuple[bool, bool]:
        """Whether to send the frames that were put, and the live sources' newest."""
        enough = len(self._waiting) >= self._size // _GROUPS
        return enough or len(self._groups) < _GROUPS, self._in_flight < self._size

    def _send(self) -> None:
        frames: list[Frame] = []
        waiting, newest = self._due()
        if waiting:
            frames, self._waiting = self._waiting, []
        if newest:
            frames += self._newest.values()
            self._newest.clear()
        if frames:
            self._groups.append(FrameGroup(frames, self._submit(frames), time.monotonic()))
            self._in_flight += len(frames)
        self._wake()

    def _wake(self) -> None:
        if self._room is not None and (self.ended or not self._full()):
            room, self._room = self._room, None
            settle(room, None)
        if self._news is not None and (self.ended or self._groups):
            news, self._news = self._news, None
            settle(news, None)


class SharedFrameWindow(FrameWindow[Frame]):
    """For many sources at once, whose frames would otherwise go in many small groups.

    Frames go when the consumer is waiting for them, so a slow consumer gets fresh ones, or else
    when half the window has been put. Each group costs the sources' threads a wait for the GIL.
    """

    _largest = 192
    _quick_seconds, _slow_seconds = 0.1, 0.2
    _wanted = False  # the consumer is waiting

    def _step(self) -> Future[Any] | FrameGroup[Frame] | None:
        with self._lock:
            self._wanted = not (self._groups and self._groups[0].future.done())
            self._send()
            return super()._step()

    def _is_tight(self, count: int) -> bool:
        return self._full() or count >= self._size // 2

    def _due(self) -> tuple[bool, bool]:
        groups = self._groups
        due = len(groups) < _GROUPS and len(self._waiting) >= self._size // 2
        if self._wanted and not groups:
            due = True
        elif self._wanted and len(groups) < _GROUPS and self._in_flight < self._size:
            due |= time.monotonic() - groups[-1].sent > _GATHERING_SECONDS
        return due, due
