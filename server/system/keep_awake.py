"""Keeps a core from sleeping deeply while one caller sends one image after another.

Waking such a core, with its caches cold, costs more than the GPU spends on the image. Polling would
prevent that too, at a whole core for each process. A timer's ticks take a tenth of that.
"""

import ctypes
import os
import struct
import sys
import time
from contextlib import suppress
from functools import cache

from ssdserve.system.cpu_limit import cpu_limit

_LIBC = ctypes.CDLL(None)
_LEAST_CORES = 8  # with fewer, it would take time from the very work that it waits for
_TICK_NANOSECONDS = 150_000  # under the 200 µs after which KVM gives an idle core away
_SOON_SECONDS = 0.008


@cache
def has_cores_to_spare() -> bool:
    return sys.platform == "linux" and cpu_limit() >= _LEAST_CORES


class KeepAwake:
    """Its loop calls `tick` whenever `timer` is readable, if there is one."""

    def __init__(self) -> None:
        self.timer: int | None = None
        self._until, self._ticking = 0.0, False
        if has_cores_to_spare():  # os.timerfd_create needs Python 3.13
            timer = _LIBC.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC | os.O_NONBLOCK)
            self.timer = timer if timer >= 0 else None

    def answered(self) -> None:
        """A lone image. Ticks begin with the second in a short time, and end when they stop."""
        now = time.monotonic()
        if now < self._until and not self._ticking and self.timer is not None:
            self._set(_TICK_NANOSECONDS)
        self._until = now + _SOON_SECONDS

    def tick(self) -> None:
        assert self.timer is not None
        with suppress(BlockingIOError):
            os.read(self.timer, 8)
        if time.monotonic() > self._until:
            self._set(0)

    def close(self) -> None:
        if self.timer is not None:
            os.close(self.timer)
            self.timer = None

    def _set(self, interval: int) -> None:
        self._ticking = bool(interval)
        _LIBC.timerfd_settime(self.timer, 0, struct.pack("4l", 0, interval, 0, interval), None)
