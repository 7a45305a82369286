"""A client's connections, and the choice of one for each request."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ssdserve.client.connection import addresses_of
from ssdserve.errors import DetectError, ErrorCode, SetupError
from ssdserve.limits import Limits
from ssdserve.proto.detector_pb2 import DetectResponse
from ssdserve.proto.detector_pb2_grpc import DetectorStub

SET_ASIDE_SECONDS = 2.0
_DETECT = "/ssdserve.v1.Detector/Detect"


@dataclass(eq=False)
class Connection:
    address: str
    channel: Any
    stub: DetectorStub
    detect: Any  # `stub.Detect` for a request that is serialised already
    in_flight: int = 0


class Pool:
    """Several connections an address, since one connection reaches only one front end."""

    def __init__(
        self, address: str | Sequence[str], each: int, open_channel: Callable[[str], Any]
    ) -> None:
        if each < 1:
            raise SetupError(f"connections is {each}; it must be at least 1")
        self.addresses = addresses_of(address)
        self.limits: Limits | None = None  # known once any server has answered
        self.closed = False
        self.width = 2 * each * len(self.addresses)  # requests in flight for one long list
        self._each = each
        self._open_channel = open_channel
        self._connections: list[Connection] = []
        self._aside_until = dict.fromkeys(self.addresses, 0.0)
        self._lock = threading.Lock()

    @contextmanager
    def lease(self) -> Iterator[Connection]:
        """The least busy connection of a working address; among equals, the longest unused."""
        with self._lock:
            if self.closed:
                raise DetectError(ErrorCode.INVALID_ARGUMENT, "the client is closed")
            # Not before: an asyncio channel belongs to the loop that runs when it is made.
            self._connections = self._connections or self._connect()
            now = time.monotonic()
            connection = min(
                self._connections,
                key=lambda c: (max(self._aside_until[c.address], now), c.in_flight),
            )
            self._connections.remove(connection)
            self._connections.append(connection)
            connection.in_flight += 1
        try:
            yield connection
        finally:
            with self._lock:
                connection.in_flight -= 1

    def set_aside(self, connection: Connection) -> bool:
        """Avoids a failing address for a while. True if another is not known to fail."""
        now = time.monotonic()
        self._aside_until[connection.address] = now + SET_ASIDE_SECONDS
        return min(self._aside_until.values()) <= now

    def close(self) -> list[Any]:
        """Gives the channels, for the client to close in its own way."""
        with self._lock:
            self.closed = True
            return [connection.channel for connection in self._connections]

    def _connect(self) -> list[Connection]:
        channels = [(a, self._open_channel(a)) for a in self.addresses * self._each]
        return [
            Connection(
                address,
                channel,
                DetectorStub(channel),
                channel.unary_unary(_DETECT, response_deserializer=DetectResponse.FromString),
            )
            for address, channel in channels
        ]
