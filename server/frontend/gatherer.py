"""Gathers small calls that arrive close together, so that they share one intake and one job.

grpcio hands over about one call in each turn of the event loop, however many are waiting, so the
calls of one turn are too few to share anything. Instead, small calls wait while an earlier small
call is with the worker, which would have kept them behind that batch anyway. A call that finds no
such call ahead of it starts at once.
"""

import asyncio
import time
from collections.abc import Callable

from ssdserve.server.frontend.pending_call import PendingCall
from ssdserve.server.frontend.planner import Planner

_SMALL_VIEWS, _SMALL_BYTES = 8, 1 << 20  # a larger call has a job's fixed cost to spare
_ENOUGH_CALLS = 16
_LONGEST_WAIT = 0.002  # counted from the start of the call ahead, in case that is a slow one


class Gatherer:
    def __init__(self, start: Callable[[list[PendingCall]], None]) -> None:
        """`start` is given calls for one model."""
        self._start = start
        self._waiting: list[PendingCall] = []
        self._ahead: PendingCall | None = None
        self._until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, call: PendingCall) -> None:
        # A back end without batches gives each image a job of its own.
        batches = call.pool.state.capacity.batch_views > 1
        if not batches or call.views > _SMALL_VIEWS or call.size > _SMALL_BYTES:
            self._start([call])
            return
        self._waiting.append(call)
        wait = self._until - call.began
        if self._ahead is None or wait <= 0 or len(self._waiting) == _ENOUGH_CALLS:
            self._release()
        elif self._timer is None:
            self._timer = call.reply.get_loop().call_later(wait, self._release)

    def ended(self, call: PendingCall) -> None:
        if call is self._ahead:
            self._release()

    def _release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        waiting, self._waiting, self._ahead, self._timer = self._waiting, [], None, None
        groups: dict[Planner, list[PendingCall]] = {}
        for call in waiting:
            if not call.reply.done():
                groups.setdefault(call.planner, []).append(call)
                self._ahead = call
        if groups:
            self._until = time.monotonic() + _LONGEST_WAIT
        for calls in groups.values():
            self._start(calls)
