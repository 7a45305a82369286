"""One connection to a source, through PyAV: its video's packets, and whether it is live."""

import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import av

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.video.cameras import Camera, is_rtsp, scheme_of, url_of
from ssdserve.video.pictures import nvdec
from ssdserve.video.sources.causes import raise_cause
from ssdserve.video.sources.damage import DamageCheck
from ssdserve.video.sources.tls import HlsFetcher, tls_options

SILENCE_SECONDS = 10.0  # after which a connection counts as lost
_HLS_PATIENCE = 3  # times that, since HLS is silent for a segment at a time
BLIND_SECONDS = 60.0  # or this with no picture; longer than cameras leave between key frames

_NETWORK = {
    "fpsprobesize": "0",  # learning the frame rate would delay the start by seconds
    "fflags": "-genpts",  # which holds packets back
    "live_start_index": "-1",  # HLS starts at its newest segment, and repeats little after a break
}
# Over UDP, a lost packet smears the picture.
_RTSP = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
_OWN_HTTP = {"http_persistent": "0", "http_multiple": "0"}  # these need FFmpeg's own connections
_COVER = av.stream.Disposition.attached_pic
_UNTIMED = av.format.Flags.no_timestamps.value
# Before PyAV 19, which needs Python 3.12, a title that is not UTF-8 fails the whole file.
_ANY_TITLE: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}

_MADE_UP_BYTES = 99_999_999  # some cameras state a length of this or more for an endless stream
# A stream of no stated length is a file if it plays faster than this, for this long or far.
_FILE_SPEED, _WATCHED_SECONDS, _FAR_SECONDS, _FAR_BYTES = 1.5, 1.0, 60.0, 32 << 20

# PyAV 19 warns of options that a source has no use for, which we cannot know before it is open.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)


class Demuxer:
    """FFmpeg's errors quote the URL, password included: show only their `strerror`."""

    def __init__(self, camera: Camera, gpu: int | None) -> None:
        self._camera, self._began = camera, time.monotonic()
        with ExitStack() as stack:
            try:
                container = stack.enter_context(_connect(camera, gpu, stack))
            except av.FFmpegError as error:
                raise_cause(camera, error)
                raise
            self.stream = _video_stream(container)
            self._open = stack.pop_all()
        self.format: str = container.format.name
        self.timed = not container.format.flags & _UNTIMED  # or FFmpeg makes up its times
        self.duration = (container.duration or 0) / av.time_base
        self._size = None if is_rtsp(camera) else container.size
        self.damage = DamageCheck(container, self.stream, self._size)
        self._packets = container.demux()
        self._ahead: deque[av.Packet] = deque()
        self._failure: av.FFmpegError | None = None  # which came after those

    def is_file(self) -> bool:
        """By its header, where that tells. A duration alone does not: a browser's recording has
        none, and a live stream of MP4 fragments has that of its first fragment."""
        if not scheme_of(self._camera.source):
            return True
        if is_rtsp(self._camera):
            return False
        if self.format == "hls":
            return bool(self.duration)
        if self._size and (self.duration or self._size < _MADE_UP_BYTES):
            return True
        return bool(self.duration) and ("mp4" not in self.format or bool(self.stream.frames))

    def arrives_like_a_file(self) -> bool:
        """Reads ahead for a second or two, to see whether it comes faster than it plays."""
        if is_rtsp(self._camera) or self.format == "hls" or not self.timed:
            return False
        try:
            return self._read_ahead()
        except av.FFmpegError as failure:
            self._failure = failure
            return isinstance(failure, av.InvalidDataError)  # a camera's connection just breaks

    def _read_ahead(self) -> bool:
        first, played, size = None, 0.0, 0
        since, played_before = self._began, 0.0
        for packet in self._packets:
            self._ahead.append(packet)
            if packet.stream is self.stream and packet.dts is not None:
                first = packet.dts if first is None else first
                played = (packet.dts - first) * float(packet.time_base)
            if (size := size + packet.size) > _FAR_BYTES or played > _FAR_SECONDS:
                return True
            if (waited := time.monotonic() - since) > _WATCHED_SECONDS and packet.size:
                if played - played_before < _FILE_SPEED * waited and since != self._began:
                    return False
                since, played_before = since + waited, played
        return played > _FILE_SPEED * (time.monotonic() - self._began)

    def packets(self, live: bool) -> Iterator[av.Packet]:
        """The video's. The last is empty, and flushes the decoder."""
        stream, damage = self.stream, self.damage
        # What comes before the first key frame refers to frames from before we joined.
        joining = live or self.format == "mpegts"
        given_at = time.monotonic()
        for packet in chain(_drained(self._ahead), self._packets):
            if packet.size and not live:
                damage.see(packet)
            if packet.stream is stream and (not joining or packet.is_keyframe):
                joining = False
                yield packet
                given_at = time.monotonic()
            elif live and time.monotonic() - given_at > BLIND_SECONDS:
                raise DetectError(ErrorCode.CORRUPT_IMAGE, "it sends no key frame, or only sound")
        if self._failure is not None:
            raise self._failure

    def check_seekable(self) -> None:
        """For a source that failed before its first frame."""
        source = self._camera.source
        streamed = scheme_of(source) or not Path(source).is_file()
        if streamed and "mp4" in self.format and self.stream.frames and not self.damage.packets:
            raise DetectError(
                ErrorCode.UNSUPPORTED_IMAGE,
                "the MP4 has its index at the end, and this server or pipe cannot seek; "
                "download it first, or write it with -movflags faststart",
            )

    def close(self) -> None:
        self._packets.close()
        self._open.close()


def _connect(camera: Camera, gpu: int | None, stack: ExitStack) -> Any:
    url, scheme = url_of(camera), scheme_of(camera.source)
    accelerator = None if gpu is None else nvdec.accelerator(gpu)
    connect = partial(av.open, mode="r", hwaccel=accelerator, **_ANY_TITLE)
    if not scheme:
        return connect(url)
    timeout = silence_seconds(camera)
    options = _NETWORK | tls_options(camera) | (_RTSP if is_rtsp(camera) else {})
    if not (scheme == "https://" and _is_playlist(camera)):
        return connect(url, container_options=options, timeout=timeout)
    fetcher = stack.enter_context(closing(HlsFetcher(camera, SILENCE_SECONDS)))
    return connect(
        fetcher.final_url(url),
        format="hls",
        container_options=options | _OWN_HTTP,
        timeout=timeout,
        io_open=fetcher,
    )


def silence_seconds(camera: Camera) -> float:
    return SILENCE_SECONDS * (_HLS_PATIENCE if _is_playlist(camera) else 1)


def _is_playlist(camera: Camera) -> bool:
    return "m3u8" in url_of(camera).lower()


def _drained(packets: deque[av.Packet]) -> Iterator[av.Packet]:
    while packets:
        yield packets.popleft()


def _video_stream(container: Any) -> Any:
    stream = container.streams.best("video")
    # FFmpeg would play a text file as a terminal, and a song as its cover.
    if not stream or container.format.name == "tty" or stream.disposition & _COVER:
        raise DetectError(ErrorCode.NOT_AN_IMAGE, "it holds no video")
    if stream.codec_context is None:
        raise DetectError(ErrorCode.UNSUPPORTED_IMAGE, "FFmpeg has no decoder for its video")
    return stream
