"""The long-lived `DetectStream` calls that carry the frames of one `Client.stream`.

They are only the quick way. Whatever a stream fails to answer is sent again as a `Detect` call,
which has the precise errors, deadlines and balancing, and which every proxy passes.
"""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import grpc

from ssdserve.client import messages
from ssdserve.client.calls import Batch
from ssdserve.client.connection import Metadata
from ssdserve.client.pool import Connection, Pool
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.proto.detector_pb2 import DetectResponse

RENEW_SECONDS = 10.0  # a stream stays with one replica, so new ones would never get its frames
# After a stream breaks. A proxy that limits a call's bytes, as nginx does, breaks every one.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0


@dataclass(slots=True)
class Message:
    """A batch that was written to a stream."""

    batch: Batch
    stream: "_Stream"
    reply: SimpleQueue[DetectResponse | None] = field(default_factory=SimpleQueue)

    def settle(self) -> float:
        """Waits for the reply. Gives the seconds to wait before any further request."""
        try:
            response = self.reply.get(timeout=self.batch.call.time_left())
        except Empty:
            self.cancel()  # replies come in order, so the stream is of no more use
            raise DetectError(ErrorCode.DEADLINE_EXCEEDED, "no answer came in time") from None
        return 0.0 if response is None else self.batch.answered(response)

    def cancel(self) -> None:
        self.stream.cancel()


class Streams:
    """At most one on each connection, and a second only while the first is busy."""

    def __init__(self, pool: Pool, metadata: Metadata) -> None:
        self._pool = pool
        self._metadata = metadata
        self._open: dict[Connection, _Stream] = {}
        self._pause = _FIRST_PAUSE
        self._paused_until = 0.0

    def send(self, batch: Batch) -> Message | None:
        """None while streams are of no use."""
        now = time.monotonic()
        for connection, stream in list(self._open.items()):
            if stream.lost_frames and now >= self._paused_until:
                self._paused_until = now + self._pause
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            if stream.ended or now > stream.opened + RENEW_SECONDS:
                self._pause = self._pause if stream.ended else _FIRST_PAUSE
                self._open.pop(connection).finish()
        if now < self._paused_until or not self._pool.takes_streams:
            self.close()
            return None
        idle = next((c for c, stream in self._open.items() if not stream.unanswered), None)
        with self._pool.lease(idle) as connection:
            if connection not in self._open:
                self._open[connection] = _Stream(self._pool, connection, self._metadata)
            return self._open[connection].send(batch)
        return None

    def close(self) -> None:
        streams, self._open = self._open.values(), {}
        for stream in streams:
            stream.finish()


class _Stream:
    def __init__(self, pool: Pool, connection: Connection, metadata: Metadata) -> None:
        self.opened = time.monotonic()
        self.unanswered: deque[SimpleQueue[DetectResponse | None]] = deque()
        self.ended = self.lost_frames = False
        self._pool, self._connection = pool, connection
        self._lock = threading.Lock()
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._call = connection.detect_stream(iter(self._requests.get, None), metadata=metadata)
        connection.add_stream(self._call, self.finish)
        threading.Thread(target=self._read, name="ssdserve-replies", daemon=True).start()

    def send(self, batch: Batch) -> Message:
        message, request = Message(batch, self), batch.request(with_timeout=True)
        with self._lock:
            if not self.ended:
                self._connection.hold()
                self.unanswered.append(message.reply)
                self._requests.put(request)
                return message
        message.reply.put(None)
        return message

    def finish(self) -> None:
        """The server answers what it has, and then ends the call."""
        self.ended = True
        self._requests.put(None)

    def cancel(self) -> None:
        self.ended = True
        self._call.cancel()

    def _read(self) -> None:
        try:
            with suppress(IndexError):  # a reply to nothing
                for response in self._call:
                    self._answer(response)
        except grpc.RpcError as failure:
            if self.unanswered and messages.is_lost_connection(failure):
                self._pool.set_aside(self._connection)
        finally:
            self._end()

    def _answer(self, response: DetectResponse | None) -> None:
        reply = self.unanswered.popleft()
        self._connection.release()
        reply.put(response)

    def _end(self) -> None:
        with self._lock:
            self.lost_frames |= bool(self.unanswered)
            self.cancel()
            self.finish()
            while self.unanswered:
                self._answer(None)
