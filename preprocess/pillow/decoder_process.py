"""Decodes files in a helper process. It has a GIL of its own, and a crash fails one image only.

An AVIF's frames may be of any size and number, whatever its container says: libavif decodes them
and scales them down, so a kilobyte can cost gigabytes. It takes no limit through Pillow, so the
helper gives an AVIF only the memory and time that its stated size needs.
"""

import mmap
import os
import pickle
import resource
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from PIL import AvifImagePlugin

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB, Limits
from ssdserve.preprocess.pillow.decode import decode_on_host, probe
from ssdserve.preprocess.pillow.image import HostImage, corrupt
from ssdserve.preprocess.pillow.sniff import Format, format_of
from ssdserve.system.child_process import follow_parent, group_signals_held

AVIF_BYTES_A_PIXEL = 64  # like the rest of its allowance, over twice what 12-bit 4:4:4 takes

_AVIF_SPARE_BYTES, _AVIF_THREADS = 32 * MIB, 4
_AVIF_SPARE_SECONDS, _AVIF_SECONDS_A_UNIT = 2, 1e-6  # a unit is a pixel, or a byte of the file
_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE
_ENVIRONMENT = {
    # Each arena, and each BLAS thread, would take address space.
    "MALLOC_ARENA_MAX": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A small image reuses the memory of the one before, and so pays no page faults.
    "MALLOC_MMAP_THRESHOLD_": str(10 * MIB),
    "MALLOC_TRIM_THRESHOLD_": str(24 * MIB),
}


class DecoderProcess:
    """Starts on first use, and again after a death. It serves one thread, and ends with it."""

    def __init__(self, limits: Limits, shared: int) -> None:
        """`shared` is the descriptor of the memory in which `decode_in_place` works."""
        self._limits, self._shared = limits, shared
        self._process: subprocess.Popen[bytes] | None = None
        self._end: weakref.finalize | None = None

    def probe(self, data: bytes) -> tuple[int, int]:
        return self._ask(format_of(data), "probe", data)

    def decode(self, data: bytes, allow_partial: bool) -> HostImage:
        return self._ask(format_of(data), "decode", data, allow_partial)

    def decode_in_place(
        self, data: bytes, allow_partial: bool, room: np.ndarray, offset: int
    ) -> HostImage | None:
        """Spares both the file and the pixels the way through a pipe. `room` is the bytes of the
        shared memory from `offset`, and must fit the file. None if it does not fit the pixels."""
        room[: len(data)] = np.frombuffer(data, np.uint8)
        order = offset, len(room), len(data), allow_partial
        if (answer := self._ask(format_of(data), "decode_in_place", *order)) is None:
            return None
        shape, orientation, partial = answer
        return HostImage(np.ndarray(shape, np.uint8, room), orientation, partial)

    def close(self) -> None:
        if self._end is not None:
            self._end()

    def _ask(self, kind: Format, *order: object) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        process = self._process
        orders, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        try:
            pickle.dump(order, orders)
            orders.flush()
            answer = pickle.load(answers)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError, MemoryError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self.close()
            raise _error_of_death(kind, process.wait()) from None
        if isinstance(answer, DetectError):
            raise DetectError(answer.code, answer.message)
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        self.close()
        command = sys.executable, "-P", "-Wignore", "-m", __name__
        # The caller may have found its packages through changes to sys.path.
        folders = filter(None, [os.environ.get("PYTHONPATH"), *map(str, sys.path)])
        with group_signals_held():
            process = subprocess.Popen(
                [*command, str(os.getpid()), str(self._shared)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._shared],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(folders)},
            )
        self._end = weakref.finalize(self, _kill, process, os.getpid())
        self._end.atexit = False  # a thread may still be using it
        cast(IO[bytes], process.stdin).write(pickle.dumps(self._limits))
        return process


def _kill(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # a forked child drops its copies of other threads' objects
        with suppress(BrokenPipeError), process:
            process.kill()
        process.wait()


def _error_of_death(kind: Format, status: int) -> DetectError:
    if status == -signal.SIGKILL:  # as a rule by the kernel
        return DetectError(ErrorCode.OUT_OF_MEMORY, f"the process decoding the {kind} was killed")
    if status == -signal.SIGPROF:
        return corrupt(kind, "it takes far longer to decode than its stated size can")
    if -status in _CRASHES:
        return corrupt(kind, f"its decoder crashed with signal {-status}")
    message = f"the process decoding the {kind} failed; the log has the cause"
    return DetectError(ErrorCode.INTERNAL, message)


class _Helper:
    """The other end, with a method for each order."""

    def __init__(self, limits: Limits, shared: int) -> None:
        self._limits = limits
        self._shared = mmap.mmap(shared, 0)

    def probe(self, data: bytes) -> tuple[int, int]:
        return probe(data, self._limits)

    def decode(self, data: bytes, allow_partial: bool, limits: Limits | None = None) -> HostImage:
        limits = limits or self._limits
        if format_of(data) is not Format.AVIF:
            return decode_on_host(data, limits, allow_partial)
        width, height = probe(data, limits)
        with _avif_allowance(width * height, len(data)):
            return decode_on_host(data, limits, allow_partial)

    def decode_in_place(
        self, offset: int, room: int, size: int, allow_partial: bool
    ) -> tuple[tuple[int, ...], int, bool] | None:
        limits = replace(self._limits, max_pixels=min(self._limits.max_pixels, room // 3))
        try:
            image = self.decode(self._shared[offset : offset + size], allow_partial, limits)
        except DetectError as error:
            if error.code == ErrorCode.TOO_LARGE:
                return None
            raise
        np.ndarray(image.pixels.shape, np.uint8, self._shared, offset)[:] = image.pixels
        return image.pixels.shape, image.orientation, image.partial

    def answer(self, name: str, *arguments: object) -> object:
        try:
            return getattr(self, name)(*arguments)
        except DetectError as error:
            return DetectError(error.code, error.message)


@contextmanager
def _avif_allowance(pixels: int, size: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        most = mapped + _AVIF_SPARE_BYTES + AVIF_BYTES_A_PIXEL * pixels + 4 * size
        resource.setrlimit(resource.RLIMIT_AS, (most if soft < 0 else min(most, soft), hard))
    cpu_seconds = _AVIF_SPARE_SECONDS + _AVIF_SECONDS_A_UNIT * (pixels + size)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _serve(parent: int, shared: int) -> None:
    follow_parent(parent)
    AvifImagePlugin.DEFAULT_MAX_THREADS = _AVIF_THREADS
    orders, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing a library prints is taken for an answer
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent has gone
        helper = _Helper(pickle.load(orders), shared)
        while True:
            pickle.dump(helper.answer(*pickle.load(orders)), answers, protocol=5)
            answers.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
