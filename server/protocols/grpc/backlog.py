"""Bounds the calls that wait inside gRPC, before any handler has seen them.

When the front end itself is the bottleneck, its own queue stays short while calls pile up there,
bytes and all. gRPC does not tell how many. So now and then the front end calls itself, and that
marker joins the same line. All that is taken before the marker returns was waiting ahead of it;
once that exceeds what may be queued, the rest is refused unread.

A refusal costs the event loop a third as much as a small call, so a flood of them would starve the
work. They get a share of the loop's time. What they leave fills the line, and at its end gRPC
turns calls away on threads of its own.
"""

import asyncio
import secrets
import sys
import time

import grpc

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits

MARKER_PEER = "unix"  # how the peer of a call through the marker's socket begins
_MARKER_SECONDS = 10
_MARKER_PAUSE = 0.02  # after it found the line full
_REFUSING_SHARE = 1 / 8  # of the time just spent taking calls
_LONGEST_REFUSAL = 0.0005  # the rest of a longer gap between two went to work that was under way


class Backlog:
    def __init__(self, limits: Limits) -> None:
        # Never below the defaults: a marker takes time even when nothing is ahead of it.
        self._most_images = max(limits.max_queued_images, Limits.max_queued_images)
        self._most_bytes = max(limits.max_queued_bytes, Limits.max_queued_bytes) // 2
        self._channel: grpc.aio.Channel | None = None
        self._marker: asyncio.Task[None] | None = None
        self._overtaken = False  # a whole queue's worth was taken ahead of the marker
        self._images = self._bytes = 0  # taken since the last refusal or marker, at `_since`
        self._since = time.monotonic()
        self._refusing_seconds = 0.0

    @property
    def options(self) -> list[tuple[str, int]]:
        """For the server. Long enough that our refusals come first; each call more holds memory."""
        most_calls = min(self._most_images * 5 // 4, 2**31 - 1)
        return [
            ("grpc.server.max_pending_requests", most_calls),
            ("grpc.server.max_pending_requests_hard_limit", most_calls),
        ]

    def attach(self, server: grpc.aio.Server) -> None:
        """A socket of its own, since a call to the shared port might reach another front end."""
        if sys.platform == "linux":
            address = f"unix-abstract:ssdserve-{secrets.token_hex(16)}"
            server.add_insecure_port(address)
            self._channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def check(self) -> None:
        if self._refusing_seconds > 0:
            before, self._since = self._since, time.monotonic()
            self._refusing_seconds -= min(self._since - before, _LONGEST_REFUSAL)
            raise DetectError(ErrorCode.OVERLOADED, "the server is too busy; try again shortly")

    def took(self, images: int, size: int) -> None:
        self._images += images or 1
        self._bytes += size
        if self._images > self._most_images or self._bytes > self._most_bytes:
            if self._marker is not None:
                self._overtaken = True
                self._take_after((time.monotonic() - self._since) * _REFUSING_SHARE)
            elif self._channel is not None:
                self._take_after(0)
                self._marker = asyncio.create_task(self._mark(self._channel))

    def _take_after(self, refusing_seconds: float) -> None:
        self._refusing_seconds, self._since = refusing_seconds, time.monotonic()
        self._images = self._bytes = 0

    async def _mark(self, channel: grpc.aio.Channel) -> None:
        """After refusals the next marker follows at once: the line has grown meanwhile."""
        while True:
            while not await _pass_through_line(channel):
                await asyncio.sleep(_MARKER_PAUSE)
            if not self._overtaken:
                break
            self._overtaken = False
            self._take_after(0)
        self._marker = None


async def _pass_through_line(channel: grpc.aio.Channel) -> bool:
    """There is no such method, and the refusal serves."""
    call = channel.unary_unary("/ssdserve.Backlog/Mark")(b"", timeout=_MARKER_SECONDS)
    return await call.code() != grpc.StatusCode.CANCELLED
