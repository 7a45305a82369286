"""Where the supervisor's children start: `python -m ssdserve.server.child ROLE FD PARENT`."""

import logging
import os
import pickle
import sys
from contextlib import suppress

from ssdserve.allocator import keep_freed_memory
from ssdserve.errors import SetupError
from ssdserve.offspring import follow_parent
from ssdserve.server.backend import ModelFailure
from ssdserve.server.control import Control, Failed, WorkerOrder
from ssdserve.server.logs import configure_logging

log = logging.getLogger("ssdserve.server.child")


def main(role: str, descriptor: int, parent: int) -> int:
    follow_parent(parent)
    keep_freed_memory()
    control = Control(descriptor)
    with sys.stdin.buffer as orders:
        order = pickle.load(orders)
    configure_logging(role, order.settings.log_level, order.settings.log_format)
    try:
        if isinstance(order, WorkerOrder):
            from ssdserve.server.worker_process import run_worker

            run_worker(order, control)
        else:
            from ssdserve.server.frontend import run_frontend

            run_frontend(order.settings, control)
    except Exception as error:
        # This includes every CUDA error: after a sticky one, only a new process recovers.
        if not isinstance(error, SetupError):
            log.exception("the %s failed", role)
        with suppress(OSError):
            control.send(
                Failed(str(error), error.model if isinstance(error, ModelFailure) else None)
            )
        return 1
    return 0


if __name__ == "__main__":
    # No tidying at exit: with a broken CUDA context or a thread deep in Pillow, it could hang.
    os._exit(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
