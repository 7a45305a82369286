"""What the supervisor and its children tell each other, each child over a private socket."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from ssdserve.gpu.device import Device, UseGpu
from ssdserve.models.bundle import Bundle
from ssdserve.server.ipc.pool_state import Capacity, PoolState
from ssdserve.server.ipc.quarantine import Strikes
from ssdserve.server.settings import ServerSettings
from ssdserve.server.system.credentials import Credentials
from ssdserve.server.telemetry.recorder import Readings


@dataclass(frozen=True)
class FrontendConfig:
    settings: ServerSettings
    credentials: Credentials  # sent again, alone, at each reload


@dataclass(frozen=True)
class WorkerConfig:
    settings: ServerSettings
    use_gpu: UseGpu
    gpu: int | None
    bundles: tuple[Bundle, ...]  # not paths: a restart must serve what was loaded


@dataclass(frozen=True)
class PoolChanged:
    """To a front end, with a socket for each of `new_workers`."""

    state: PoolState
    new_workers: tuple[int, ...]


@dataclass(frozen=True)
class Connect:
    """To a worker, with a socket to a front end."""


@dataclass(frozen=True)
class Retire:
    """To either: finish what was accepted, and exit."""


@dataclass(frozen=True)
class Suspects:
    """From a front end, and on to the others."""

    changes: Strikes


@dataclass(frozen=True)
class Acquired:
    device: Device


@dataclass(frozen=True)
class Warm:
    capacity: Capacity
    engines: tuple[str, ...]
    precisions: tuple[str, ...]


@dataclass(frozen=True)
class Listening:
    pass


@dataclass(frozen=True)
class Serving:
    """From a front end: it has a worker, and its health says so."""


@dataclass(frozen=True)
class Drained:
    """From a front end: it has answered all that it accepted."""


@dataclass(frozen=True)
class Failed:
    """From a child that is about to exit."""

    message: str
    model: str | None = None


@dataclass(frozen=True)
class Heartbeat:
    readings: Readings


class Control:
    """Raises EOFError or OSError once the other side is gone."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: object, sockets: Sequence[socket.socket] = ()) -> None:
        self._connection.send((message, len(sockets)))
        for channel in sockets:
            send_handle(self._connection, channel.fileno(), 0)

    def receive(self) -> tuple[Any, list[socket.socket]]:
        message, count = self._connection.recv()
        return message, [socket.socket(fileno=recv_handle(self._connection)) for _ in range(count)]

    def close(self) -> None:
        self._connection.close()


HEARTBEAT_SECONDS = 0.25
