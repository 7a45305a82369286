"""Bounds the calls that wait inside gRPC, before any handler has seen them.

When the front end itself is the bottleneck, its own queue stays short while calls pile up there,
bytes and all. gRPC does not tell how many. So now and then the front end calls itself, and that
marker joins the same line. All that is taken before the marker returns was waiting ahead of it;
once that exceeds what may be queued, the rest is refused unread.
"""

import asyncio
import secrets
import sys
from contextlib import suppress

import grpc

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits

MARKER_PEER = "unix"  # how the peer of a call through the marker's socket begins
_MARKER_SECONDS = 10


class Backlog:
    def __init__(self, limits: Limits) -> None:
        # Never below the defaults: a marker takes time even when nothing is ahead of it.
        self._most_images = max(limits.max_queued_images, Limits.max_queued_images)
        self._most_bytes = max(limits.max_queued_bytes, Limits.max_queued_bytes) // 2
        self._images = self._bytes = 0  # taken since the last marker was sent
        self._channel: grpc.aio.Channel | None = None
        self._marker: asyncio.Task[None] | None = None
        self._refusing = False

    def attach(self, server: grpc.aio.Server) -> None:
        """A socket of its own, since a call to the shared port might reach another front end."""
        if sys.platform == "linux":
            address = f"unix-abstract:ssdserve-{secrets.token_hex(16)}"
            server.add_insecure_port(address)
            self._channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def check(self) -> None:
        if self._refusing:
            raise DetectError(ErrorCode.OVERLOADED, "the server is too busy; try again shortly")

    def took(self, images: int, size: int) -> None:
        self._images += images
        self._bytes += size
        if self._images > self._most_images or self._bytes > self._most_bytes:
            if self._marker is not None:
                self._refusing = True
            elif self._channel is not None:
                self._images = self._bytes = 0
                self._marker = asyncio.create_task(self._mark(self._channel))

    async def _mark(self, channel: grpc.aio.Channel) -> None:
        """After refusals the next marker follows at once: the line has grown meanwhile."""
        call = channel.unary_unary("/ssdserve.Backlog/Mark")
        while True:
            with suppress(grpc.RpcError):  # there is no such method, and the refusal serves
                await call(b"", timeout=_MARKER_SECONDS)
            if not self._refusing:
                break
            self._refusing = False
            self._images = self._bytes = 0
        self._marker = None
