"""Takes a group of calls' images to the workers as jobs, and gives each call its answers.

An image that the kernels do not take, or have flagged, goes through Pillow and travels as pixels.
Calls that the kernels take whole need no task. Their files are freed as soon as they are in shared
memory, so the next message reuses memory that is still in the core's cache.
"""

import asyncio
import logging
import math
import time
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

from ssdserve.errors import DetectError, ErrorCode, bare
from ssdserve.server.frontend.call import drop_frames
from ssdserve.server.frontend.host_decoder import HostDecoder
from ssdserve.server.frontend.intake import Intake, decoded_item
from ssdserve.server.frontend.pending_call import PendingCall
from ssdserve.server.frontend.worker_link import Finished, WorkerLink, expired
from ssdserve.server.ipc.items import Item
from ssdserve.server.ipc.job import FLAGGED, JobTerms, JobWriter
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.telemetry.logs import LOGGED_ID
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.system.threads import DaemonThreads

log = logging.getLogger(__name__)

# The faults that belong to no one image, and fail the call.
_WHOLE_CALL = (ErrorCode.UNAVAILABLE, ErrorCode.DEADLINE_EXCEEDED)
_ENOUGH_DECODED, _DECODED_WAIT = 16, 0.01
_work_class = attrgetter("work_class")


@dataclass(frozen=True)
class Stages:
    """What all calls share."""

    intake: Intake
    host_decoder: HostDecoder
    quarantine: Quarantine
    recorder: MetricsRecorder
    threads: DaemonThreads
    window: int  # of a call's jobs, so that a large call takes turns
    job_bytes: int  # of payloads; a smaller piece of the arena is easier to find


