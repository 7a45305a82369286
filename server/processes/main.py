"""Where the supervisor's children start. The arguments are ROLE FD PARENT."""

import logging
import os
import pickle
import sys
from contextlib import suppress

from ssdserve.errors import SetupError
from ssdserve.server.ipc.control import Control, Failed, WorkerConfig
from ssdserve.server.system.malloc import keep_freed_memory
from ssdserve.server.telemetry.logs import configure_logging
from ssdserve.server.worker.backend import ModelFailure
from ssdserve.system.child_process import follow_parent

log = logging.getLogger("ssdserve.server.processes.main")


def main(role: str, descriptor: int, parent: int) -> int:
    follow_parent(parent)
    keep_freed_memory()
    control = Control(descriptor)
    with sys.stdin.buffer as configs:
        config = pickle.load(configs)
    configure_logging(role, config.settings.log_level, config.settings.log_format)
    try:
        if isinstance(config, WorkerConfig):
            from ssdserve.server.processes.worker import run_worker

            run_worker(config, control)
        else:
            from ssdserve.server.processes.frontend import run_frontend

            run_frontend(config, control)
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
