"""The internal call's front door: limits, overload, deadlines, metrics and the log."""

import asyncio
import logging
from collections.abc import Callable

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.info import ServerInfo
from ssdserve.server.frontend.call import Call, Reply, drop_frames
from ssdserve.server.frontend.dispatch import Dispatch
from ssdserve.server.frontend.intake import Intake
from ssdserve.server.frontend.worker_link import expired
from ssdserve.server.frontend.worker_pool import WorkerPools
from ssdserve.server.ipc.job import JobWriter
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.ipc.shared_memory import SharedArena
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.logs import LOGGED_ID
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.sources import size_of

log = logging.getLogger(__name__)

_STAGES = ("intake", "queue", "decode", "network", "total")
_SMALLEST = 1, 0  # images and bytes


class Service:
    """Lives on one event loop. Every failure of a whole call is a DetectError."""

    def __init__(
        self,
        settings: PipelineSettings,
        recorder: MetricsRecorder,
        quarantine: Quarantine,
        on_change: Callable[[], None] = lambda: None,
        on_reply: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`on_change` is called when `ready` or `info` may have changed, and `on_reply` with
        the seconds that a call took."""
        self.limits = settings.limits
        self.recorder = recorder
        self._arena = SharedArena(settings.arena_bytes)
        self.pools = WorkerPools(self._arena, settings.limits, on_change, self._worker_lost)
        self._on_change = on_change
        self._on_reply = on_reply
        self._intake = Intake(settings)
        self._quarantine = quarantine
        self.queued_images = 0
        self._queued_bytes = 0
        self._expected = _SMALLEST

    @property
    def ready(self) -> bool:
        return self.pools.ready

    @property
    def info(self) -> ServerInfo:
        if not self.pools.current.info.models:
            raise DetectError(ErrorCode.UNAVAILABLE, "the server is still starting")
        return self.pools.current.info

    def held_bytes(self) -> int:
        """About what the accepted calls take of this process's heap."""
        return self._queued_bytes + self._intake.held_bytes

    def close(self) -> None:
        self._intake.close()
        self._arena.close()

    async def detect(self, call: Call) -> Reply:
        try:
            reply = await self._admit_and_run(call)
        except DetectError as error:
            raise self.refused(error, call.id) from None
        except asyncio.CancelledError as ending:
            drop_frames(ending)
            self.recorder.count("requests", "cancelled")
            raise
        except Exception as error:
            log.exception("request failed", extra={"request_id": call.id[:LOGGED_ID]})
            self.recorder.count("requests", ErrorCode.INTERNAL)
            message = "the server failed on this request; its log has the cause"
            raise DetectError(ErrorCode.INTERNAL, message) from error
        self._record(call, reply)
        self._on_reply(reply.timing.total)
        return reply

    def refused(self, error: DetectError, request_id: str = "") -> DetectError:
        """Counts and logs a failed call. Protocols use it for those that never reach `detect`."""
        self.recorder.count("requests", error.code)
        drop_frames(error)
        # Under overload the refusals are many, and a line each would cost what is short.
        level = logging.DEBUG if error.code == ErrorCode.OVERLOADED else logging.INFO
        extra = {"request_id": request_id[:LOGGED_ID], "code": error.code}
        log.log(level, "request refused: %.300s", error.message, extra=extra)
        return error

    def check_room(self) -> None:
        """Raises OVERLOADED, for a request that is still unread, if the queue is full.

        It is taken to be like the last one that found no room: else a queue that is nearly full
        would have every large request read in full and then refused.
        """
        busy = self.queued_images or self._queued_bytes or self.pools.abandoned_bytes
        if busy:  # an idle server takes anything
            self.check_room_for(*self._expected)

    def check_room_for(self, images: int, size: int) -> None:
        held = self._queued_bytes + self.pools.abandoned_bytes
        if (
            self.queued_images + images > self.limits.max_queued_images
            or held + size > self.limits.max_queued_bytes
        ):
            raise DetectError(ErrorCode.OVERLOADED, "the server's queue is full; try again shortly")

    def check_size(self, images: int, size: int) -> None:
        limits = self.limits
        if images > limits.max_request_images:
            cause = f"{images:,} images; the limit is {limits.max_request_images:,}"
        elif size > limits.max_request_bytes:
            cause = f"{size:,} bytes; the limit is {limits.max_request_bytes:,}"
        else:
            return
        raise DetectError(ErrorCode.TOO_LARGE, f"the request has {cause}")

    async def _admit_and_run(self, call: Call) -> Reply:
        images, size = len(call.images), sum(size_of(image.content) for image in call.images)
        self.check_size(images, size)
        size += len(call.id) + sum([len(image.id) for image in call.images])  # held as long
        self._expected = images, size
        self.check_room()
        self._expected = _SMALLEST
        pool = self.pools.current
        dispatch = Dispatch(call, pool, self._intake, self._quarantine, self.recorder)
        self.queued_images += images
        self._queued_bytes += size
        pool.calls += 1
        try:
            async with asyncio.timeout(call.timeout):
                return await dispatch.run()
        except TimeoutError:
            raise expired() from None
        finally:
            self.queued_images -= images
            self._queued_bytes -= size
            pool.calls -= 1
            self.pools.tidy()

    def _worker_lost(self, started: list[JobWriter]) -> None:
        for job in started:
            self._quarantine.accuse([item.payload for item in job.items], job.solo)
        self._on_change()

    def _record(self, call: Call, reply: Reply) -> None:
        model = reply.model.manifest.name
        self.recorder.count("requests", "ok")
        self.recorder.count("images", model, by=len(call.images))
        for stage in _STAGES:
            self.recorder.observe(getattr(reply.timing, stage), "stage_seconds", stage)
        if log.isEnabledFor(logging.DEBUG):
            extra = {"request_id": call.id[:LOGGED_ID], "model": model}
            milliseconds = reply.timing.total * 1e3
            log.debug("%d images in %.1f ms", len(call.images), milliseconds, extra=extra)
