"""One connection, used for unary calls or as one stream. Bytes in, bytes out."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

import grpc

from ssdserve.client.messages import error_of_call
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.scripts.loadtest.plan import Target

_SERVICE = "/ssdserve.v1.Detector/"


class Link:
    """Each call gives the serialised reply, or raises a DetectError. Nothing is retried."""

    def __init__(self, target: Target, address: str) -> None:
        self.in_flight = 0
        self.channel = target.security.aio_channel(address)
        self._address, self._timeout = address, target.timeout
        self._metadata = target.security.metadata
        self._detect = self.channel.unary_unary(_SERVICE + "Detect")
        self._stream: _Stream | None = None

    async def call(self, payload: bytes) -> bytes:
        try:
            return await self._detect(payload, timeout=self._timeout, metadata=self._metadata)
        except grpc.RpcError as failure:
            raise error_of_call(failure, self._address) from None

    async def call_on_stream(self, payload: bytes) -> bytes:
        if self._stream is None or self._stream.reader.done():
            self._stream = _Stream(self.channel, self._metadata, self._address)
        try:
            async with asyncio.timeout(self._timeout):
                return await self._stream.send(payload)
        except TimeoutError:
            raise DetectError(ErrorCode.DEADLINE_EXCEEDED, "no reply on the stream") from None

    async def end_stream(self) -> None:
        """So that requests which timed out in one step are not in the way of the next."""
        if self._stream is not None:
            self._stream.call.cancel()
            await asyncio.wait([self._stream.reader])
            self._stream = None


class _Stream:
    """Requests do not wait for earlier replies; replies come in order."""

    def __init__(
        self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...], address: str
    ) -> None:
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()
        self._unanswered: deque[asyncio.Future[bytes]] = deque()
        method = channel.stream_stream(_SERVICE + "DetectStream")
        self.call = method(self._payloads(), metadata=metadata)
        self.reader = asyncio.create_task(self._read(address))

    def send(self, payload: bytes) -> asyncio.Future[bytes]:
        self._unsent.put_nowait(payload)
        self._unanswered.append(asyncio.get_running_loop().create_future())
        return self._unanswered[-1]

    async def _payloads(self) -> AsyncIterator[bytes]:
        while True:
            yield await self._unsent.get()

    async def _read(self, address: str) -> None:
        error = DetectError(ErrorCode.UNAVAILABLE, "the server ended the stream")
        try:
            async for reply in self.call:
                if not self._unanswered:
                    error = DetectError(ErrorCode.INTERNAL, "a reply to no request")
                    break
                if not (waiting := self._unanswered.popleft()).done():
                    waiting.set_result(reply)
        except grpc.RpcError as failure:
            error = error_of_call(failure, address)
        finally:
            self.call.cancel()
            for waiting in self._unanswered:
                if not waiting.done():
                    waiting.set_exception(error)
