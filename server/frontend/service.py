"""Runs the internal call for every protocol: admission, the deadline, metrics and the log."""

import asyncio
import logging
from collections.abc import Callable
from typing import Self

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image
from ssdserve.server.frontend.admission import Admission
from ssdserve.server.frontend.call import Call, Content, Reply, drop_frames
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

_ARENA_BYTES = 64 << 20
_STAGES = ("intake", "queue", "decode", "network", "total")


class Service:
    """Lives on one event loop."""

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
        self.admission = Admission(settings.limits)
        self.recorder = recorder
        self._arena = SharedArena(_ARENA_BYTES)
        self.pools = WorkerPools(self._arena, self.admission, on_change, self._worker_lost)
        self._on_change = on_change
        self._on_reply = on_reply
        self._intake = Intake(settings)
        self._quarantine = quarantine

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
        return self.admission.bytes + self._intake.held_bytes

    def close(self) -> None:
        self._intake.close()
        self._arena.close()

    def request(self) -> "Request":
        """Every protocol answers inside one, from a request's headers to its reply."""
        return Request(self.recorder)

    async def detect(self, call: Call) -> Reply:
        images, size = len(call.images), sum(map(_size_of, call.images))
        self.admission.check_size(images, size)
        size += len(call.id) + sum([len(image.id) for image in call.images])  # held as long
        self.admission.check_room(images, size)
        pool = self.pools.current
        dispatch = Dispatch(call, pool, self._intake, self._quarantine, self.recorder)
        self.admission.hold(images, size)
        pool.calls += 1
        try:
            async with asyncio.timeout(call.timeout):
                reply = await dispatch.run()
        except TimeoutError:
            raise expired() from None
        finally:
            self.admission.hold(-images, -size)
            pool.calls -= 1
            self.pools.tidy()
        self._record(call, reply)
        self._on_reply(reply.timing.total)
        return reply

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


class Request:
    """The one place where a failed request is counted and logged. Only a DetectError or a
    cancellation leaves the block."""

    id = ""  # the caller's, once it is known

    def __init__(self, recorder: MetricsRecorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self.failed(error)

    def failed(self, error: BaseException) -> None:
        extra = {"request_id": self.id[:LOGGED_ID]}
        if isinstance(error, DetectError):
            self._recorder.count("requests", error.code)
            # Under overload the refusals are many, and a line each would cost what is short.
            level = logging.DEBUG if error.code == ErrorCode.OVERLOADED else logging.INFO
            log.log(level, "request refused: %.300s", error, extra=extra | {"code": error.code})
        elif isinstance(error, Exception):
            self._recorder.count("requests", ErrorCode.INTERNAL)
            log.error("request failed", exc_info=error, extra=extra)
            message = "the server failed on this request; its log has the cause"
            raise DetectError(ErrorCode.INTERNAL, message) from None
        else:
            self._recorder.count("requests", "cancelled")
        drop_frames(error)


def _size_of(image: Image[Content]) -> int:
    return 0 if isinstance(image.content, DetectError) else size_of(image.content)
