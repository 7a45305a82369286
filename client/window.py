"""The frames of a stream that are on their way."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.inputs import Image
from ssdserve.results import Result

Answer = TypeVar("Answer")  # a future or a task

STALE_SECONDS = 1.0  # where stale frames are dropped, none is retried for longer


class Window(Generic[Answer]):
    """A frame holds its place until its result is taken, so a slow reader slows the source."""

    def __init__(
        self, size: int, drop_stale: bool, send: Callable[[Image | Result], Answer]
    ) -> None:
        if size < 1:
            raise DetectError(
                ErrorCode.INVALID_ARGUMENT, f"max_in_flight is {size}; it must be at least 1"
            )
        self.answers: deque[Answer] = deque()
        self.ended = False  # the source has no more, or the caller has left
        self.source_error: BaseException | None = None
        self._size = size
        self._drop_stale = drop_stale
        self._send = send
        self._newest: Image | Result | None = None

    def wants_frame(self) -> bool:
        return self.ended or self._drop_stale or len(self.answers) < self._size

    def has_news(self) -> bool:
        return self.ended or bool(self.answers)

    def offer(self, frame: Image | Result) -> None:
        """Replaces any frame that still waits for a place."""
        self._newest = frame
        self._fill()

    def advance(self) -> None:
        """The oldest answer has been taken."""
        self.answers.popleft()
        self._fill()

    def _fill(self) -> None:
        if self._newest is not None and len(self.answers) < self._size:
            self.answers.append(self._send(self._newest))
            self._newest = None
