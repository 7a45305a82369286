"""The supervisor's handles on its child processes, and its watch over them."""

import itertools
import logging
import math
import os
import pickle
import selectors
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ssdserve.server.ipc.control import (
    Acquired,
    Control,
    Failed,
    FrontendConfig,
    Heartbeat,
    WorkerConfig,
)
from ssdserve.server.ipc.shared_memory import nameless_file
from ssdserve.system.child_process import group_signals_held

log = logging.getLogger(__name__)

START_SECONDS = 600.0  # for loading, compiling and warming
_TICK_SECONDS = 0.1
# A child that leaves a message half sent, or its socket full, must not stop the supervisor too.
_STUCK = struct.pack("ll", 2, 0)  # a timeval
# Processes are the unit of parallelism here; a BLAS pool in each would only take memory.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

_ids = itertools.count(1)


class Child:
    def __init__(self, config: FrontendConfig | WorkerConfig) -> None:
        self.id = next(_ids)
        self.role = "worker" if isinstance(config, WorkerConfig) else "frontend"
        self.failure: Failed | None = None
        self.drained = False
        waits = isinstance(config, WorkerConfig) and config.use_gpu == "wait"
        self.reset_watchdog(math.inf if waits else START_SECONDS)
        ours, theirs = socket.socketpair()
        # The config goes in a file, as it may be too large for a socket that nobody reads yet.
        with ours, theirs, os.fdopen(nameless_file(0), "w+b") as configs:
            pickle.dump(config, configs)
            configs.seek(0)
            arguments = [self.role, str(theirs.fileno()), str(os.getpid())]
            with group_signals_held():
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "ssdserve.server.processes.main", *arguments],
                    stdin=configs,
                    pass_fds=[theirs.fileno()],
                    env=_ONE_THREAD | dict(os.environ),
                )
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, _STUCK)
            self.control = Control(ours.detach())
        self.pid = self._process.pid

    def tell(self, message: object, sockets: Sequence[socket.socket] = ()) -> None:
        """Takes over `sockets`. A dead child is noticed when its socket is next read."""
        try:
            self.control.send(message, sockets)
        except BlockingIOError:
            self.kill("hung, and read none of its messages")
        except ConnectionError:
            pass
        except OSError as error:  # it must not live on without what it was to be told
            self.kill(f"could not be reached: {error}")
        for channel in sockets:
            channel.close()

    def reset_watchdog(self, within: float) -> None:
        self._allowed, self._silent = within, 0.0

    def age(self, seconds: float) -> None:
        self._silent += seconds
        if self._silent > self._allowed:
            self.kill(f"hung for {self._allowed:g} s")

    def kill(self, cause: str | None = None) -> None:
        if cause and not self.failure:
            self.failure = Failed(cause)
        self._process.kill()

    def reap(self) -> str:
        """Waits for the process to exit, and returns the cause."""
        self.control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        status = self._process.wait()
        if self.failure is not None:
            return self.failure.message
        return f"killed by signal {-status}" if status < 0 else f"exit status {status}"


class Children:
    """The running children. It kills any that stays silent for too long."""

    def __init__(self, hang_timeout: float) -> None:
        self._hang_timeout = hang_timeout
        self._selector = selectors.DefaultSelector()
        self._living: set[Child] = set()
        self._looked = time.monotonic()

    def start(self, config: FrontendConfig | WorkerConfig) -> Child:
        child = Child(config)
        self._living.add(child)
        self._selector.register(child.control, selectors.EVENT_READ, child)
        log.info("started", extra={"child": child.role, "child_pid": child.pid})
        return child

    def listen(self) -> Iterator[tuple[Child, object | None]]:
        """The messages that arrive within a tick. None means that the child has exited."""
        for key, _ in self._selector.select(_TICK_SECONDS):
            yield key.data, self._read(key.data)
        now = time.monotonic()
        # Time in which the supervisor itself did not run, as in a paused container, is not counted.
        watched, self._looked = min(now - self._looked, 2 * _TICK_SECONDS), now
        for child in self._living:
            child.age(watched)

    def end_all(self) -> None:
        for child in self._living:
            child.kill()
        for child in self._living:
            child.reap()

    def _read(self, child: Child) -> object | None:
        try:
            message, _ = child.control.receive()
        except (EOFError, OSError):
            self._selector.unregister(child.control)
            self._living.remove(child)
            return None
        match message:
            case Heartbeat():
                child.reset_watchdog(self._hang_timeout)
            case Acquired():
                child.reset_watchdog(START_SECONDS)
            case Failed():
                child.failure = message
        return message
