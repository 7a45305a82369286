"""Carries batches over gRPC."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import grpc

from ssdserve.calls.batching import Batching, ImageBatch
from ssdserve.calls.sources import content_of, path_of
from ssdserve.calls.transport import CallSettings, Start
from ssdserve.client import messages
from ssdserve.client.connection import Security
from ssdserve.client.exchange import Exchange
from ssdserve.client.pool import Pool, ServerConnection
from ssdserve.client.retries import Retries
from ssdserve.client.streams import Streams
from ssdserve.info import ServerInfo
from ssdserve.limits import MIB
from ssdserve.results import ResultBatch
from ssdserve.system.malloc import raise_trim_threshold
from ssdserve.system.threads import DaemonThreads, settle

# Several requests at once beat one large one, since reading, sending and detecting overlap. But
# each costs the client as much as 15 photos.
REQUEST_IMAGES = 48
REQUEST_BYTES = 6 * MIB
STALE_SECONDS = 1.0  # where stale frames are dropped, none is retried for longer
_INLINE_BYTES = MIB // 2  # sending less than this takes less time than waking a thread for it


class GrpcTransport:
    """gRPC copies and writes a request in the thread that starts it, so large requests start on
    threads of our own. No thread waits for a reply: gRPC calls back."""

    def __init__(
        self,
        address: str | Sequence[str],
        security: Security | None,
        connections: int,
        retry_seconds: float,
    ) -> None:
        raise_trim_threshold()
        security = security or Security()
        self._metadata = security.metadata
        self._pool = Pool(address, connections, security.channel)
        self._retry_seconds = retry_seconds
        self._ahead = 2 * connections * len(self._pool.addresses)
        self._threads = DaemonThreads(self._ahead, "ssdserve-sender")
        self.known_batching: Batching | None = None  # once any server has told its limits

    def info(self, call: CallSettings) -> ServerInfo:
        retries = Retries(self._pool, call, self._retry_seconds)
        while True:
            try:
                with self._pool.lease() as connection:
                    response, rpc = connection.list_models.with_call(
                        b"", call.time_left(), self._metadata
                    )
                    return self._learn(messages.info_of(response), rpc)
            except grpc.RpcError as failure:
                time.sleep(retries.pause_after(failure, connection))

    def _learn(self, info: ServerInfo, rpc: grpc.Call) -> ServerInfo:
        # Ray Serve's proxy adds this trailer. It balances and scales by the call.
        self._pool.takes_streams = "request_id" not in dict(rpc.trailing_metadata() or ())
        self._pool.has_answered, limits = True, info.limits
        self.known_batching = Batching(
            min(REQUEST_IMAGES, limits.max_request_images, limits.max_queued_images),
            min(REQUEST_BYTES, limits.max_request_bytes, limits.max_queued_bytes),
            self._ahead,
            min(limits.max_image_bytes, limits.max_request_bytes),
        )
        return info

    def batching(self, call: CallSettings) -> Batching:
        while self.known_batching is None:
            self.info(call)
        return self.known_batching

    def read(self, source: Any, lasting: bool) -> Any:
        """A list's files are left to the threads that send them."""
        if lasting and (path := path_of(source)) is not None:
            return path
        return content_of(source, self.batching(CallSettings()).max_image_bytes, lasting)

    def answer(self, images: ImageBatch, call: CallSettings) -> ResultBatch:
        """A blocking call wakes no other thread, so it is the quickest."""
        exchange = self._exchange(images, call, self._retry_seconds)
        while (request := exchange.next_request()) is not None:
            pause = 0.0
            with self._pool.lease() as connection:
                reply = partial(connection.detect, request, call.time_left(), self._metadata)
                pause = exchange.take(reply, connection)
            if pause:
                time.sleep(pause)
        return exchange.results()

    def start(self, images: ImageBatch, call: CallSettings) -> Future[ResultBatch]:
        return self._start(self._retry_seconds, None, images, call)

    @contextmanager
    def streaming(self, drop_stale: bool) -> Iterator[Start]:
        patience = min(STALE_SECONDS, self._retry_seconds) if drop_stale else self._retry_seconds
        with closing(Streams(self._pool, self._metadata)) as streams:
            yield partial(self._start, patience, streams)

    def close(self) -> None:
        self._pool.close()
        self._threads.close()

    def _exchange(self, images: ImageBatch, call: CallSettings, patience: float) -> Exchange:
        return Exchange(images, self.batching(call), Retries(self._pool, call, patience))

    def _start(
        self, patience: float, streams: Streams | None, images: ImageBatch, call: CallSettings
    ) -> Future[ResultBatch]:
        exchange = self._exchange(images, call, patience)
        future: Future[ResultBatch] = Future()
        # Only a call of its own has a deadline that holds when the server is silent.
        send = partial(self._send, exchange, future, streams if call.deadline is None else None)
        if exchange.is_within(_INLINE_BYTES):
            send()
        else:
            self._threads.submit(send)
        return future

    def _send(
        self, exchange: Exchange, future: Future[ResultBatch], streams: Streams | None = None
    ) -> None:
        try:
            if future.cancelled():
                return
            if (request := exchange.next_request()) is None:
                settle(future, exchange.results())
                return
            connection, reply = (streams and streams.send(request)) or self._pool.start(
                lambda c: c.detect.future(request, exchange.call.time_left(), self._metadata)
            )
            future.add_done_callback(lambda _: reply.cancel())
            reply.add_done_callback(partial(self._received, exchange, future, connection))
        except Exception as error:
            settle(future, error)

    def _received(
        self,
        exchange: Exchange,
        future: Future[ResultBatch],
        connection: ServerConnection,
        reply: Any,
    ) -> None:
        """Runs in a thread that other replies need too, so it sends nothing itself."""
        try:
            pause = exchange.take(reply.result, connection)
            if exchange.done:
                settle(future, exchange.results())
            else:
                self._threads.submit(partial(self._send, exchange, future), after=pause)
        except Exception as error:
            settle(future, error)
