"""Accepts HTTP connections, and sees to it that none holds a descriptor for nothing.

Every wait for a caller has a deadline. At the bound, a newcomer takes the place of the connection
that has been silent longest, so callers who say nothing cannot shut out those who do.
"""

import asyncio
import logging
import math
import socket
import ssl
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

log = logging.getLogger(__name__)
# Bytes that are not HTTP get a 400 from aiohttp. Its traceback for them is no fault of ours.
log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))

_IDLE_SECONDS = 620  # above load balancers' own, so that they are the ones to hang up
_TICK_SECONDS = 0.5
_ACCEPTS_A_TURN = 32


class Listener:
    def __init__(self, runner: web.AppRunner, most: int, read_timeout: float) -> None:
        self.runner = runner
        self.read_timeout = read_timeout
        self.tls: ssl.SSLContext | None = None  # for connections to come
        # The longest silent comes first.
        self.connections: OrderedDict[HttpConnection, None] = OrderedDict()
        self._most = most
        self._loop = asyncio.get_running_loop()

    def start(self, host: str, port: int) -> None:
        self._socket = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=4096,
            reuse_port=True,  # the supervisor has made sure that the port is ours alone
            dualstack_ipv6=host == "::",  # as the gRPC port is
        )
        self._socket.setblocking(False)
        self._paused = True
        self._tick()

    def stop(self) -> None:
        """Takes no more connections."""
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._paused = False

    def _tick(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self.connections if each.deadline < now]:
            connection.drop()
        if self._paused:
            self._paused = False
            self._loop.add_reader(self._socket.fileno(), self._accept)
        self._loop.call_later(_TICK_SECONDS, self._tick)

    def _accept(self) -> None:
        # Few enough that a newcomer has been heard before it is the longest silent.
        for _ in range(min(_ACCEPTS_A_TURN, self._most // 8 + 1)):
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                self._loop.remove_reader(self._socket.fileno())
                self._paused = True
                return
            if len(self.connections) < self._most or self._make_room():
                self.connections[HttpConnection(self, accepted)] = None
            else:
                accepted.close()

    def _make_room(self) -> bool:
        for connection in self.connections:
            if not connection.awaits_answer:
                connection.drop()
                return True
        return False


class HttpConnection(web.RequestHandler):
    def __init__(self, listener: Listener, accepted: socket.socket) -> None:
        assert listener.runner.server is not None
        super().__init__(
            listener.runner.server,
            loop=asyncio.get_running_loop(),
            logger=log,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
        )
        self.deadline = time.monotonic() + listener.read_timeout
        self._listener = listener
        self._socket = accepted
        self._answering: web.BaseRequest | None = None
        self._idle = False
        self._opening = asyncio.create_task(self._open())

    @property
    def awaits_answer(self) -> bool:
        """The caller has said all that it has to, and the delay is ours."""
        return self._answering is not None and self._answering.content.is_eof()

    def begin(self, request: web.BaseRequest) -> None:
        """Its headers are here. Whoever reads the body has a deadline for that."""
        self._answering, self._idle, self.deadline = request, False, math.inf

    def reply(self, seconds: float) -> None:
        """The caller has that long to take the reply."""
        self._answering, self.deadline = None, time.monotonic() + seconds

    def end(self) -> None:
        self._idle, self.deadline = True, time.monotonic() + _IDLE_SECONDS

    def drop(self) -> None:
        """The transport sees the socket end, in a TLS handshake too, and closes it."""
        self._listener.connections.pop(self, None)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self.transport is not None:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._idle:  # the next request's headers have begun
            self._idle, self.deadline = False, time.monotonic() + self._listener.read_timeout
        if self in self._listener.connections:
            self._listener.connections.move_to_end(self)
        super().data_received(data)

    def connection_lost(self, exc: Any) -> None:
        self._listener.connections.pop(self, None)
        super().connection_lost(exc)

    async def _open(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: self, self._socket, ssl=self._listener.tls)
        except OSError:
            self._listener.connections.pop(self, None)
            self._socket.close()
