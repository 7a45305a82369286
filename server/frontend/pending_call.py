"""A call from its admission to its reply: where its images' answers are collected."""

import asyncio
import math
import time
from array import array
from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain

import numpy as np

from ssdserve.errors import DetectError, bare
from ssdserve.limits import Limits, check_reply_bytes
from ssdserve.results import ResultBatch
from ssdserve.server.frontend.call import Call, Reply, Timing, drop_frames
from ssdserve.server.frontend.places import is_slow_to_place, with_places
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.frontend.worker_pool import WorkerPool
from ssdserve.system.threads import DaemonThreads

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


class PendingCall:
    def __init__(self, call: Call, size: int, pool: WorkerPool, planner: Planner) -> None:
        """`size` is the bytes that it counts for in the queue."""
        images, count = call.images, len(call.images.ids)
        self.began = time.monotonic()
        self.deadline = math.inf if call.timeout is None else self.began + call.timeout
        self.id, self.ids, self.size = call.id, images.ids, size
        self.pool, self.planner = pool, planner
        plan = planner.plan(call.options)
        self.contents, images.contents = images.contents, []
        self.plans = [plan] * count
        self.views, self.placed = plan.views * count, plan.placed
        for index, options in images.options.items():
            try:
                self.plans[index] = own = planner.image_plan(plan, options)
            except DetectError as error:
                self.contents[index] = bare(error)
            else:
                self.views += own.views - plan.views
                self.placed |= own.placed
        self.on_end: Callable[[PendingCall], None] | None = None  # set by its dispatch
        # The answers so far.
        self.unanswered = count
        self.rows = [b""] * count
        self.sizes = [(0, 0)] * count
        self.errors: dict[int, DetectError] = {}
        self.partial: set[int] = set()
        self.timing = Timing()
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def finish(self, limits: Limits, threads: DaemonThreads) -> None:
        """Makes the reply, once every image has its answer."""
        results = self._results()
        if not self.placed:
            check_reply_bytes(len(results.rows), results.rows.itemsize, 0, limits)
            self._answer(results)
        elif not is_slow_to_place(results, self.plans):
            self._answer(with_places(results, self.plans, limits))
        else:
            work = partial(with_places, results, self.plans, limits)
            placing = asyncio.wrap_future(threads.submit(work))
            placing.add_done_callback(self._placed)
            self.reply.add_done_callback(lambda _: placing.cancel())

    def _placed(self, placing: asyncio.Future[ResultBatch]) -> None:
        try:
            self._answer(placing.result())
        except asyncio.CancelledError:
            self.reply.cancel()
        except Exception as error:
            self.fail(error)

    def _results(self) -> ResultBatch:
        planner, count, rows = self.planner, len(self.ids), self.rows
        row_bytes, self.rows = planner.row_dtype.itemsize, []
        offsets = [end // row_bytes for end in accumulate(map(len, rows), initial=0)]
        return ResultBatch(
            self.ids,
            np.ndarray((count, 2), _INT32, array("i", chain.from_iterable(self.sizes))),
            np.ndarray(count + 1, _INT64, array("q", offsets)),
            np.ndarray(offsets[-1], planner.row_dtype, b"".join(rows)),
            planner.classes,
            [planner.name_and_version] * count,
            self.errors,
            self.partial,
        )

    def _answer(self, results: ResultBatch) -> None:
        if not self.reply.done():
            self.timing.total = time.monotonic() - self.began
            self.reply.set_result(Reply(self.planner.model, results, self.timing))

    def fail(self, error: Exception) -> None:
        if not self.reply.done():
            # Several calls may fail for one cause, and each would add its frames to a shared error.
            if isinstance(error, DetectError):
                drop_frames(error)
                error = bare(error)
            self.reply.set_exception(error)
