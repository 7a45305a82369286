"""A client's connections, and the choice of one for each request."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from ssdserve.client.connection import addresses_of
from ssdserve.errors import SetupError, invalid
from ssdserve.limits import Limits
from ssdserve.proto.detector_pb2 import DetectResponse, ListModelsResponse

SET_ASIDE_SECONDS = 2.0
_SERVICE = "/ssdserve.v1.Detector/"


class Connection:
    """Its methods take requests that are serialised already."""

    def __init__(self, address: str, channel: Any) -> None:
        self.address = address
        self.channel = channel
        self.in_flight = 0
        read = DetectResponse.FromString
        self.detect = channel.unary_unary(_SERVICE + "Detect", None, read)
        self.detect_stream = channel.stream_stream(_SERVICE + "DetectStream", None, read)
        read_models = ListModelsResponse.FromString
        self.list_models = channel.unary_unary(_SERVICE + "ListModels", None, read_models)


class Pool:
    """Several connections an address, since one connection reaches only one front end."""

    def __init__(
        self,
        address: str | Sequence[str],
        each: int,
        open_channel: Callable[[str], Any],
        *,
        always_polls: bool = False,
    ) -> None:
        """`always_polls`: an open channel keeps a thread inside gRPC, as asyncio's does."""
        if each < 1:
            raise SetupError(f"connections is {each}; it must be at least 1")
        self.addresses = addresses_of(address)
        self.limits: Limits | None = None  # known once any server has answered
        self.proxy_bytes = sys.maxsize  # of a request, once a proxy has refused one as too large
        self.takes_streams = True
        self.open_calls: set[object] = set()  # those that run while their caller goes on
        self.closed = False
        self.width = 2 * each * len(self.addresses)  # requests in flight for one long list
        self._each = each
        self._open_channel = open_channel
        self._always_polls = always_polls
        self._connections: list[Connection] = []
        self._aside_until = dict.fromkeys(self.addresses, 0.0)
        self._lock = threading.RLock()  # garbage collection may cancel a call while it is held
        _POOLS.add(self)

    def acquire(self, connection: Connection | None = None) -> Connection:
        """Unless one is given, the least busy of a working address, and the longest unused."""
        check_fork()
        with self._lock:
            if self.closed:
                raise invalid("the client is closed")
            if not self._connections:
                addresses = self.addresses * self._each
                self._connections = [Connection(a, self._open_channel(a)) for a in addresses]
            now = time.monotonic()
            connection = connection or min(
                self._connections,
                key=lambda c: (max(self._aside_until[c.address], now), c.in_flight),
            )
            self._connections.remove(connection)
            self._connections.append(connection)
            connection.in_flight += 1
        return connection

    def release(self, connection: Connection) -> None:
        with self._lock:
            connection.in_flight -= 1

    @contextmanager
    def lease(self) -> Iterator[Connection]:
        connection = self.acquire()
        try:
            yield connection
        finally:
            self.release(connection)

    def set_aside(self, connection: Connection) -> bool:
        """Avoids a failing address for a while. True if another is not known to fail."""
        now = time.monotonic()
        self._aside_until[connection.address] = now + SET_ASIDE_SECONDS
        return min(self._aside_until.values()) <= now

    def close(self) -> list[Any]:
        """Gives the channels, for the client to close in its own way."""
        with self._lock:
            self.closed = True
            connections, self._connections = self._connections, []
        return [connection.channel for connection in connections]

    def _leave_parent(self) -> None:
        global _forked_in_use
        in_use = (self._always_polls or c.in_flight for c in self._connections)
        _forked_in_use |= bool(self.open_calls) or any(in_use)
        _INHERITED.extend((*self._connections, *self.open_calls))
        self._connections, self.open_calls, self._lock = [], set(), threading.RLock()


_POOLS: WeakSet[Pool] = WeakSet()
_INHERITED: list[object] = []  # kept for ever: closing a parent's channel or call may hang
_forked_in_use = False


def check_fork() -> None:
    """gRPC prepares for a fork only if no thread is inside it (its doc/fork_support.md). If one
    was, any call in the child may hang or crash, on a new channel too."""
    if _forked_in_use:
        raise SetupError(
            "this process was forked while a Client had a call under way or an AsyncClient was "
            "open, and gRPC cannot be used after that. Fork first, or start processes with "
            "multiprocessing's 'spawn' or 'forkserver' method"
        )


def _after_fork() -> None:
    for pool in _POOLS:
        pool._leave_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
