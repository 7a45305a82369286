"""Decides when a process polls for work instead of sleeping.

Waking a core, with its caches cold, costs more than the GPU spends on an image. Polling pays only
if work follows soon, so a process polls only while work keeps coming at short gaps, when it is
mostly busy anyway.
"""

import math
import time

from ssdserve.server.cpu_limit import cpu_limit

GAP_SECONDS = 0.004
_LEAST_CORES = 8  # with fewer, polling would take a core from the very work that it waits for


class Linger:
    def __init__(self) -> None:
        self._allowed = cpu_limit() >= _LEAST_CORES
        self._last = self._until = -math.inf

    @property
    def polling(self) -> bool:
        return time.monotonic() < self._until

    def worked(self) -> None:
        now = time.monotonic()
        if self._allowed and now - self._last < GAP_SECONDS:
            self._until = now + GAP_SECONDS
        self._last = now
