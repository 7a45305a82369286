"""Takes one call's images to the workers, and a flagged image back through Pillow."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.server.frontend.call import Call, Outcome, Reply, Timing, drop_frames
from ssdserve.server.frontend.intake import PILLOW_THREADS, Intake
from ssdserve.server.frontend.worker_pool import WorkerPool
from ssdserve.server.ipc.job import Item, JobWriter, Plan
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.telemetry.logs import LOGGED_ID
from ssdserve.server.telemetry.recorder import MetricsRecorder

log = logging.getLogger(__name__)

Step = Callable[[], Awaitable[None]]

# The faults that belong to no one image, and fail the call.
_WHOLE_CALL = (ErrorCode.UNAVAILABLE, ErrorCode.DEADLINE_EXCEEDED)
# Headers are read on the event loop, in microseconds each; a contrived one can take a thousand
# times that. After so long a call stands back, for long enough that the loop polls its sockets.
_TURN_SECONDS = 0.02
_JOB_BYTES = 12 << 20  # of payloads; a smaller piece of the arena is easier to find


class Dispatch:
    def __init__(
        self,
        call: Call,
        pool: WorkerPool,
        intake: Intake,
        quarantine: Quarantine,
        recorder: MetricsRecorder,
    ) -> None:
        self._began = time.monotonic()
        self._deadline = math.inf if call.timeout is None else self._began + call.timeout
        self._call = call
        self._pool = pool
        self._intake = intake
        self._quarantine = quarantine
        self._recorder = recorder
        self._planner = pool.planner(call.model)
        self._plan = self._planner.plan(call.options)
        self._outcomes: dict[int, Outcome] = {}
        self._timing = Timing()

    async def run(self) -> Reply:
        steps = await self._prepare()
        # A window, so that one large call takes turns with the others.
        await _run_some_at_a_time(steps, max(PILLOW_THREADS, 2 * len(self._pool.links)))
        self._timing.total = time.monotonic() - self._began
        outcomes = [self._outcomes[index] for index in range(len(self._call.images))]
        return Reply(self._planner.model, outcomes, self._timing)

    async def _prepare(self) -> list[Step]:
        items, others = [], []
        turn_ends = self._began + _TURN_SECONDS
        for index, image in enumerate(self._call.images):
            if time.monotonic() > turn_ends:
                await asyncio.sleep(_TURN_SECONDS / 4)
                turn_ends = time.monotonic() + _TURN_SECONDS
            try:
                plan = self._plan
                if image.options is not None:
                    plan = self._planner.plan(self._call.options, image.options)
                item = self._intake.direct(index, image.content, self._planner, plan)
                if item is None:
                    others.append(partial(self._through_pillow, index, plan))
                elif self._must_run_alone(item):
                    others.append(partial(self._detect, [item], True))
                else:
                    items.append(item)
            except DetectError as error:
                self._fail(index, error)
        self._timing.intake = time.monotonic() - self._began
        return [*(partial(self._detect, job, False) for job in self._jobs_of(items)), *others]

    def _must_run_alone(self, item: Item) -> bool:
        """Raises if it must not run at all."""
        if item.cost > (most := self._pool.state.capacity.most_bytes):
            raise DetectError(
                ErrorCode.TOO_LARGE,
                f"the image needs {item.cost >> 20:,} MiB of GPU memory, and the server has "
                f"{most >> 20:,} for images (--gpu-pool-mib)",
            )
        return self._quarantine.is_suspect(item.payload)

    def _jobs_of(self, items: list[Item]) -> Iterator[list[Item]]:
        capacity = self._pool.state.capacity
        job: list[Item] = []
        views = cost = size = 0
        for item in items:
            views += item.view_plan.count
            cost += item.cost
            size += len(item.payload)
            full = views > capacity.batch_views or cost > capacity.batch_bytes or size > _JOB_BYTES
            if full and job:
                yield job
                job, views, cost, size = [], item.view_plan.count, item.cost, len(item.payload)
            job.append(item)
        if job:
            yield job

    async def _detect(self, items: list[Item], alone: bool) -> None:
        for item in await self._run_job(items, alone):
            self._recorder.count("flagged_images")
            await self._through_pillow(item.index, item.plan)

    async def _through_pillow(self, index: int, plan: Plan) -> None:
        began = time.monotonic()
        content = self._call.images[index].content
        assert isinstance(content, bytes | memoryview)  # pixels are never flagged
        data = bytes(content)
        try:
            async with self._intake.through_pillow(index, data, self._planner, plan) as item:
                self._recorder.count("decodes", "pillow")
                self._timing.intake = max(self._timing.intake, time.monotonic() - began)
                await self._run_job([item], self._must_run_alone(item))
        except DetectError as error:
            self._fail(index, error)

    async def _run_job(self, items: list[Item], alone: bool) -> list[Item]:
        """Gives the items that the worker flagged."""
        model = self._planner.model.index
        job = JobWriter(items, model, self._deadline, alone)
        try:
            finished = await self._pool.least_loaded().run(job, model)
        except DetectError as error:
            for item in items:
                self._fail(item.index, error)
            return []
        if alone:
            self._quarantine.clear(items[0].payload)
        timing = self._timing
        timing.queue = max(timing.queue, finished.queue_seconds)
        timing.decode = max(timing.decode, finished.decode_seconds)
        timing.network = max(timing.network, finished.network_seconds)
        flagged = []
        for item, rows in zip(items, finished.found, strict=True):
            if rows is None:
                flagged.append(item)
            else:
                name, view_plan = self._call.images[item.index].id, item.view_plan
                self._outcomes[item.index] = Outcome(
                    name, view_plan.width, view_plan.height, rows, item.plan.regions, item.partial
                )
        return flagged

    def _fail(self, index: int, error: DetectError) -> None:
        if error.code in _WHOLE_CALL:
            raise error
        self._recorder.count("image_errors", error.code)
        extra = {"request_id": self._call.id[:LOGGED_ID], "code": error.code}
        log.debug("image %d failed: %.300s", index, error.message, extra=extra)
        drop_frames(error)
        # A fresh one, with no cause that might hold a decoder.
        error = DetectError(error.code, error.message)
        self._outcomes[index] = Outcome(self._call.images[index].id, error=error)


async def _run_some_at_a_time(steps: list[Step], width: int) -> None:
    waiting = iter(steps)

    async def work() -> None:
        for step in waiting:
            await step()

    if len(steps) <= 1:
        await work()
        return
    tasks = [asyncio.create_task(work()) for _ in range(min(width, len(steps)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
