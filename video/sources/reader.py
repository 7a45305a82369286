"""A thread for each source, which numbers, times and thins its frames, and reconnects."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import av

from ssdserve.calls.frame_window import FrameWindow
from ssdserve.errors import DetectError, ErrorCode, bare
from ssdserve.system.backoff import pauses
from ssdserve.video.cameras import Camera, is_rtsp, scheme_of
from ssdserve.video.sources.clocks import FileClock, LiveClock
from ssdserve.video.sources.decoding import Decoded, VideoDecoder
from ssdserve.video.sources.demuxing import Demuxer, silence_seconds

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # seconds between attempts to connect
_ROUNDING = 0.001  # containers keep times to the millisecond or better
_CATCHING_UP = 1.25  # the least speed at which a burst of live frames is played
# Trying again cannot mend these, and cameras lock out those who repeat a wrong password.
_REFUSALS = (av.HTTPUnauthorizedError, av.HTTPForbiddenError, av.ProtocolNotFoundError)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class FrameArrival:
    """A frame on its way to the detector. Its fields are those of `Frame`."""

    owner: Any  # whatever the reader was made for
    number: int
    time: float
    stream_time: float
    picture: Any  # or the DetectError that stands in its place
    last: bool = False
    notice: bool = False
    serial: int = 0  # counts a live source's arrivals, so that a gap shows what was dropped
    arrived: float | None = None  # of a live frame, by `time.monotonic`


class SourceReader(threading.Thread):
    """Puts a source's frames into `window`. Unless it is stopped, its final arrival is `last`."""

    def __init__(
        self, owner: Any, camera: Camera, gpu: int | None, compact: bool, window: FrameWindow[Any]
    ) -> None:
        super().__init__(name=f"ssdserve video {camera.name}", daemon=True)
        self._owner, self._camera, self._window = owner, camera, window
        self._gpu, self._compact = gpu, compact
        self.live = bool(scheme_of(camera.source))  # until it proves to be a file
        self.stopped = threading.Event()
        self.sent = threading.Event()  # its newest frame has left the window
        # NVDEC's frames come back here once they are converted. PyAV frees a frame with the GIL
        # held, so another thread that did so could block on this decoder's pool, and stop us all.
        self.spent: list[Any] = []
        self._number, self._serial, self._time, self._stream_time = 0, 0, 0.0, 0.0
        self._slot: int | None = None  # the last 1/fps of a second that had a frame
        self._held: FrameArrival | None = None  # until we know if it is its file's last frame
        self._clock = LiveClock()
        self._outage = ""  # its cause, as last logged

    def run(self) -> None:
        try:
            error = self._read_to_the_end()
            if self.stopped.is_set():
                return
            if error is not None:
                begun = "cannot read the rest" if self._number else "cannot read it"
                named = error.code is not ErrorCode.UNREADABLE_FILE
                message = error.message if named else f"{begun}: {error.message}"
                self._put(self.arrival(DetectError(error.code, message)))
            if self._held is not None:
                self._held.last = True
                self._window.put(self._held, self)
        except BaseException as unexpected:
            self._window.end(unexpected)
        finally:
            self._held = None

    def arrival(self, picture: Any) -> FrameArrival:
        when = time.time() if self.live else self._time
        return FrameArrival(self._owner, self._number, when, self._stream_time, picture)

    def _read_to_the_end(self) -> DetectError | None:
        waits = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
        while True:
            before, (error, hopeless) = self._number, self._attempt()
            if not self.live or (hopeless and not self._number) or self.stopped.is_set():
                return error
            self._report_outage(error.message if error else "the stream ended")
            if self._number > before:
                waits = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
            if self.stopped.wait(next(waits)):
                return None

    def _attempt(self) -> tuple[DetectError | None, bool]:
        """One connection. Gives what ended it, and whether another would end the same way."""
        try:
            with closing(Demuxer(self._camera, self._gpu)) as demuxer:
                self._read(demuxer)
        except av.ExitError:  # how PyAV's timeout interrupts FFmpeg
            silence = f"no data for {silence_seconds(self._camera):g} s"
            return DetectError(ErrorCode.UNREADABLE_FILE, silence), False
        except av.FFmpegError as failure:
            cause = DetectError(ErrorCode.UNREADABLE_FILE, str(failure.strerror))
            return cause, self._is_refusal(failure)
        except DetectError as error:  # a copy, whose traceback does not keep the decoder alive
            return bare(error), not error.retryable
        return None, False

    def _is_refusal(self, failure: av.FFmpegError) -> bool:
        if isinstance(failure, av.HTTPNotFoundError):  # a relay says so until its camera is up
            return not is_rtsp(self._camera)
        return isinstance(failure, _REFUSALS)

    def _report_outage(self, cause: str) -> None:
        if not self._outage:
            notice = self.arrival(DetectError(ErrorCode.UNAVAILABLE, cause))
            notice.notice = True
            self._window.put(notice, self)
        if cause != self._outage:
            self._outage = cause
            log.warning("%s: %s; trying again", self._camera.name, cause)

    def _read(self, demuxer: Demuxer) -> None:
        if not self._number:
            self.live = not (demuxer.is_file() or demuxer.arrives_like_a_file())
        elif demuxer.is_file():  # as the playlist of a live stream that has ended becomes
            return
        decoder = VideoDecoder(demuxer, self._camera.name, self._gpu, self._compact)
        if self.live:
            self._read_live(demuxer, decoder)
            return
        try:
            self._read_file(demuxer, decoder)
        finally:
            if not decoder.started:
                demuxer.check_seekable()
        demuxer.damage.check()
        if not decoder.started:
            raise DetectError(ErrorCode.EMPTY_IMAGE, "no frame of the video can be decoded")

    def _read_file(self, demuxer: Demuxer, decoder: VideoDecoder) -> None:
        clock = FileClock(1 / float(demuxer.stream.guessed_rate or 25))
        for seconds, frame in self._numbered(decoder):
            self._time = self._stream_time = clock.read(seconds)
            if isinstance(frame, DetectError):
                self._put(self.arrival(frame))
            elif self._is_due():
                self._put(self.arrival(decoder.picture(frame)))

    def _put(self, arrival: FrameArrival) -> None:
        held, self._held = self._held, arrival
        if held is not None and (room := self._window.put(held, self)):
            room.result()

    def _read_live(self, demuxer: Demuxer, decoder: VideoDecoder) -> None:
        """A frame replaces the one before if that is still waiting. But HLS and the like send
        seconds of frames at once, so there a frame waits for about as long as it would be shown."""
        bursts = demuxer.timed and not is_rtsp(self._camera)
        self._clock.reconnect()
        before, offered = math.inf, 0.0  # the last frame's time by the stream, and by our clock
        for seconds, frame in self._numbered(decoder):
            if self._outage:
                self._outage = ""
                log.info("%s: connected", self._camera.name)
            now = time.monotonic()
            self._stream_time = self._clock.read(seconds if demuxer.timed else None, now)
            if not (isinstance(frame, DetectError) or self._is_due()):
                continue
            arrival = self.arrival(frame)
            if not isinstance(frame, DetectError):
                arrival.picture = decoder.picture(frame)
            self._serial += 1
            arrival.serial, arrival.arrived = self._serial, now
            if bursts:
                shown = (self._stream_time - before) / _CATCHING_UP
                self.sent.wait(max(0, offered + shown - time.monotonic()))
                self.sent.clear()
                before, offered = self._stream_time, time.monotonic()
            self._window.replace(arrival, self)

    def _numbered(self, decoder: VideoDecoder) -> Iterator[tuple[float | None, Decoded]]:
        for frame in decoder.frames(self.live):
            if self.stopped.is_set():
                return
            self.spent.clear()
            yield frame
            self._number += 1

    def _is_due(self) -> bool:
        if (fps := self._camera.fps) is None:
            return True
        last, self._slot = self._slot, math.floor((self._stream_time + _ROUNDING) * fps)
        return self._slot != last
