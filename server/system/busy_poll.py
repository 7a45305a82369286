"""Polling instead of sleeping, for the moment that a lone image spends on the GPU.

Waking a core, with its caches cold, costs about as much as the GPU spends on that image. Nothing
polls between calls, or under load, where there is always other work.
"""

import asyncio
import time
from collections.abc import Callable
from functools import cache

from ssdserve.server.system.cpu_limit import cpu_limit

_LEAST_CORES = 8  # with fewer, polling would take a core from the very work that it waits for


@cache
def may_poll() -> bool:
    return cpu_limit() >= _LEAST_CORES


def keep_awake(
    loop: asyncio.AbstractEventLoop, waiting: Callable[[], bool], seconds: float
) -> None:
    """An event loop does not sleep while it has a callback due."""
    if may_poll():
        loop.call_soon(_poll, loop, waiting, time.monotonic() + seconds)


def _poll(loop: asyncio.AbstractEventLoop, waiting: Callable[[], bool], end: float) -> None:
    if waiting() and time.monotonic() < end:
        loop.call_soon(_poll, loop, waiting, end)
