"""One connection, used for unary calls or as one stream. Bytes in, bytes out."""

import asyncio
import json
import warnings
from collections import deque
from collections.abc import AsyncIterator

import grpc

from ssdserve.client.messages import error_of_call
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.scripts.loadtest.plan import Endpoint
from ssdserve.scripts.loadtest.protocols import HttpFormat

_STREAM = "/ssdserve.v1.Detector/DetectStream"


class GrpcLink:
    """Each call gives the serialised reply, or raises a DetectError. Nothing is retried."""

    def __init__(self, target: Endpoint, address: str, path: str) -> None:
        self.in_flight = 0
        self.channel = target.security.aio_channel(address)
        self._address, self._timeout = address, target.timeout
        self._metadata = target.security.metadata
        self._detect = self.channel.unary_unary(path)
        self._stream: _Stream | None = None

    async def connect(self) -> None:
        await self.channel.channel_ready()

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


class HttpLink:
    """The same for HTTP, which opens a connection for each request that is in flight."""

    def __init__(self, target: Endpoint, address: str, path: str) -> None:
        import aiohttp  # slow to load

        self.in_flight = 0
        self._failures = aiohttp.ClientError, TimeoutError
        self._url = f"http://{address}{path}"
        self._session = aiohttp.ClientSession(
            headers={"Content-Type": HttpFormat.content_type},
            timeout=aiohttp.ClientTimeout(target.timeout),
        )
        warnings.filterwarnings("ignore", "Sending a large body")

    async def connect(self) -> None:
        pass

    async def call(self, payload: bytes) -> bytes:
        try:
            async with self._session.post(self._url, data=payload) as reply:
                body = await reply.read()
        except self._failures as failure:
            raise DetectError(ErrorCode.UNAVAILABLE, str(failure)) from None
        if not reply.ok:
            error = json.loads(body)["error"]
            raise DetectError(ErrorCode(error["code"]), error["message"])
        return body

    call_on_stream = call

    async def end_stream(self) -> None:
        pass


class _Stream:
    """Requests do not wait for earlier replies; replies come in order."""

    def __init__(
        self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...], address: str
    ) -> None:
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()
        self._unanswered: deque[asyncio.Future[bytes]] = deque()
        method = channel.stream_stream(_STREAM)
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
