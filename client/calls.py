"""What one `detect` or `stream` sends, and when it sends again. The clients only add the I/O."""

import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import grpc

from ssdserve.calls.sources import Source, Sources, each_source, size_of, to_image
from ssdserve.client import messages
from ssdserve.client.connection import Metadata
from ssdserve.client.pool import Connection, Pool
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.inputs import Image
from ssdserve.limits import MIB, Limits
from ssdserve.proto import detector_pb2 as pb
from ssdserve.results import Result

# Several small requests at once beat one large one: reading, sending and detecting overlap.
REQUEST_IMAGES = 32
REQUEST_BYTES = 8 * MIB

FIRST_CONTACT_SECONDS = 0.3  # a server that never answered is most likely not there
RECONNECT_SECONDS = 10.0  # one that did may be restarting
STALE_SECONDS = 1.0  # where stale frames are dropped, none is retried for longer
OUT_OF_MEMORY_RETRIES = 2  # beyond that the image itself is the likely cause
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


@dataclass
class Call:
    """What the requests of one call share."""

    pool: Pool
    retry_seconds: float
    deadline: float | None = None

    def within(self, timeout: float | None) -> "Call":
        if timeout is not None and not timeout >= 0:
            raise DetectError(ErrorCode.INVALID_ARGUMENT, f"timeout is {timeout}, not seconds")
        unbounded = timeout is None or timeout > 1e8  # gRPC overflows on infinity
        return replace(self, deadline=None if unbounded else time.monotonic() + (timeout or 0))

    def for_frames(self, drop_stale: bool) -> "Call":
        patience = min(STALE_SECONDS, self.retry_seconds)
        return replace(self, retry_seconds=patience) if drop_stale else self

    def time_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0.0)


