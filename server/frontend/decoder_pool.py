"""Helper processes that decode files, started when they are needed and driven by the event loop."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB, Limits
from ssdserve.preprocess.pillow import helper
from ssdserve.preprocess.pillow.helper import MESSAGE_BYTES, Answer, Order
from ssdserve.preprocess.pillow.image import corrupt
from ssdserve.system.child_process import group_signals_held

_IDLE_SECONDS = 60  # after which all but one of a pool's processes end
_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE
_ENVIRONMENT = {
    # Each arena, and each BLAS thread, would take address space.
    "MALLOC_ARENA_MAX": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A small image reuses the memory of the one before, and so pays no page faults.
    "MALLOC_MMAP_THRESHOLD_": str(10 * MIB),
    "MALLOC_TRIM_THRESHOLD_": str(24 * MIB),
}


class DecoderPool:
    def __init__(self, limits: Limits, arena: int, processes: int) -> None:
        """`arena` is the descriptor of the memory that the processes share with this one."""
        self._all = [_DecoderProcess(limits, arena, self._rest) for _ in range(processes)]
        self._idle = self._all.copy()  # the last is taken first, so that the others can end
        self._turns = asyncio.Semaphore(processes)
        self._timer: asyncio.TimerHandle | None = None

    async def start(self, order: Order, spill: int | None) -> asyncio.Future[Answer | DetectError]:
        """Waits for a process. Its answer must not be cancelled: it marks the end of the work."""
        await self._turns.acquire()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        return self._idle.pop().ask(order, spill)

    def close(self) -> None:
        for process in self._all:
            process.close()
        if self._timer is not None:
            self._timer.cancel()

    def _rest(self, process: "_DecoderProcess") -> None:
        self._idle.append(process)
        self._turns.release()
        if len(self._idle) == len(self._all):
            self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._end_spares)

    def _end_spares(self) -> None:
        for process in self._idle[:-1]:
            process.close()


class _DecoderProcess:
    """Starts on first use, and again after a death."""

    def __init__(
        self, limits: Limits, arena: int, on_rest: Callable[["_DecoderProcess"], None]
    ) -> None:
        self._limits, self._arena, self._on_rest = limits, arena, on_rest
        self._loop = asyncio.get_running_loop()
        self._process: subprocess.Popen[bytes] | None = None
        self._answer: asyncio.Future[Answer | DetectError] | None = None

    def ask(self, order: Order, spill: int | None) -> asyncio.Future[Answer | DetectError]:
        if self._process is not None and self._process.poll() is not None:
            self.close()
        self._answer = answer = self._loop.create_future()
        try:
            if self._process is None:
                self._start()
            if spill is None:
                self._channel.sendall(pickle.dumps(order))
            else:
                socket.send_fds(self._channel, [pickle.dumps(order)], [spill])
        except ConnectionError:
            pass  # it has died, which the next read sees
        except OSError as error:
            message = f"cannot start a process to decode the image: {error}"
            self._settle(DetectError(ErrorCode.OUT_OF_MEMORY, message))
        return answer

    def close(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            self._loop.remove_reader(self._channel)
            self._channel.close()
            process.kill()
            self._settle(_error_of_death(process.wait()))

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        numbers = os.getpid(), theirs.fileno(), self._arena, *astuple(self._limits)
        # The caller may have found its packages through changes to sys.path.
        folders = filter(None, [os.environ.get("PYTHONPATH"), *map(str, sys.path)])
        with theirs, group_signals_held():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-Wignore", "-m", helper.__name__, *map(str, numbers)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), self._arena],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(folders)},
            )
        self._channel = ours
        self._loop.add_reader(ours, self._read)

    def _read(self) -> None:
        message = b""
        with suppress(ConnectionError):
            message = self._channel.recv(MESSAGE_BYTES)
        if message:
            self._settle(pickle.loads(message))
        elif self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # for its own exit status
            self.close()

    def _settle(self, answer: Answer | DetectError) -> None:
        if self._answer is not None:
            self._answer.set_result(answer)
            self._answer = None
            self._on_rest(self)


def _error_of_death(status: int) -> DetectError:
    if status == -signal.SIGKILL:  # as a rule by the kernel
        return DetectError(ErrorCode.OUT_OF_MEMORY, "the process decoding the image was killed")
    if status == -signal.SIGPROF:
        return corrupt("image", "it takes far longer to decode than its stated size can")
    if -status in _CRASHES:
        return corrupt("image", f"its decoder crashed with signal {-status}")
    message = "the process decoding the image failed; the log has the cause"
    return DetectError(ErrorCode.INTERNAL, message)
