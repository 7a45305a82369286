"""The supervisor's handle on one child process."""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

from ssdserve.server.control import Control, Failed, FrontendOrder, WorkerOrder

_ids = itertools.count(1)
# Processes are the unit of parallelism here; a BLAS pool in each would only take memory.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Child:
    def __init__(self, order: FrontendOrder | WorkerOrder) -> None:
        self.id = next(_ids)
        self.role = "worker" if isinstance(order, WorkerOrder) else "frontend"
        self.heard: float | None = None  # when it last spoke, once it is up
        self.last_word: Failed | None = None
        ours, theirs = socket.socketpair()
        # The order goes in a file, as it may be too large for a socket that nobody reads yet.
        with theirs, tempfile.TemporaryFile() as orders:
            pickle.dump(order, orders)
            orders.seek(0)
            arguments = [self.role, str(theirs.fileno()), str(os.getpid())]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ssdserve.server.child", *arguments],
                stdin=orders,
                pass_fds=[theirs.fileno()],
                env=_ONE_THREAD | dict(os.environ),
            )
        self.pid = self._process.pid
        self.control = Control(ours.detach())

    def tell(self, message: object, sockets: Sequence[socket.socket] = ()) -> None:
        """Takes over `sockets`. A dead child is noticed when its socket is next read."""
        with suppress(OSError):
            self.control.send(message, sockets)
        for channel in sockets:
            channel.close()

    def silent_for(self) -> float:
        return 0 if self.heard is None else time.monotonic() - self.heard

    def kill(self) -> None:
        self.heard = None
        self._process.kill()

    def reap(self) -> str:
        """Gives the cause of its end."""
        self.control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        status = self._process.wait()
        if self.last_word is not None:
            return self.last_word.message
        return f"killed by signal {-status}" if status < 0 else f"exit status {status}"
