"""A thread for each source, which numbers, times and thins its frames, and reconnects."""

import logging
import math
import threading
import time
from contextlib import closing
from typing import NamedTuple

import av

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.video.cameras import Camera, is_rtsp, scheme_of
from ssdserve.video.decoding import Connection, cause_of
from ssdserve.video.frames import Picture
from ssdserve.video.mailbox import Mailbox

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # seconds between attempts to connect
_ROUNDING = 0.001  # containers keep times to the millisecond or better
# Trying again cannot mend these, and cameras lock out those who repeat a wrong password.
_REFUSALS = (av.HTTPUnauthorizedError, av.HTTPForbiddenError, av.ProtocolNotFoundError)

log = logging.getLogger(__name__)


class Arrival(NamedTuple):
    camera: Camera
    number: int
    time: float
    picture: Picture  # or the DetectError that stands in its place


class Reader(threading.Thread):
    def __init__(self, camera: Camera, gpu: int | None, mailbox: Mailbox[Arrival]) -> None:
        super().__init__(name=f"ssdserve video {camera.name}", daemon=True)
        self._camera, self._gpu, self._mailbox = camera, gpu, mailbox
        self._live = bool(scheme_of(camera.source))  # until it is open
        self._number, self._time = 0, 0.0
        self._slot: int | None = None  # the last 1/fps of a second that had a frame
        self._outage = ""  # its cause, as last logged

    @property
    def watching(self) -> bool:
        """Whether this is a live source that has not been given up."""
        return self._live and self.is_alive()

    def run(self) -> None:
        failure = None
        try:
            if error := self._read_to_the_end():
                arrival = Arrival(self._camera, self._number, self._time, error)
                self._mailbox.append(self._camera.name, arrival)
        except BaseException as unexpected:
            failure = unexpected
        self._mailbox.leave(failure)

    def _read_to_the_end(self) -> DetectError | None:
        pause = _FIRST_PAUSE
        while True:
            before, hopeless, error = self._number, False, None
            try:
                with closing(Connection(self._camera, self._gpu)) as connection:
                    self._live = connection.live
                    self._read(connection)
            except av.FFmpegError as failure:
                error = DetectError(ErrorCode.UNREADABLE_FILE, cause_of(failure))
                hopeless = self._is_refusal(failure)
            except DetectError as failure:
                error, hopeless = failure, True
            if not self._live or (hopeless and not self._number):
                return error and DetectError(error.code, f"cannot read it: {error.message}")
            pause = _FIRST_PAUSE if self._number > before else min(2 * pause, _LONGEST_PAUSE)
            if self._mailbox.closed.is_set():
                return None
            if (cause := error.message if error else "the stream ended") != self._outage:
                self._outage = cause
                log.warning("%s: %s; trying again", self._camera.name, cause)
            if self._mailbox.closed.wait(pause):
                return None

    def _is_refusal(self, failure: av.FFmpegError) -> bool:
        if isinstance(failure, av.HTTPNotFoundError):  # a relay says so until its camera is up
            return not is_rtsp(self._camera)
        return isinstance(failure, _REFUSALS)

    def _read(self, connection: Connection) -> None:
        camera, mailbox, live = self._camera, self._mailbox, self._live
        deliver = mailbox.replace if live else mailbox.append
        clock = _FileClock(connection.period)
        for seconds, content in connection:
            if mailbox.closed.is_set():
                return
            if self._outage:
                self._outage = ""
                log.info("%s: connected", camera.name)
            self._time = time.time() if live else clock.read(seconds)
            if isinstance(content, DetectError):
                deliver(camera.name, Arrival(camera, self._number, self._time, content))
            elif self._is_due():
                picture = connection.picture(content)
                deliver(camera.name, Arrival(camera, self._number, self._time, picture))
            self._number += 1

    def _is_due(self) -> bool:
        if self._camera.fps is None:
            return True
        last, self._slot = self._slot, math.floor((self._time + _ROUNDING) * self._camera.fps)
        return self._slot != last


class _FileClock:
    """Seconds since the first frame. It runs on where times are missing or start again."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._now = -period
        self._origin: float | None = None

    def read(self, seconds: float | None) -> float:
        following = self._now + self._period
        if seconds is None:
            self._now = following
            return following
        if self._origin is None or seconds - self._origin < self._now - 1:
            self._origin = seconds - following
        self._now = max(self._now, seconds - self._origin)
        return self._now
