"""Tells whether a file was whole. FFmpeg reads what it can of one that is not, without an error.

It says more in its log, but that has to stay off. PyAV's log is global, and takes the GIL for every
message of any level, which slows NVDEC's decoders and can deadlock them. So damage is told from the
packets' times and places in the file.
"""

from typing import Any

import av

from ssdserve.errors import DetectError, ErrorCode

_MATROSKA = "matroska,webm"
_STATED_LENGTH = "asf", "avi", "flv", _MATROSKA
_PADDED = "asf", "mpeg", "mpegts"  # with tables and filler between their frames
_UNINDEXED = *_PADDED, "flv", "ogg", _MATROSKA  # a hole in these shows only as unread bytes
_TS_PACKET_BYTES = 188, 192, 204
_UNKNOWN_FRAMES = 1 << 30  # stated by an AVI that was written to a pipe
_SHORTFALL_SECONDS = 0.25  # by which a whole file may end early, or by two of its frames
_HEADER_BYTES, _PADDING_BYTES = 96, 2048  # the most between two packets of a whole file
_TRAILER_BYTES = 32  # the most after a Matroska block's data
_NEAR_FRAMES = 20  # times and places can be this far out of step, by reordering or in ASF's blocks
_ALPHA: Any = "matroska_block_additional"


class DamageCheck:
    """It sees each packet of every stream, since the sound may outlast the pictures."""

    def __init__(self, container: Any, stream: Any, size: int | None) -> None:
        self._container, self._stream, self._size = container, stream, size or 0
        self._format = container.format.name
        self.packets = 0  # of the video
        self._end = 0.0  # in seconds, of any stream
        self._dts: int | None = None
        self._shortest_step, self._longest_step = float("inf"), 0  # between two frames
        self._position = self._read_to = 0  # in bytes: where the last packet begins and ends
        self._asf_block = float("inf")  # a frame's position there is that of its block
        # The frames at which bytes were last passed over, and at which time last jumped.
        self._unread_at, self._gap_at = float("-inf"), float("inf")
        self._flagged = self._last_flagged = self._restarted = self._damaged = False

    def see(self, packet: av.Packet) -> None:
        if self._format in _STATED_LENGTH:
            ticks = max(packet.dts or 0, packet.pts or 0) + (packet.duration or 0)
            self._end = max(self._end, ticks * float(packet.time_base))
        if self._format in _UNINDEXED:
            self._see_bytes(packet)
        if packet.stream is not self._stream:
            return
        self.packets += 1
        self._last_flagged = packet.is_corrupt
        self._flagged |= self._last_flagged
        if (dts := packet.dts) is not None:
            if self._dts is not None:
                self._see_step(dts - self._dts)
            self._dts = dts
        # A gap in time may be a pause in the recording, but not if bytes lie in it.
        near = 1 if self._format == "mpegts" else _NEAR_FRAMES  # a TS may be full of filler
        self._damaged |= abs(self._gap_at - self._unread_at) <= near

    def see_concealment(self) -> None:
        """The decoder had to make up part of a frame."""
        self._damaged = True

    def check(self) -> None:
        """Once the file has been read, raises what is wrong with it."""
        if self.packets < (listed := len(self._stream.index_entries)):
            message = f"the file holds only {self.packets:,} of its {listed:,} frames"
            raise DetectError(ErrorCode.TRUNCATED_IMAGE, message)
        if self._last_flagged:
            raise DetectError(ErrorCode.TRUNCATED_IMAGE, "the file ends within a frame")
        if self._is_short():
            message = f"the file is cut short after {self.packets:,} frames"
            raise DetectError(ErrorCode.TRUNCATED_IMAGE, message)
        # Where two TS files were joined, FFmpeg flags a packet that is whole.
        if self._damaged or (self._flagged and not self._restarted):
            message = "the file is damaged, so some frames are missing or spoilt"
            raise DetectError(ErrorCode.CORRUPT_IMAGE, message)

    def _see_bytes(self, packet: av.Packet) -> None:
        size, allowed = float(packet.size), float(_HEADER_BYTES)
        if self._format in _PADDED:
            size, allowed = size * 1.125, _PADDING_BYTES
        elif packet.has_sidedata(_ALPHA):
            size += packet.get_sidedata(_ALPHA).data_size
        position = packet.pos
        if position is not None and position > self._position:  # packets may share one
            if self._format == "asf" and self._position:
                self._asf_block = min(self._asf_block, position - self._position)
                allowed = self._asf_block
            skipped = position - self._read_to if self._position else 0  # the header is not a hole
            if skipped > allowed or (self._format == "flv" and skipped < 0):
                self._unread_at = self.packets
            self._position = self._read_to = position
        self._read_to += round(size)

    def _see_step(self, step: int) -> None:
        if step <= 0:
            self._restarted = True
            return
        usual = self._longest_step if self._format in _PADDED else self._shortest_step
        if step > 1.5 * usual > 0:
            self._gap_at = self.packets
        self._shortest_step = min(self._shortest_step, step)
        self._longest_step = max(self._longest_step, step)

    def _is_short(self) -> bool:
        if self._format == "mpegts":
            return all(self._size % size for size in _TS_PACKET_BYTES)
        if self._format not in _STATED_LENGTH:
            return False
        tick, stated = float(self._stream.time_base), self._container.duration or 0
        duration = stated / av.time_base
        if self._format == "avi":  # FFmpeg scales its duration to the file's size
            duration = self._stream.frames % _UNKNOWN_FRAMES * tick
        if duration:
            return self._end < duration - max(_SHORTFALL_SECONDS, 2 * self._longest_step * tick)
        if self._format == _MATROSKA:  # a browser's recording has nothing after its last frame
            return self._size > self._read_to + _TRAILER_BYTES
        # FFmpeg drops an ASF's duration if the file is not of the size that it states.
        return self._format == "asf" and bool(self._size)
