"""The blocking client."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, Self

import grpc

from ssdserve.client import messages
from ssdserve.client.calls import Batch, Call, Retries, read, split
from ssdserve.client.connection import DEFAULT_ADDRESS, Security
from ssdserve.client.pool import Pool
from ssdserve.client.window import STALE_SECONDS, Window
from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image
from ssdserve.limits import Limits
from ssdserve.proto import detector_pb2 as pb
from ssdserve.results import Result
from ssdserve.sources import Source, Sources, each_source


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
        batches = split(call, template, each_source(images), self._limits(call))
        first = list(islice(batches, 2))
        if len(first) == 1:  # needs no thread
            yield from self._send(first[0])
            return
        threads = ThreadPoolExecutor(self._pool.width, "ssdserve-client")
        answers: deque[Future[list[Result]]] = deque()
        try:
            for batch in chain(first, batches):
                answers.append(threads.submit(self._send, batch))
                while answers and (len(answers) >= self._pool.width or answers[0].done()):
                    yield from answers.popleft().result()
            while answers:
                yield from answers.popleft().result()
        finally:
            call.abandoned = True
            threads.shutdown(wait=False, cancel_futures=True)

    def stream(
        self,
        frames: Iterable[Source],
        model: str | None = None,
        timeout: float | None = None,
        *,
        max_in_flight: int = 4,
        drop_stale: bool = False,
        **options: Any,
    ) -> Iterator[Result]:
        """Each frame's result, in order and as soon as it is there. `timeout` is for each frame.

        A thread reads `frames`. With `drop_stale` it never waits, and of the frames that find no
        place only the newest is kept. An outage fails frames, not the stream.
        """
        template = messages.request_template(model, options)
        limits = self._limits(self._call.within(timeout))
        patience = min(STALE_SECONDS, self._call.retry_seconds)
        call = Call(self._pool, patience) if drop_stale else self._call

        def send(frame: Image | Result) -> Future[list[Result]]:
            return threads.submit(self._send_frame, Batch(call.within(timeout), template, [frame]))

        window = Window(max_in_flight, drop_stale, send)
        threads = ThreadPoolExecutor(max_in_flight, "ssdserve-stream")
        changed = threading.Condition()
        items = (read(frame, index, limits) for index, frame in enumerate(each_source(frames)))
        threading.Thread(target=_feed, args=(items, window, changed), daemon=True).start()
        try:
            while True:
                with changed:
                    changed.wait_for(window.has_news)
                if not window.answers:
                    break
                results = window.answers[0].result()
                with changed:
                    window.advance()
                    changed.notify_all()
                yield from results
            if window.source_error is not None:
                raise window.source_error
        finally:
            with changed:
                window.ended = True
                changed.notify_all()
            threads.shutdown(wait=False, cancel_futures=True)

    def list_models(self, timeout: float | None = None) -> ServerInfo:
        """The server's models, device and limits."""
        return self._describe(self._call.within(timeout))

    def close(self) -> None:
        for channel in self._pool.close():
            channel.close()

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
                    response = connection.stub.ListModels(
                        pb.ListModelsRequest(), timeout=call.time_left(), metadata=self._metadata
                    )
            except grpc.RpcError as failure:
                time.sleep(retries.pause_after(failure, connection))
            else:
                info = messages.info_of(response)
                self._pool.limits = info.limits
                return info

    def _send(self, batch: Batch) -> list[Result]:
        while not batch.done:
            try:
                with self._pool.lease() as connection:
                    response = connection.detect(
                        batch.request(), timeout=batch.call.time_left(), metadata=self._metadata
                    )
                pause = batch.answered(response)
            except grpc.RpcError as failure:
                pause = batch.failed(failure, connection)
            if pause:
                time.sleep(pause)
        return batch.results

    def _send_frame(self, batch: Batch) -> list[Result]:
        try:
            self._send(batch)
        except DetectError as error:
            batch.give_up(error)
        return batch.results


def _feed(
    frames: Iterator[Image | Result],
    window: Window[Future[list[Result]]],
    changed: threading.Condition,
) -> None:
    try:
        for frame in frames:
            with changed:
                if window.ended:
                    return
                window.offer(frame)
                changed.notify_all()
                changed.wait_for(window.wants_frame)
                if window.ended:
                    return
    except BaseException as error:  # raised in the caller's thread, after the results before it
        window.source_error = error
    finally:
        with changed:
            window.ended = True
            changed.notify_all()
