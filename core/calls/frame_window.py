"""The frames of a stream that are on their way, for `Client.stream` and `Detector.stream`."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Generic, TypeVar

from ssdserve.errors import SetupError, invalid
from ssdserve.results import Result

Frame = TypeVar("Frame")
Ticket = TypeVar("Ticket")  # whatever `submit` gives for a group of frames

# A window of no stated size grows while results come quickly and shrinks while they do not, so it
# holds many frames only where that adds little delay or memory.
_SMALLEST, _LARGEST = 4, 64
_QUICK_SECONDS, _SLOW_SECONDS = 0.025, 0.05
_GROUPS = 4  # with fewer on their way, a frame never waits for others to join it


def stream_results(
    frames: Iterable[Frame],
    submit: Callable[[list[Frame]], Ticket],
    collect: Callable[[Ticket], Iterable[Result]],
    max_in_flight: int | None,
    drop_stale: bool,
    cancel: Callable[[Ticket], object] = lambda _: None,
) -> Generator[Result, None, None]:
    """Each frame's result, in order. A thread reads `frames`; what it raises comes last.

    `submit` starts on frames that were ready together, without waiting for them. It is called by
    either thread, one call at a time. `collect` waits for their results in the caller's thread.
    `cancel` gets the tickets that are left when the stream is closed.
    """
    window = Window(max_in_flight, drop_stale, submit)
    changed, process = threading.Condition(), os.getpid()
    threading.Thread(
        target=_feed, args=(frames, window, changed), name="ssdserve-frames", daemon=True
    ).start()
    try:
        while True:
            if os.getpid() != process:
                raise SetupError("a stream cannot go on after a fork; start it in the child")
            with changed:
                changed.wait_for(window.has_news)
                if not window.tickets:
                    break
            results = collect(window.tickets[0])
            with changed:
                window.advance()
                changed.notify()
            yield from results
        if window.source_error is not None:
            raise window.source_error
    finally:
        if os.getpid() == process:  # in a child, the lock may be held by a thread that is gone
            with changed:
                window.ended = True
                changed.notify()
            for ticket in window.tickets:
                cancel(ticket)


class Window(Generic[Frame, Ticket]):
    """A frame holds its place until its result is taken, so a slow reader slows the source."""

    def __init__(
        self, size: int | None, drop_stale: bool, submit: Callable[[list[Frame]], Ticket]
    ) -> None:
        if size is not None and size < 1:
            raise invalid(f"max_in_flight is {size}; it must be at least 1")
        self.tickets: deque[Ticket] = deque()
        self.ended = False  # the source has no more, or the caller has left
        self.source_error: BaseException | None = None
        # Any frame that queues behind another is a stale one.
        self._size = size or (1 if drop_stale else _SMALLEST)
        self._adapts = size is None and not drop_stale
        self._drop_stale = drop_stale
        self._submit = submit
        self._waiting: list[Frame] = []
        self._in_flight = 0
        self._sent: deque[tuple[int, float]] = deque()  # each ticket's frame count and time

    def wants_frame(self) -> bool:
        return self.ended or self._drop_stale or not self._full()

    def has_news(self) -> bool:
        return self.ended or bool(self.tickets)

    def offer(self, frame: Frame) -> None:
        if self._drop_stale:
            self._waiting.clear()
        self._waiting.append(frame)
        self._fill()

    def advance(self) -> None:
        """The oldest ticket's results have been taken."""
        self.tickets.popleft()
        count, since = self._sent.popleft()
        if self._adapts:
            seconds = time.monotonic() - since
            if seconds > _SLOW_SECONDS:
                self._size = max(self._size - count, _SMALLEST)
            elif seconds < _QUICK_SECONDS and self._full():
                self._size = min(self._size + count, _LARGEST)
        self._in_flight -= count
        self._fill()

    def _full(self) -> bool:
        return self._in_flight + len(self._waiting) >= self._size

    def _fill(self) -> None:
        frames = self._waiting
        if self._drop_stale:
            due = self._in_flight < self._size
        else:
            due = len(self.tickets) < _GROUPS or len(frames) >= self._size // _GROUPS
        if frames and due:
            self._waiting = []
            self.tickets.append(self._submit(frames))
            self._sent.append((len(frames), time.monotonic()))
            self._in_flight += len(frames)


def _feed(
    frames: Iterable[Frame], window: Window[Frame, Ticket], changed: threading.Condition
) -> None:
    try:
        for frame in frames:
            with changed:
                if window.ended:
                    return
                window.offer(frame)
                changed.notify()
                changed.wait_for(window.wants_frame)
                if window.ended:
                    return
    except BaseException as error:
        window.source_error = error
    finally:
        with changed:
            window.ended = True
            changed.notify()
