"""What `Client` and `Detector` each supply, and the settings of one call."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from ssdserve.calls.batching import Batching, ImageBatch
from ssdserve.errors import invalid
from ssdserve.info import ServerInfo
from ssdserve.options import NO_OPTIONS, Options
from ssdserve.results import ResultBatch


@dataclass(frozen=True, slots=True)
class CallSettings:
    model: str = ""  # empty for the default
    options: Options = NO_OPTIONS
    deadline: float | None = None  # by `time.monotonic`

    @staticmethod
    def of(model: str | None, timeout: float | None, options: dict[str, Any]) -> "CallSettings":
        """From a method's arguments, which it checks."""
        if not isinstance(model, str | None):
            raise invalid(f"model is {model!r}, not a model's name")
        checked = Options.of(options) if options else NO_OPTIONS
        return CallSettings(model or "", checked, deadline_of(timeout))

    def time_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0.0)


def deadline_of(timeout: float | None) -> float | None:
    if timeout is not None and not timeout >= 0:
        raise invalid(f"timeout is {timeout}, not seconds")
    unbounded = timeout is None or timeout > 1e8  # gRPC overflows on infinity
    return None if unbounded else time.monotonic() + (timeout or 0)


Start = Callable[[ImageBatch, CallSettings], Future[ResultBatch]]


class Transport(Protocol):
    """Carries one batch to the detector, and its results back."""

    def info(self, call: CallSettings) -> ServerInfo: ...

    def batching(self, call: CallSettings) -> Batching: ...

    def read(self, source: Any, lasting: bool) -> Any:
        """A source as a batch's content. Raises the image's DetectError."""

    def start(self, images: ImageBatch, call: CallSettings) -> Future[ResultBatch]:
        """Cancelling the future ends the work."""

    def answer(self, images: ImageBatch, call: CallSettings) -> ResultBatch:
        """The same, for a caller who has nothing to do but wait."""

    def streaming(self, drop_stale: bool) -> AbstractContextManager[Start]:
        """The `start` that suits the frames of one stream."""

    def close(self) -> None: ...
