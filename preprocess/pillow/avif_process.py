"""Decodes AVIFs in a process that gets only the memory and time that their stated size needs.

An AVIF's frames may be of any size and number, whatever its container says: libavif decodes them
and scales them down, so a kilobyte can cost gigabytes. It takes no limit through Pillow.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from PIL import AvifImagePlugin

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB, Limits
from ssdserve.preprocess.pillow.decode import decode_on_host, probe
from ssdserve.preprocess.pillow.image import HostImage, corrupt
from ssdserve.preprocess.pillow.sniff import Format
from ssdserve.system.child_process import follow_parent, group_signals_held

_THREADS = 4
_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE
# Each is over twice what 12-bit 4:4:4 with alpha takes.
_SPARE_BYTES, _BYTES_A_PIXEL = 32 * MIB, 64
_SPARE_SECONDS, _SECONDS_A_UNIT = 2, 1e-6  # of CPU time; a unit is a pixel, or a byte of the file
# Each arena, and each BLAS thread, would take address space.
_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}


class AvifProcess:
    """Starts on first use, and again after a death. For one thread, with which it ends."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def decode(self, data: bytes, limits: Limits, allow_partial: bool) -> HostImage:
        process = self._running()
        orders, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        try:
            pickle.dump((data, limits, allow_partial), orders)
            orders.flush()
            answer = pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError, MemoryError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self.close()
            raise _error_of_death(process.wait()) from None
        if isinstance(answer, DetectError):
            raise answer
        return answer

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()
            process.wait()

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            with group_signals_held():
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | _ENVIRONMENT,
                )
        return self._process


def _error_of_death(status: int) -> DetectError:
    if status == -signal.SIGKILL:  # as a rule by the kernel
        return DetectError(ErrorCode.OUT_OF_MEMORY, "the process decoding the AVIF was killed")
    if status == -signal.SIGPROF:
        return corrupt(Format.AVIF, "it takes far longer to decode than its stated size can")
    if -status in _CRASHES:
        return corrupt(Format.AVIF, f"its decoder crashed with signal {-status}")
    return DetectError(ErrorCode.INTERNAL, "the process for AVIFs failed; the log has the cause")


def _decode_within_means(data: bytes, limits: Limits, allow_partial: bool) -> HostImage:
    width, height = probe(data, limits)
    pixels = width * height
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        most = mapped + _SPARE_BYTES + _BYTES_A_PIXEL * pixels + 4 * len(data)
        resource.setrlimit(resource.RLIMIT_AS, (most if soft < 0 else min(most, soft), hard))
    signal.setitimer(signal.ITIMER_PROF, _SPARE_SECONDS + _SECONDS_A_UNIT * (pixels + len(data)))
    try:
        return decode_on_host(data, limits, allow_partial)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _answer_one() -> None:
    answer: HostImage | DetectError
    try:
        answer = _decode_within_means(*pickle.load(sys.stdin.buffer))
    except DetectError as error:
        answer = DetectError(error.code, error.message)
    pickle.dump(answer, sys.stdout.buffer, protocol=5)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    follow_parent(int(sys.argv[1]))
    AvifImagePlugin.DEFAULT_MAX_THREADS = _THREADS
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent has gone
        while True:
            _answer_one()
    os._exit(0)
