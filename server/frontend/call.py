"""The one internal call, onto which every protocol translates, and its reply."""

from dataclasses import dataclass
from typing import Any

from ssdserve.calls.batching import ImageBatch
from ssdserve.errors import DetectError
from ssdserve.inputs import RawPixels
from ssdserve.options import NO_OPTIONS, Options
from ssdserve.results import ResultBatch
from ssdserve.server.ipc.pool_state import ServedModel


@dataclass(frozen=True, slots=True)
class DevicePixels:
    """RGB that is on the worker's card already, which only a caller in its process can have."""

    array: Any
    address: int
    width: int
    height: int
    pitch: int


# A view is a file still inside its message. An error is an image that its protocol refused.
Content = bytes | memoryview | RawPixels | DevicePixels | DetectError


@dataclass(slots=True)
class Call:
    images: ImageBatch  # the service takes its contents away, so that they are freed early
    options: Options = NO_OPTIONS
    model: str = ""  # empty: the default
    timeout: float | None = None  # seconds from now
    id: str = ""


@dataclass(slots=True)
class Timing:
    """Seconds. If a call's images were in several batches, each stage has its longest time."""

    intake: float = 0
    queue: float = 0
    decode: float = 0
    network: float = 0
    total: float = 0


@dataclass(slots=True)
class Reply:
    model: ServedModel
    results: ResultBatch
    timing: Timing


def drop_frames(error: BaseException) -> None:
    """An error's frames hold a call's images, often in a cycle. The garbage collector counts
    objects, not bytes, so it would let gigabytes of failed calls pile up before it ran."""
    link: BaseException | None = error
    while link is not None:
        link.__traceback__, link = None, link.__context__
