"""A connection's packets as frames, and those as the pictures that a detector takes."""

import logging
import struct
import time
from collections.abc import Iterator
from typing import Any

import av
from av.video.reformatter import ColorRange

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.inputs import RawPixels
from ssdserve.video.pictures import nvdec
from ssdserve.video.pictures.display import UPRIGHT, Display, Turn
from ssdserve.video.pictures.host import HostConverter
from ssdserve.video.sources.demuxing import BLIND_SECONDS, Demuxer

Decoded = av.VideoFrame | bytes | DetectError  # the bytes are a JPEG file
Picture = nvdec.NvdecFrame | RawPixels | bytes

# These hold only the times at which to decode. With B-frames, FFmpeg guesses the others wrongly.
_DECODING_TIMES = "avi", "asf"

log = logging.getLogger(__name__)


class VideoDecoder:
    """With `compact`, pictures on the host are to cross a network."""

    def __init__(self, demuxer: Demuxer, name: str, gpu: int | None, compact: bool) -> None:
        self._demuxer, self._name, self._gpu = demuxer, name, gpu
        self._convert = HostConverter(compact)
        stream = demuxer.stream
        self._codec: Any = stream.codec_context
        self._codec.thread_count = 1  # each source has a thread already
        self._tick = float(stream.time_base)
        # A container's pixel aspect overrides the codec's, which may change along the way.
        stated = stream.sample_aspect_ratio
        self._stated_aspect = stated if stated != self._codec.sample_aspect_ratio else None
        self._display, self._size = Display(), (0, 0)
        self._jpegs = False
        self.started = False  # it has given a frame

    def frames(self, live: bool) -> Iterator[tuple[float | None, Decoded]]:
        """Each with its time by the stream. One that cannot be decoded comes as its error."""
        demuxer, decoded_at = self._demuxer, time.monotonic()
        by_dts = demuxer.format in _DECODING_TIMES
        for packet in demuxer.packets(live):
            if live and time.monotonic() - decoded_at > BLIND_SECONDS:
                raise DetectError(ErrorCode.CORRUPT_IMAGE, "it sends nothing that can be decoded")
            try:
                frames = [] if self._jpegs else self._codec.decode(packet)
            except av.FFmpegError as error:
                message = f"cannot decode this frame: {error.strerror}"
                yield None, DetectError(ErrorCode.CORRUPT_IMAGE, message)
                continue
            if frames and not self.started:
                frames = self._start(packet, frames)
            if live and (frames or self._jpegs):
                decoded_at = time.monotonic()
            if self._jpegs and packet.size:
                yield self._seconds(packet.pts), bytes(packet)
            for frame in frames:
                if frame.key_frame:
                    self._measure(self._display.turn)
                if frame.is_corrupt:
                    demuxer.damage.see_concealment()
                yield self._seconds(frame.dts if by_dts else frame.pts), frame

    def picture(self, frame: av.VideoFrame | bytes) -> Picture:
        if isinstance(frame, bytes):
            return frame
        display = self._display
        return nvdec.NvdecFrame.of(frame, self._size, display) or self._convert(frame, display)

    def _seconds(self, ticks: int | None) -> float | None:
        return None if ticks is None else ticks * self._tick

    def _measure(self, turn: Turn) -> None:
        codec = self._codec
        self._size = codec.width, codec.height
        self._display = Display(turn, float(self._stated_aspect or codec.sample_aspect_ratio or 1))

    def _start(self, packet: av.Packet, frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
        """Learns from the first frames how to go on, and gives those that are to be used."""
        self.started, first, codec = True, frames[0], self._codec.codec.canonical_name
        matrix = first.side_data.get("DISPLAYMATRIX")
        turn = matrix and Turn.from_display_matrix(struct.unpack("9i", bytes(matrix)))
        self._measure(turn or UPRIGHT)
        self._jpegs = codec == "mjpeg" and self._shows_as_stored(first)
        if self._jpegs:
            return []
        if self._gpu is None:
            return frames
        if codec == "av1":
            frames = self._move_av1_to_nvdec(packet, self._gpu) or frames
        if nvdec.NvdecFrame.of(frames[0], self._size, self._display) is None:
            log.warning(
                "%s: DECODING ON THE CPU, because NVDEC does not take this video (%s, %s, %d×%d), "
                "or the driver's libnvcuvid is missing",
                *(self._name, codec, (first.sw_format or first.format).name, *self._size),
            )
        return frames

    def _shows_as_stored(self, frame: av.VideoFrame) -> bool:
        """Whether a packet, read as a JPEG file, is the picture that the video shows."""
        return (
            self._display.turn == UPRIGHT
            and self._display.stretched(frame.width) == frame.width
            and frame.color_range != ColorRange.MPEG
            and not frame.interlaced_frame
        )

    def _move_av1_to_nvdec(self, packet: av.Packet, gpu: int) -> list[av.VideoFrame]:
        """PyAV picks dav1d, which has no hardware path, and FFmpeg's own AV1 decoder has no other.
        Gives the first frames again, or none if the card cannot decode them."""
        codec: Any = av.CodecContext.create("av1", "r", nvdec.accelerator(gpu))
        codec.extradata, codec.thread_count = self._codec.extradata, 1
        # PyAV presets the GPU's format, which this decoder takes to mean that NVDEC is set up.
        codec.pix_fmt = "yuv420p"
        try:
            frames = codec.decode(packet)
        except av.FFmpegError:
            return []
        if frames:
            self._codec = codec
        return frames
