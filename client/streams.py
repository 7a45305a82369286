"""The long-lived `DetectStream` calls that carry the frames of one `stream`.

They are only the quick way. Whatever a stream fails to answer is sent again as a `Detect` call,
which has the precise errors, deadlines and balancing, and which every proxy passes.
"""

import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

import grpc

from ssdserve.client import messages
from ssdserve.client.connection import Metadata
from ssdserve.client.pool import Pool, ServerConnection
from ssdserve.proto.detector_pb2 import DetectResponse
from ssdserve.system.backoff import pauses
from ssdserve.system.threads import settle

RENEW_SECONDS = 10.0  # a stream stays with one replica, so new ones would never get its frames
# After a stream breaks. A proxy that limits a call's bytes, as nginx does, breaks every one.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0

StreamReply = Future[DetectResponse | None]  # None if the stream broke


class Streams:
    """At most one on each connection, and a second only while the first is busy."""

    def __init__(self, pool: Pool, metadata: Metadata) -> None:
        self._pool = pool
        self._metadata = metadata
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._open: dict[ServerConnection, _DetectStream] = {}
        self._pauses = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
        self._paused_until = 0.0

    def send(self, request: bytes) -> tuple[ServerConnection, StreamReply] | None:
        """None while streams are of no use."""
        with self._lock:
            if not self._review():
                return None
            idle = next((c for c, stream in self._open.items() if not stream.unanswered), None)
            with self._pool.lease(idle) as connection:
                if connection not in self._open:
                    self._open[connection] = _DetectStream(self._pool, connection, self._metadata)
                return connection, self._open[connection].send(request)
        return None

    def close(self) -> None:
        if os.getpid() != self._process:  # the streams are the parent's
            return
        with self._lock:
            self._paused_until = float("inf")
            for stream in self._open.values():
                stream.cancel() if stream.unanswered else stream.finish()

    def _review(self) -> bool:
        """Lets go of the streams that are broken or old. Tells whether to use streams now."""
        now = time.monotonic()
        if now >= self._paused_until and any(stream.broken for stream in self._open.values()):
            self._paused_until = now + next(self._pauses)
        usable = now >= self._paused_until and self._pool.takes_streams
        for connection, stream in list(self._open.items()):
            if old := not stream.ended and now > stream.opened + RENEW_SECONDS:
                self._pauses = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
            if old or stream.ended or not usable:
                self._open.pop(connection).finish()
        return usable


class _DetectStream:
    def __init__(self, pool: Pool, connection: ServerConnection, metadata: Metadata) -> None:
        self.opened = time.monotonic()
        self.unanswered: deque[StreamReply] = deque()
        self.ended = self.broken = False
        self._pool, self._connection = pool, connection
        self._lock = threading.Lock()
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._call = connection.detect_stream(iter(self._requests.get, None), metadata=metadata)
        connection.add_stream(self._call, self.finish)
        threading.Thread(target=self._read, name="ssdserve-replies", daemon=True).start()

    def send(self, request: bytes) -> StreamReply:
        reply: StreamReply = Future()
        with self._lock:
            if not self.ended:
                self._connection.hold()
                self.unanswered.append(reply)
                self._requests.put(request)
                return reply
        reply.set_result(None)
        return reply

    def finish(self) -> None:
        """The server answers what it has, and then ends the call."""
        self.ended = True
        self._requests.put(None)

    def cancel(self) -> None:
        self.finish()
        self._call.cancel()

    def _read(self) -> None:
        try:
            with suppress(IndexError):  # a reply to nothing
                for response in self._call:
                    self._answer(response)
        except grpc.RpcError as failure:
            self.broken = True
            if self.unanswered and messages.is_lost_connection(failure):
                self._pool.set_aside(self._connection)
        finally:
            with self._lock:
                self.cancel()
            while self.unanswered:
                self._answer(None)

    def _answer(self, response: DetectResponse | None) -> None:
        reply = self.unanswered.popleft()
        self._connection.release()
        settle(reply, response)
