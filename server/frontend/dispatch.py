"""Takes one call's images to the workers as jobs, and a flagged image back through Pillow.

A call that the kernels take whole costs one future, and no task. Its files are let go of once they
are in shared memory, so the next message finds their memory free and still in the core's cache.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.server.frontend.call import Call, Images, Reply, drop_frames
from ssdserve.server.frontend.host_decoder import HostDecoder
from ssdserve.server.frontend.intake import Intake, rgb_item
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.frontend.worker_link import Finished, WorkerLink, expired
from ssdserve.server.frontend.worker_pool import WorkerPool
from ssdserve.server.frontend.zones import apply_zones
from ssdserve.server.ipc.items import Items
from ssdserve.server.ipc.job import JobWriter
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.telemetry.logs import LOGGED_ID
from ssdserve.server.telemetry.recorder import MetricsRecorder

log = logging.getLogger(__name__)

# The faults that belong to no one image, and fail the call.
_WHOLE_CALL = (ErrorCode.UNAVAILABLE, ErrorCode.DEADLINE_EXCEEDED)


@dataclass(frozen=True)
class Stages:
    """What all calls share."""

    intake: Intake
    host_decoder: HostDecoder
    quarantine: Quarantine
    recorder: MetricsRecorder
    window: int  # of one call's jobs, and of its files in Pillow, so that a large call takes turns
    job_bytes: int  # of payloads; a smaller piece of the arena is easier to find


class Dispatch:
    def __init__(
        self, call: Call, images: Images, pool: WorkerPool, planner: Planner, stages: Stages
    ) -> None:
        self._began = time.monotonic()
        self._deadline = math.inf if call.timeout is None else self._began + call.timeout
        self._call, self._images, self._pool, self._stages = call, images, pool, stages
        self._planner = planner
        self._plans = [self._planner.plan(call.options)] * len(images)
        self._reply = Reply(self._planner.model, images.ids, [None] * len(images))
        self._unanswered = len(images)
        self._window = max(stages.window, 2 * len(pool.links))
        self._unsent: deque[tuple[JobWriter, Callable[[], object] | None]] = deque()
        self._sent: dict[JobWriter, tuple[WorkerLink, Callable[[], object] | None]] = {}
        self._for_pillow: deque[tuple[int, bytes | memoryview]] = deque()
        self._past_cache: set[int] = set()  # the images that were sent again without it
        self._timer: asyncio.TimerHandle | None = None
        self._pillow_tasks: set[asyncio.Task[None]] = set()
        self.done: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def start(self) -> None:
        images = self._images
        for index, options in images.options.items():
            try:
                self._plans[index] = self._planner.plan(self._call.options, options)
            except DetectError as error:
                images.contents[index], images.all_files = error, False
        items, rest = self._stages.intake.items(images, self._planner, self._plans)
        for index, fault in rest.items():
            if fault is None:
                self._for_pillow.append((index, images.contents[index]))
            else:
                self._fail_image(index, fault)
        images.contents = []
        self._make_jobs(items)
        self._advance()
        if (seconds := self._call.timeout) is not None:
            self._timer = self.done.get_loop().call_later(seconds, self._expire)
        self._reply.timing.intake = time.monotonic() - self._began

    def _expire(self) -> None:
        self._fail(expired())

    def _fail(self, error: BaseException) -> None:
        if not self.done.done():
            self.done.set_exception(error)

    def close(self) -> None:
        """Calls back whatever is still under way."""
        if self._timer is not None:
            self._timer.cancel()
        for job, (link, _) in self._sent.items():
            link.cancel(job)
        for task in self._pillow_tasks:
            task.cancel()
        self._sent.clear()
        self._unsent.clear()
        self._for_pillow.clear()

    def _make_jobs(self, items: Items, then: Callable[[], object] | None = None) -> None:
        """`then` is for a single item, and is called once it has its answer."""
        if not self._stages.quarantine.strikes:
            self._add_jobs(items, then)
            return
        trusted = []
        for place, payload in enumerate(items.payloads):
            try:
                if self._stages.quarantine.is_suspect(payload):
                    self._add_jobs(items.at([place]), then, solo=True)
                else:
                    trusted.append(place)
            except DetectError as error:
                self._refuse(items.indexes[place], error, then)
        self._add_jobs(items.at(trusted), then)

    def _add_jobs(
        self, items: Items, then: Callable[[], object] | None, solo: bool = False
    ) -> None:
        capacity, left = self._pool.state.capacity, len(items.indexes)
        bounds = capacity.batch_views, capacity.batch_bytes, self._stages.job_bytes
        while left:
            job = JobWriter(items, bounds, self._planner.model.index, self._deadline, solo)
            if job.cost <= capacity.most_bytes:
                self._unsent.append((job, then))
            else:  # such an image is its job's only one
                message = (
                    f"the image needs {job.cost >> 20:,} MiB of GPU memory, and the server has "
                    f"{capacity.most_bytes >> 20:,} for images (--gpu-pool-mib)"
                )
                self._refuse(items.indexes[0], DetectError(ErrorCode.TOO_LARGE, message), then)
            if job.count < left:
                items = items.between(job.count, left)
            left -= job.count

    def _refuse(self, index: int, error: DetectError, then: Callable[[], object] | None) -> None:
        self._fail_image(index, error)
        if then:
            then()

    def _advance(self) -> None:
        if self.done.done():
            return
        if not self._unanswered:
            self._reply.timing.total = time.monotonic() - self._began
            self.done.set_result(self._reply)
            return
        while self._unsent and len(self._sent) < self._window:
            job, _ = self._unsent[0]
            link = self._pool.least_loaded()
            self._sent[job] = link, self._unsent.popleft()[1]
            link.submit(job, self._job_ended)
        while self._for_pillow and len(self._pillow_tasks) < self._window:
            task = asyncio.create_task(self._through_pillow(*self._for_pillow.popleft()))
            self._pillow_tasks.add(task)
            task.add_done_callback(self._pillow_ended)

    def _job_ended(self, job: JobWriter, outcome: Finished | Exception) -> None:
        _, then = self._sent.pop(job)
        try:
            if isinstance(outcome, Finished):
                self._take_answers(job, outcome)
            elif isinstance(outcome, DetectError):
                for index in job.items.indexes:
                    self._fail_image(index, outcome)
            else:
                raise outcome
            if then:
                then()
            self._advance()
        except Exception as error:
            self._fail(error)

    def _take_answers(self, job: JobWriter, finished: Finished) -> None:
        if job.solo:
            self._stages.quarantine.clear(job.items.payloads[0])
        timing, answers = self._reply.timing, self._reply.answers
        timing.queue = max(timing.queue, finished.queue_seconds)
        timing.decode = max(timing.decode, finished.decode_seconds)
        timing.network = max(timing.network, finished.network_seconds)
        items, flagged = job.items, finished.flagged
        for index, view_plan, rows in zip(
            items.indexes, items.view_plans, finished.found, strict=True
        ):
            if view_plan.plan.zoned:
                rows, self._reply.zones[index] = apply_zones(view_plan, rows)
            answers[index] = view_plan, rows
        self._unanswered -= job.count - len(flagged)
        for place, file in flagged.items():  # its next answer replaces the empty one above
            self._retry(items.indexes[place], file)

    def _retry(self, index: int, file: bytes) -> None:
        intake = self._stages.intake
        if intake.caching and index not in self._past_cache:  # it may have passed for another file
            self._past_cache.add(index)
            images = Images([file], [""], {}, True)
            items, _ = intake.items(images, self._planner, [self._plans[index]], cached=False)
            items.indexes = [index]
            self._make_jobs(items)
        else:
            self._stages.recorder.count("flagged_images")
            self._for_pillow.append((index, file))

    async def _through_pillow(self, index: int, file: bytes | memoryview) -> None:
        began, plan, timing = time.monotonic(), self._plans[index], self._reply.timing
        data, allow_partial = bytes(file), bool(plan.options.allow_partial)
        try:
            async with self._stages.host_decoder.decoded(data, allow_partial) as image:
                self._stages.recorder.count("decodes", "pillow")
                timing.decode = max(timing.decode, time.monotonic() - began)
                if image.partial:
                    self._reply.partial.add(index)
                height, width, _ = image.pixels.shape
                view_plan = self._planner.view_plan(plan, width, height, image.orientation)
                answered = asyncio.Event()
                self._make_jobs(rgb_item(index, image.pixels, view_plan), answered.set)
                self._advance()
                await answered.wait()
        except DetectError as error:
            self._fail_image(index, error)

    def _pillow_ended(self, task: asyncio.Task[None]) -> None:
        self._pillow_tasks.remove(task)
        try:
            task.result()
            self._advance()
        except asyncio.CancelledError as ending:
            drop_frames(ending)
            self.done.cancel()
        except Exception as error:
            self._fail(error)

    def _fail_image(self, index: int, error: DetectError) -> None:
        if error.code in _WHOLE_CALL:
            raise error
        self._stages.recorder.count("image_errors", error.code)
        extra = {"request_id": self._call.id[:LOGGED_ID], "code": error.code}
        log.debug("image %d failed: %.300s", index, error.message, extra=extra)
        drop_frames(error)
        # A fresh one, with no cause that might hold a decoder.
        self._reply.answers[index] = DetectError(error.code, error.message)
        self._reply.failures += 1
        self._unanswered -= 1
