"""The blocking client."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Self

import grpc

from ssdserve.calls.frame_window import stream_results
from ssdserve.calls.sources import Source, Sources
from ssdserve.client import messages
from ssdserve.client.calls import Batch, Call, Retries, read_each, split
from ssdserve.client.connection import DEFAULT_ADDRESS, Metadata, Security
from ssdserve.client.pool import Pool
from ssdserve.client.streams import Message, Streams
from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image
from ssdserve.limits import Limits
from ssdserve.results import Result


class Client:
    """Calls one server or balances over several. Threads may share one.

    `retry_seconds` bounds how long a request is repeated while a server is busy or restarting.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        security: Security | None = None,
        *,
        connections: int = 4,
        retry_seconds: float = 30.0,
    ) -> None:
        security = security or Security()
        self._metadata = security.metadata
        self._pool = Pool(address, connections, security.channel)
        self._call = Call(self._pool, retry_seconds)

    def detect(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Result]:
        """One result an image, in order. A bad image fails alone; a bad request raises."""
        return list(self.detect_iter(images, model, timeout, **options))

    def detect_iter(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """As `detect`, in flat memory however many images there are."""
        template = messages.request_template(model, options)
        call = self._call.within(timeout)
        limits = self._limits(call)
        batches = split(call, template, read_each(images, limits), limits)
        first = list(islice(batches, 2))
        if len(first) == 1:  # a blocking call is the quickest
            yield from self._finish(first[0])
            return
        sent: deque[_Request] = deque()
        try:
            for batch in chain(first, batches):
                sent.append(_Request(batch, self._metadata))
                while sent and (len(sent) >= self._pool.width or sent[0].done()):
                    yield from self._finish(sent[0].batch, sent[0].settle())
                    sent.popleft()
            while sent:
                yield from self._finish(sent[0].batch, sent[0].settle())
                sent.popleft()
        finally:
            for request in sent:
                request.cancel()

    def stream(
        self,
        frames: Iterable[Source],
        model: str | None = None,
        timeout: float | None = None,
        *,
        max_in_flight: int | None = None,
        drop_stale: bool = False,
        **options: Any,
    ) -> Iterator[Result]:
        """Each frame's result, in order and as soon as it is there. `timeout` is for each frame.

        A thread reads `frames`. With `drop_stale` it never waits, and of the frames that find no
        place only the newest is kept. An outage fails frames, not the stream.
        """
        template = messages.request_template(model, options)
        limits = self._limits(self._call.within(timeout))
        call = self._call.for_frames(drop_stale)
        streams = Streams(self._pool, self._metadata)

        def submit(group: list[Image | Result]) -> list[Message | _Request]:
            return [
                (None if batch.done else streams.send(batch)) or _Request(batch, self._metadata)
                for batch in split(call.within(timeout), template, group, limits)
            ]

        def collect(sent: list[Message | _Request]) -> list[Result]:
            for attempt in sent:
                try:
                    self._finish(attempt.batch, attempt.settle())
                except DetectError as error:
                    attempt.batch.give_up(error)
            return [result for attempt in sent for result in attempt.batch.results]

        def cancel(sent: list[Message | _Request]) -> None:
            for attempt in sent:
                attempt.cancel()

        items = read_each(frames, limits)
        try:
            yield from stream_results(items, submit, collect, max_in_flight, drop_stale, cancel)
        finally:
            streams.close()

    def list_models(self, timeout: float | None = None) -> ServerInfo:
        """The server's models, device and limits."""
        return self._describe(self._call.within(timeout))

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _limits(self, call: Call) -> Limits:
        return self._pool.limits or self._describe(call).limits

    def _describe(self, call: Call) -> ServerInfo:
        retries = Retries(call)
        while True:
            try:
                with self._pool.lease() as connection:
                    response, rpc = connection.list_models.with_call(
                        b"", timeout=call.time_left(), metadata=self._metadata
                    )
                    info = messages.info_of(response)
                    # Ray Serve's proxy adds this trailer. It balances and scales by the call.
                    trailers = dict(rpc.trailing_metadata() or ())
                    self._pool.takes_streams = "request_id" not in trailers
                    self._pool.limits = info.limits
                    return info
            except grpc.RpcError as failure:
                time.sleep(retries.pause_after(failure, connection))

    def _finish(self, batch: Batch, pause: float = 0.0) -> list[Result]:
        """Every retry is made here, in the caller's thread, so none outlives the caller."""
        while not batch.done:
            if pause:
                time.sleep(pause)
            try:
                with self._pool.lease() as connection:
                    response = connection.detect(
                        batch.request(), timeout=batch.call.time_left(), metadata=self._metadata
                    )
                    pause = batch.answered(response)
            except grpc.RpcError as failure:
                pause = batch.failed(failure, connection)
        return batch.results


class _Request:
    """A batch's first `Detect` call, which runs while the caller goes on."""

    def __init__(self, batch: Batch, metadata: Metadata) -> None:
        self.batch = batch
        self._future = None
        if not batch.done:  # else none of its files could be read
            self._connection, self._future = batch.start(metadata)

    def done(self) -> bool:
        return self._future is None or self._future.done()

    def settle(self) -> float:
        """Waits for the reply. Gives the seconds to wait before any further request."""
        try:
            return 0.0 if self._future is None else self.batch.answered(self._future.result())
        except grpc.RpcError as failure:
            return self.batch.failed(failure, self._connection)

    def cancel(self) -> None:
        if self._future is not None:
            self._future.cancel()
