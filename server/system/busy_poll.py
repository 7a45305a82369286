"""Decides when a process polls for work instead of sleeping.

Waking a core, with its caches cold, costs more than the GPU spends on an image. Polling pays only
if work follows soon, so a process polls only while work keeps coming at short gaps, when it is
mostly busy anyway.
"""

import asyncio
import math
import time

from ssdserve.server.system.cpu_limit import cpu_limit

GAP_SECONDS = 0.004
_LEAST_CORES = 8  # with fewer, polling would take a core from the very work that it waits for


class BusyPoll:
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


class LoopBusyPoll:
    """The same for an event loop, which does not sleep while it has a callback due."""

    def __init__(self) -> None:
        self._busy_poll = BusyPoll()
        self._polling = False

    def replied(self, seconds: float) -> None:
        """Beside a slow call, such as any on the CPU, the time to wake up is nothing."""
        if seconds < GAP_SECONDS / 2:
            self._busy_poll.worked()
            if not self._polling:
                self._poll()

    def _poll(self) -> None:
        self._polling = self._busy_poll.polling
        if self._polling:
            asyncio.get_running_loop().call_soon(self._poll)
