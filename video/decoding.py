"""One connection to a source, through PyAV: packets in, upright pictures out."""

import logging
import os
import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
from av.video.reformatter import ColorRange, VideoReformatter

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.inputs import RawPixels
from ssdserve.video import nvdec
from ssdserve.video.cameras import Camera, is_rtsp, scheme_of
from ssdserve.video.frames import Picture
from ssdserve.video.turn import UPRIGHT, Turn

SILENCE_SECONDS = 10.0  # after which a connection counts as lost
_UNDECODABLE_SECONDS = 60.0  # likewise; longer than any camera leaves between key frames

_NETWORK = {
    "fpsprobesize": "0",  # learning the frame rate would delay the start by seconds
    "fflags": "-genpts",  # which holds packets back
}
# Over UDP, a lost packet smears the picture.
_RTSP = _NETWORK | {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
_COVER = av.stream.Disposition.attached_pic
# Before PyAV 19, which needs Python 3.12, a title that is not UTF-8 fails the whole file.
_ANY_TITLE: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}

log = logging.getLogger(__name__)


class Decoded(NamedTuple):
    seconds: float | None  # by the stream's own clock
    content: av.VideoFrame | bytes | DetectError


class Connection:
    """FFmpeg's errors quote the URL, password included: show them only through `cause_of`."""

    def __init__(self, camera: Camera, gpu: int | None) -> None:
        self._name, self._gpu = camera.name, gpu
        source, scheme = os.fsdecode(camera.source), scheme_of(camera.source)
        self._container = av.open(
            scheme + source[len(scheme) :] if scheme else f"file:{source}",
            "r",
            container_options=_RTSP if is_rtsp(camera) else _NETWORK if scheme else {},
            timeout=SILENCE_SECONDS if scheme else None,
            hwaccel=None if gpu is None else nvdec.accelerator(gpu),
            **_ANY_TITLE,
        )
        try:
            self._stream = _video_stream(self._container)
        except DetectError:
            self._container.close()
            raise
        self._stream.codec_context.thread_count = 1  # each source has a thread already
        self.live = is_rtsp(camera) or bool(scheme and not self._container.duration)
        self.period = 1 / float(self._stream.guessed_rate or 25)
        self._turn = UPRIGHT
        self._reformatter = VideoReformatter()

    def __iter__(self) -> Iterator[Decoded]:
        """Every frame. One that cannot be decoded comes as its error."""
        stream, packets, first = self._stream, 0, True
        jpegs = cut = False
        decoded_at = time.monotonic()
        for packet in self._container.demux(stream):
            if self.live and time.monotonic() - decoded_at > _UNDECODABLE_SECONDS:
                raise DetectError(ErrorCode.CORRUPT_IMAGE, "it sends nothing that can be decoded")
            if self.live and not packets and not packet.is_keyframe:
                continue  # it refers to frames from before we joined
            if packet.size:  # the last is empty, and flushes the decoder
                packets, cut = packets + 1, packet.is_corrupt
            try:
                frames = [] if jpegs else packet.decode()
            except av.FFmpegError as error:
                message = f"cannot decode this frame: {cause_of(error)}"
                yield Decoded(None, DetectError(ErrorCode.CORRUPT_IMAGE, message))
                continue
            if frames or jpegs:
                decoded_at = time.monotonic()
            if first and frames:
                first = False
                self._learn_from(frames[0])
                jpegs = self._is_plain_jpeg(frames[0])
            if not jpegs:
                yield from (Decoded(frame.time, frame) for frame in frames)
            elif packet.size:
                seconds = None if packet.pts is None else packet.pts * float(packet.time_base)
                yield Decoded(seconds, bytes(packet))
        if self.live:
            return
        if packets < (listed := len(stream.index_entries)):
            message = f"the file ends after {packets:,} of its {listed:,} frames"
            raise DetectError(ErrorCode.TRUNCATED_IMAGE, message)
        if cut:
            raise DetectError(ErrorCode.TRUNCATED_IMAGE, "the file ends within a frame")
        if first:
            raise DetectError(ErrorCode.EMPTY_IMAGE, "no frame of the video can be decoded")

    def picture(self, content: av.VideoFrame | bytes) -> Picture:
        if isinstance(content, bytes):
            return content
        if nvdec.can_convert(content):
            return nvdec.to_rgb(content, self._turn)
        rgb = self._reformatter.reformat(content, format="rgb24", interpolation="POINT", threads=1)
        return RawPixels.from_array(self._turn.of(rgb.to_ndarray()), "rgb")

    def close(self) -> None:
        self._container.close()

    def _learn_from(self, frame: av.VideoFrame) -> None:
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            self._turn = Turn.from_display_matrix(struct.unpack("9i", bytes(matrix)))
        if (
            self._gpu is not None
            and not nvdec.can_convert(frame)
            and not self._is_plain_jpeg(frame)
        ):
            kind = f"{self._stream.codec_context.name}, {(frame.sw_format or frame.format).name}"
            log.warning(
                "%s: DECODING ON THE CPU, because NVDEC does not take this video (%s, %d×%d), or "
                "the driver's libnvcuvid is missing",
                *(self._name, kind, frame.width, frame.height),
            )

    def _is_plain_jpeg(self, frame: av.VideoFrame) -> bool:
        """Whether a packet, read as a JPEG file, is the picture that the video shows."""
        return (
            self._stream.codec_context.name == "mjpeg"
            and self._turn == UPRIGHT
            and frame.color_range != ColorRange.MPEG
            and not frame.interlaced_frame
        )


def cause_of(error: av.FFmpegError) -> str:
    if isinstance(error, av.ExitError):  # how PyAV's timeout interrupts FFmpeg
        return f"no data for {SILENCE_SECONDS:g} s"
    return str(error.strerror)


def _video_stream(container: Any) -> Any:
    stream = container.streams.best("video")
    # FFmpeg would play a text file as a terminal, and a song as its cover.
    if not stream or container.format.name == "tty" or stream.disposition & _COVER:
        raise DetectError(ErrorCode.NOT_AN_IMAGE, "it holds no video")
    if stream.codec_context is None:
        raise DetectError(ErrorCode.UNSUPPORTED_IMAGE, "FFmpeg has no decoder for its video")
    return stream