class Retries:
    """One request's patience. Detection changes nothing, so sending again is always safe."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.count = 0
        self._since = 0.0

    def pause_after(self, failure: grpc.RpcError, connection: Connection) -> float:
        """Seconds to wait before the next attempt. Raises if there is to be none."""
        if connection.closed:  # by a fork, which is no failure of the server's
            return 0.0
        pool = self.call.pool
        error = messages.error_of_call(failure, connection.address)
        if not messages.is_lost_connection(failure):
            pause = self.pause(error, self.call.retry_seconds)
        elif pool.set_aside(connection) and self.count < len(pool.addresses):
            self.count += 1
            pause = 0.0  # another address is still to be tried
        else:
            patience = RECONNECT_SECONDS if pool.limits else FIRST_CONTACT_SECONDS
            pause = self.pause(error, min(patience, self.call.retry_seconds))
        if pause is None:
            raise error from None
        return pause

    def pause(self, error: DetectError, patience: float) -> float | None:
        now = time.monotonic()
        self._since = self._since or now
        # Jitter keeps callers that were refused together from coming back together.
        pause = min(_FIRST_PAUSE * 2 ** min(self.count, 16), _LONGEST_PAUSE)
        pause *= random.uniform(0.5, 1)
        self.count += 1
        time_left = self.call.time_left()
        hopeless = (
            not error.retryable
            or now + pause > self._since + patience
            or (time_left is not None and pause >= time_left)
            or (error.code == ErrorCode.OUT_OF_MEMORY and self.count > OUT_OF_MEMORY_RETRIES)
        )
        return None if hopeless else pause


class Batch:
    """Images that travel together: send `request()` and report its fate until `done`."""

    def __init__(self, call: Call, template: pb.DetectRequest, items: list[Image | Result]) -> None:
        self.call = call
        self._template = template
        self._items = items
        self._images = {i: item for i, item in enumerate(items) if isinstance(item, Image)}
        self._most = len(items)
        self._sent: list[int] = []
        self._retries = Retries(call)

    @property
    def done(self) -> bool:
        return not self._images

    @property
    def results(self) -> list[Result]:
        return [item for item in self._items if isinstance(item, Result)]

    def request(self, *, with_timeout: bool = False) -> bytes:
        """`with_timeout` is for a stream, whose messages have no gRPC deadline of their own."""
        self._sent = list(self._images)[: self._most]
        template = self._template
        if with_timeout and (seconds := self.call.time_left()) is not None:
            template = pb.DetectRequest(timeout_ms=min(int(seconds * 1000) + 1, 2**32 - 1))
            template.MergeFrom(self._template)
        return messages.request_for(template, [self._images[i] for i in self._sent])

    def start(self, metadata: Metadata) -> tuple[Connection, Any]:
        """Sends `request()` as a `Detect` call, and gives its connection and future."""
        request, call = self.request(), self.call
        return call.pool.start(lambda c: c.detect.future(request, call.time_left(), metadata))

    def answered(self, response: pb.DetectResponse) -> float:
        """Takes the reply, and gives the seconds to wait before any further request."""
        if response.HasField("error"):
            return self._refused(messages.error_of(response.error))
        results = messages.results_of(response, [self._images[i].id for i in self._sent])
        errors = [result.error for result in results if result.error and result.error.retryable]
        pause = self._retries.pause(errors[0], self.call.retry_seconds) if errors else None
        for index, result in zip(self._sent, results, strict=True):
            if pause is None or not (result.error and result.error.retryable):
                self._items[index] = result
                del self._images[index]
        return pause or 0.0

    def failed(self, failure: grpc.RpcError, connection: Connection) -> float:
        """As `answered`, for a failed call. Raises if the request is not worth repeating."""
        error = messages.error_of_call(failure, connection.address)
        if error.code != ErrorCode.TOO_LARGE:
            return self._retries.pause_after(failure, connection)
        if messages.is_too_large_for_proxy(failure):
            size = sum(_wire_size(self._images[index]) for index in self._sent)
            self.call.pool.proxy_bytes = min(self.call.pool.proxy_bytes, size // 2)
        return self._refused(error)

    def _refused(self, error: DetectError) -> float:
        if error.code != ErrorCode.TOO_LARGE:
            if (pause := self._retries.pause(error, self.call.retry_seconds)) is None:
                raise error
            return pause
        # This replica's limits are below those we were told, or a proxy has its own.
        if len(self._sent) > 1:
            self._most = len(self._sent) // 2
        else:
            self._fail(self._sent, error)
        return 0.0

    def give_up(self, error: DetectError) -> None:
        """For a stream, which outlives the server's troubles, but not the caller's mistakes."""
        if not error.retryable and error.code not in _PASSING:
            raise error
        self._fail(list(self._images), error)

    def _fail(self, indices: list[int], error: DetectError) -> None:
        for index in indices:
            self._items[index] = Result(self._images.pop(index).id, error=error)


_PASSING = (ErrorCode.DEADLINE_EXCEEDED, ErrorCode.INTERNAL)


def read(source: Source, index: int, limits: Limits) -> Image | Result:
    return to_image(source, index, min(limits.max_image_bytes, limits.max_request_bytes))


def read_each(images: Sources, limits: Limits) -> Iterator[Image | Result]:
    return (read(source, index, limits) for index, source in enumerate(each_source(images)))


def split(
    call: Call, template: pb.DetectRequest, images: Iterable[Image | Result], limits: Limits
) -> Iterator[Batch]:
    """Takes images only as their batches are asked for."""
    most_images = min(REQUEST_IMAGES, limits.max_request_images, limits.max_queued_images)
    most_bytes = min(REQUEST_BYTES, limits.max_request_bytes, limits.max_queued_bytes)
    most_bytes -= template.ByteSize()
    items: list[Image | Result] = []
    total = 0
    for item in images:
        size = _wire_size(item) if isinstance(item, Image) else 0
        if items and total + size > min(most_bytes, call.pool.proxy_bytes):
            yield Batch(call, template, items)
            items, total = [], 0
        items.append(item)
        total += size
        if len(items) == most_images:
            yield Batch(call, template, items)
            items, total = [], 0
    if items:
        yield Batch(call, template, items)


def _wire_size(image: Image) -> int:
    return size_of(image.content) + messages.IMAGE_OVERHEAD
