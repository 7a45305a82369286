"""A client's connections, the choice of one for each request, and their rest during a fork."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import grpc

from ssdserve.client.connection import addresses_of
from ssdserve.errors import SetupError, invalid
from ssdserve.proto.detector_pb2 import DetectResponse, ListModelsResponse

SET_ASIDE_SECONDS = 2.0
FORK_SECONDS = 1.0  # that a fork waits for replies
_SERVICE = "/ssdserve.v1.Detector/"


class ServerConnection:
    """Its methods take requests that are serialised already."""

    def __init__(self, address: str, channel: grpc.Channel) -> None:
        self.address = address
        self.in_flight = 0
        self.streams: set[Callable[[], None]] = set()  # for each open one, what finishes it
        self.closed = False
        self._channel = channel
        read = DetectResponse.FromString
        self.detect = channel.unary_unary(_SERVICE + "Detect", None, read)
        self.detect_stream = channel.stream_stream(_SERVICE + "DetectStream", None, read)
        read_models = ListModelsResponse.FromString
        self.list_models = channel.unary_unary(_SERVICE + "ListModels", None, read_models)

    def hold(self) -> None:
        """Counts it as busy until `release`."""
        with _changed:
            self.in_flight += 1

    def release(self) -> None:
        with _changed:
            self.in_flight -= 1
            _changed.notify_all()

    def add_stream(self, call: grpc.Future, finish: Callable[[], None]) -> None:
        def ended(_: object) -> None:
            with _changed:
                self.streams.remove(finish)
                _changed.notify_all()

        with _changed:
            self.streams.add(finish)
        call.add_done_callback(ended)

    def close(self) -> None:
        """Cancels its calls and waits for their callbacks, so the pools' lock must be free."""
        self.closed = True
        self._channel.close()


class Pool:
    """Several connections an address, since one connection reaches only one front end."""

    def __init__(
        self, address: str | Sequence[str], each: int, open_channel: Callable[[str], grpc.Channel]
    ) -> None:
        if each < 1:
            raise SetupError(f"connections is {each}; it must be at least 1")
        self.addresses = addresses_of(address)
        self.has_answered = False
        self.proxy_bytes = sys.maxsize  # of a request, once a proxy has refused one as too large
        self.takes_streams = True
        self.closed = False
        self._each = each
        self._open_channel = open_channel
        self._connections: list[ServerConnection] = []
        self._aside_until = dict.fromkeys(self.addresses, 0.0)
        with _changed:
            _POOLS.add(self)

    @contextmanager
    def lease(self, connection: ServerConnection | None = None) -> Iterator[ServerConnection]:
        """Unless one is given, the least busy of a working address, and the longest unused.

        If it is closed before the block has begun its call, the block is left without an error.
        """
        with _changed:
            _changed.wait_for(_no_other_forks)
            if self.closed:
                raise invalid("the client is closed")
            if not self._connections:
                _keep_grpc_running()
                addresses = self.addresses * self._each
                self._connections = [ServerConnection(a, self._open_channel(a)) for a in addresses]
            if connection is None or connection not in self._connections:
                now = time.monotonic()
                connection = min(
                    self._connections,
                    key=lambda c: (max(self._aside_until[c.address], now), c.in_flight),
                )
            self._connections.remove(connection)
            self._connections.append(connection)
            connection.hold()
        try:
            yield connection
        except ValueError:
            if not connection.closed:
                raise
        finally:
            connection.release()

    def start(self, begin: Callable[[ServerConnection], Any]) -> tuple[ServerConnection, Any]:
        """Gives the connection and the future of a call that runs while its caller goes on."""
        future = None
        while future is None:
            with self.lease() as connection:
                future = begin(connection)
                connection.hold()
        future.add_done_callback(lambda _: connection.release())
        return connection, future

    def set_aside(self, connection: ServerConnection) -> bool:
        """Avoids a failing address for a while. True if another is not known to fail."""
        now = time.monotonic()
        self._aside_until[connection.address] = now + SET_ASIDE_SECONDS
        return min(self._aside_until.values()) <= now

    def close(self) -> None:
        with _changed:
            _changed.wait_for(_no_other_forks)
            self.closed, connections = True, self._connections
            for connection in connections:
                connection.hold()  # a fork waits for this too
        for connection in connections:
            connection.close()
            connection.release()
        self._connections = []


_changed = threading.Condition()  # re-entrant: garbage collection may cancel a call under it
_forking: set[int] = set()  # the thread that is about to fork, if any
_POOLS: WeakSet[Pool] = WeakSet()
_INHERITED: list[ServerConnection] = []  # kept for ever: closing a parent's channel may hang


@cache
def _keep_grpc_running() -> grpc.Channel:
    """A channel that never connects. With its last channel gRPC shuts down, partly in the
    background, and a child that is forked meanwhile hangs as it opens its first."""
    return grpc.insecure_channel("unix:unused")


def _no_other_forks() -> bool:
    return not _forking or threading.get_ident() in _forking


def _before_fork() -> None:
    """Lets the calls under way end, cancels those that are slow to, and holds new ones back.

    gRPC supports a fork only while no thread is inside it (its doc/fork_support.md). Otherwise the
    child crashes as it fails the calls it inherits, by waking threads that it does not have. This
    can go once grpcio survives that, the aim of https://github.com/grpc/grpc/issues/15334.
    """
    with _changed:
        _changed.wait_for(_no_other_forks)
        _forking.add(threading.get_ident())
        connections = [connection for pool in _POOLS for connection in pool._connections]
        if _changed.wait_for(lambda: _wind_down(connections), FORK_SECONDS):
            return
        slow = [pool for pool in _POOLS if not _wind_down(pool._connections)]
        cancelled = [connection for pool in slow for connection in pool._connections]
        for pool in slow:
            pool._connections = []
    for connection in cancelled:
        connection.close()
    with _changed:  # bounded, since a signal handler may fork in the middle of its thread's call
        _changed.wait_for(lambda: _wind_down(connections), FORK_SECONDS)


def _wind_down(connections: list[ServerConnection]) -> bool:
    """Finishes their streams. True once they carry no call."""
    for finish in [finish for connection in connections for finish in connection.streams]:
        finish()
    return not any(connection.in_flight or connection.streams for connection in connections)


def _after_fork_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    for pool in _POOLS:
        _INHERITED.extend(pool._connections)
        pool._connections = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
