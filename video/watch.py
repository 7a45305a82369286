"""One camera within a run: its reader, its tracks, and whether it is up."""

import time
from functools import partial
from typing import Any, NamedTuple

from ssdserve.calls.frame_window import FrameWindow
from ssdserve.calls.methods import Caller
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.options import NO_OPTIONS, Options
from ssdserve.results import Result
from ssdserve.video.cameras import Camera
from ssdserve.video.events import Event, EventKind, Scene, TrackerColumns
from ssdserve.video.frames import Frame
from ssdserve.video.sources.reader import FrameArrival, SourceReader
from ssdserve.video.tracking import TRACK_SCORE, Tracker


class ModelRoute(NamedTuple):
    """Who detects in a camera's frames, and with which of its models."""

    detector: Caller
    model: str | None

    @property
    def gpu(self) -> int | None:
        return getattr(self.detector, "gpu", None)


class Watch:
    def __init__(
        self,
        camera: Camera,
        route: ModelRoute,
        shared: Options,
        track: bool,
        window: FrameWindow[FrameArrival],
    ) -> None:
        self.camera, self.route, self._window = camera, route, window
        self.own_options = None if camera.options == NO_OPTIONS else camera.options
        remote = not hasattr(route.detector, "gpu")
        self.reader = SourceReader(self, camera, route.gpu, remote, window)
        self.scene: Scene | None = None
        if track or camera.lines:
            tracker = Tracker(TRACK_SCORE if camera.track_score is None else camera.track_score)
            self.scene = Scene(tracker, camera.options.over(shared).zones or (), camera.lines or ())
        self.retired = self.ended = self.failed = False
        self._serial = 0
        self._down_since: float | None = None

    def retire(self) -> None:
        """Ends it now, without waiting for a reader that may be stuck on a silent camera."""
        self.reader.stopped.set()
        notice = self.reader.arrival(DetectError(ErrorCode.UNAVAILABLE, "it is no longer watched"))
        notice.notice = notice.last = True
        self._window.put(notice, self.reader)

    def frame(
        self, arrival: FrameArrival, result: Result, columns: TrackerColumns | None, index: int
    ) -> Frame:
        """`columns` is of the batch in which `result` is image `index`, if it is to be tracked."""
        frame = Frame(
            self.camera.name, arrival.number, arrival.time, result, arrival.stream_time, []
        )
        report = partial(_report, frame)
        if arrival.arrived is not None:
            frame.lag = time.monotonic() - arrival.arrived
            frame.dropped, self._serial = arrival.serial - self._serial - 1, arrival.serial
            if self._down_since is not None:
                report("camera_up", seconds=arrival.time - self._down_since)
                self._down_since = None
        if self.scene is not None and columns is not None and result.error is None:
            frame._track_ids = self.scene.observe(columns, index, arrival.stream_time, report)
        if arrival.last or arrival.notice:
            self._break_off(arrival, frame)
        return frame

    def _break_off(self, arrival: FrameArrival, frame: Frame) -> None:
        frame.last, frame.notice = arrival.last, arrival.notice
        self.reader.spent.clear()
        if self.scene is not None:
            self.scene.end(partial(_report, frame))
        self.ended, removed = arrival.last, arrival.last and arrival.notice
        if frame.error is not None and not removed:
            self.failed = arrival.last
            if self.reader.live and self._down_since is None:
                self._down_since = arrival.time
                _report(frame, "camera_down", cause=frame.error.message)


def _report(frame: Frame, kind: EventKind, **details: Any) -> None:
    frame.events.append(Event(kind, frame.source, frame.number, frame.time, **details))