class Dispatch:
    """The calls are for one model. Each ends by itself, and a job is cancelled once every call
    that has an image in it has ended."""

    def __init__(self, calls: list[PendingCall], stages: Stages) -> None:
        self._calls = set(calls)  # that have not ended
        self._incomplete = calls  # with images that have no answer yet
        self._stages = stages
        self._pool, self._planner = calls[0].pool, calls[0].planner
        self._window = max(stages.window, 2 * len(self._pool.links)) * len(calls)
        deadlines = [call.deadline for call in calls]
        self._deadline = max(deadlines)
        self._unsent: deque[JobWriter] = deque()
        self._sent: dict[JobWriter, WorkerLink] = {}
        self._for_pillow: deque[tuple[PendingCall, int, bytes | memoryview]] = deque()
        self._tasks: dict[asyncio.Task[None], PendingCall] = {}
        self._decoding: set[object] = set()  # those tasks that have no pixels yet
        self._decoded: list[Item] = []  # and are in no job yet
        self._timer: asyncio.TimerHandle | None = None
        self._set_timer(min(deadlines))

    def start(self) -> None:
        calls = self._incomplete
        for call in calls:
            call.on_end = self._call_ended
        try:
            self._make_jobs(self._take_in(calls))
        except Exception as error:
            self._fail_all(error)
        self._advance()
        now = time.monotonic()
        for call in calls:
            call.timing.intake = now - call.began

    def _call_ended(self, call: PendingCall) -> None:
        """If it failed or was cancelled, withdraws the work that no other call wants."""
        self._calls.remove(call)
        if not self._calls and self._timer is not None:
            self._timer.cancel()
        if call.unanswered:
            self._unsent = deque(filter(_is_wanted, self._unsent))
            self._for_pillow = deque(each for each in self._for_pillow if each[0] is not call)
            for job in [job for job in self._sent if not _is_wanted(job)]:
                self._sent.pop(job).cancel(job)
            for task in [task for task, owner in self._tasks.items() if owner is call]:
                task.cancel()
            self._advance()

    def _set_timer(self, deadline: float) -> None:
        if deadline < math.inf:
            seconds = deadline - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire, deadline)

    def _expire(self, now: float) -> None:
        for call in self._calls:
            if call.deadline <= now:
                call.fail(expired())
        later = [call.deadline for call in self._calls if call.deadline > now]
        self._set_timer(min(later, default=math.inf))

    def _fail_all(self, error: Exception) -> None:
        for call in self._calls:
            call.fail(error)

    def _take_in(self, calls: list[PendingCall]) -> list[Item]:
        """Reads all the calls' headers at once, and gives the images that the kernels take."""
        contents, plans, items = [], [], []
        for call in calls:
            contents += call.contents
            plans += call.plans
        outcomes = iter(self._stages.intake.items(contents, plans))
        for call in calls:
            for index, item in zip(range(len(call.contents)), outcomes, strict=False):
                if type(item) is Item:
                    item.call, item.index = call, index
                    items.append(item)
                elif isinstance(item, DetectError):
                    self._fail_image(call, index, item)
                else:
                    self._for_pillow.append((call, index, call.contents[index]))
            call.contents = []
        items.sort(key=_work_class)
        return items

    def _make_jobs(self, items: list[Item]) -> None:
        if self._stages.quarantine.strikes:
            items = [item for item in items if self._is_trusted(item)]
        self._cut_into_jobs(items)

    def _is_trusted(self, item: Item) -> bool:
        """Otherwise it has now been refused, or given a job of its own."""
        try:
            if not self._stages.quarantine.is_suspect(item.as_sent()):
                return True
            self._cut_into_jobs([item], solo=True)
        except DetectError as error:
            self._fail_item(item, error)
        return False

    def _cut_into_jobs(self, items: list[Item], solo: bool = False) -> None:
        capacity, planner = self._pool.state.capacity, self._planner
        bounds = capacity.batch_views, capacity.batch_bytes, self._stages.job_bytes
        terms, first = JobTerms(planner.model.index, planner.row_dtype.itemsize, *bounds), 0
        while first < len(items):
            job = JobWriter(items[first : first + terms.most_views], terms, self._deadline, solo)
            first += len(job.items)
            if job.cost <= capacity.most_bytes:
                self._unsent.append(job)
            else:  # such an image is alone in its job
                message = (
                    f"the image needs {job.cost >> 20:,} MiB of GPU memory, and the server has "
                    f"{capacity.most_bytes >> 20:,} for images (--gpu-pool-mib)"
                )
                self._fail_item(job.items[0], DetectError(ErrorCode.TOO_LARGE, message))

    def _advance(self) -> None:
        """Answers the calls that are complete, and starts the work that there is room for."""
        calls, self._incomplete = self._incomplete, []
        for call in calls:
            try:
                if call.unanswered:
                    self._incomplete.append(call)
                else:
                    call.finish(self._stages.intake.limits, self._stages.threads)
            except Exception as error:
                call.fail(error)
        while self._unsent and len(self._sent) < self._window:
            job = self._unsent.popleft()
            try:
                link = self._pool.least_loaded()
            except DetectError as error:
                for item in job.items:
                    item.call.fail(error)
            else:
                self._sent[job] = link
                link.submit(job, self._job_ended)
        most_tasks = self._stages.host_decoder.small_images * len(self._calls)
        while self._for_pillow and len(self._tasks) < most_tasks:
            call, index, file = self._for_pillow.popleft()
            self._tasks[task := asyncio.create_task(self._through_pillow(call, index, file))] = call
            self._decoding.add(task)
            task.add_done_callback(self._pillow_ended)

    def _job_ended(self, job: JobWriter, outcome: Finished | Exception) -> None:
        del self._sent[job]
        try:
            if isinstance(outcome, Finished):
                self._take_answers(job, outcome)
            elif isinstance(outcome, DetectError):
                for item in job.items:
                    self._fail_item(item, outcome)
            else:
                raise outcome
        except Exception as error:
            self._fail_all(error)
        self._advance()

    def _take_answers(self, job: JobWriter, finished: Finished) -> None:
        if job.solo:
            self._stages.quarantine.clear(job.items[0].as_sent())
        rows, row_bytes, end, call = finished.rows, job.row_bytes, 0, None
        for item, count in zip(job.items, finished.counts, strict=True):
            if item.call is not call:
                call, timing = item.call, item.call.timing
                timing.queue = max(timing.queue, finished.queue_seconds)
                timing.decode = max(timing.decode, finished.decode_seconds)
                timing.network = max(timing.network, finished.network_seconds)
            if count != FLAGGED:
                call.rows[item.index] = rows[end : (end := end + count * row_bytes)]
                call.sizes[item.index] = item.view_plan.size
                call.unanswered -= 1
            if item.on_end:
                item.on_end()
        for place, file in finished.flagged.items():
            self._retry(job.items[place], file)

    def _retry(self, item: Item, file: bytes) -> None:
        if item.call.reply.done():
            return
        if item.digest:  # the decoder cache may have mistaken it for another file
            item.payload, item.digest = file, 0
            self._make_jobs([item])
        else:
            self._stages.recorder.count("flagged_images")
            self._for_pillow.append((item.call, item.index, file))

    async def _through_pillow(
        self, call: PendingCall, index: int, file: bytes | memoryview
    ) -> None:
        began, plan = time.monotonic(), call.plans[index]
        allow_partial = bool(plan.options.allow_partial)
        try:
            async with self._stages.host_decoder.decoded(file, allow_partial) as image:
                self._stages.recorder.count("decodes", "pillow")
                call.timing.decode = max(call.timing.decode, time.monotonic() - began)
                if image.partial:
                    call.partial.add(index)
                item, answered = decoded_item(image, plan), asyncio.Event()
                item.call, item.index, item.on_end = call, index, answered.set
                self._add_decoded(item)
                await answered.wait()
        except DetectError as error:
            self._fail_image(call, index, error)

    def _add_decoded(self, item: Item) -> None:
        """A job costs the same whatever it holds, and its call has to wait for its other files
        anyway. So pixels wait a little for theirs."""
        self._decoded.append(item)
        self._decoding.remove(asyncio.current_task())
        if not self._decoding or len(self._decoded) == _ENOUGH_DECODED:
            self._send_decoded()
        elif len(self._decoded) == 1:
            asyncio.get_running_loop().call_later(_DECODED_WAIT, self._send_decoded)

    def _send_decoded(self) -> None:
        items, self._decoded = [item for item in self._decoded if not item.call.reply.done()], []
        try:
            self._make_jobs(sorted(items, key=_work_class))
        except Exception as error:
            self._fail_all(error)
        self._advance()

    def _pillow_ended(self, task: asyncio.Task[None]) -> None:
        call = self._tasks.pop(task)
        self._decoding.discard(task)
        try:
            task.result()
        except asyncio.CancelledError as ending:
            drop_frames(ending)
            call.reply.cancel()
        except Exception as error:
            call.fail(error)
        if self._decoded and not self._decoding:
            self._send_decoded()
        self._advance()

    def _fail_item(self, item: Item, error: DetectError) -> None:
        self._fail_image(item.call, item.index, error)
        if item.on_end:
            item.on_end()

    def _fail_image(self, call: PendingCall, index: int, error: DetectError) -> None:
        drop_frames(error)
        if error.code in _WHOLE_CALL:
            call.fail(error)
        elif not call.reply.done():
            self._stages.recorder.count("image_errors", error.code)
            extra = {"request_id": call.id[:LOGGED_ID], "code": error.code}
            log.debug("image %d failed: %.300s", index, error.message, extra=extra)
            # A fresh error has no cause that might hold a decoder.
            call.errors[index] = bare(error)
            call.partial.discard(index)
            call.unanswered -= 1


def _is_wanted(job: JobWriter) -> bool:
    return not all(item.call.reply.done() for item in job.items)
