"""Walks a JPEG's segments and decides whether the kernels take it.

This runs in Python for every image, so it notes only where the tables are; a kernel builds and
checks them. It accepts nothing that libjpeg refuses or would read another way.
"""

from struct import Struct
from typing import NamedTuple

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits
from ssdserve.preprocess.exif import orientation_of
from ssdserve.preprocess.host_image import check_pixels
from ssdserve.preprocess.jpeg.geometry import components_of, geometry_of
from ssdserve.preprocess.jpeg.record import JPEG, TILE_BYTES, scratch_bytes

__all__ = ["JPEG", "JpegHeader", "parse_header"]

_BASELINE, _EXTENDED, _DHT, _RST0, _SOS, _DQT, _DRI = 0xC0, 0xC1, 0xC4, 0xD0, 0xDA, 0xDB, 0xDD
_APP0, _APP1, _APP14, _APP15, _COM = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE
_NOT_SEGMENTS = frozenset((0x00, 0xFF, *range(_RST0, _RST0 + 8)))
_MAX_FILE_BYTES = 255 << 20  # the kernels count bits in 31
_MAX_TABLES = 256  # a segment can hold thousands, each a turn of a Python loop
# Slots 0 and 1 of either class hold the standard's example tables until a DHT replaces them.
_DEFAULT_HUFFMAN = {0x00: 0, 0x01: 1, 0x10: 0, 0x11: 1}
_HUFFMAN_SLOTS = frozenset(kind | slot for kind in (0x00, 0x10) for slot in range(4))
_SEGMENT = Struct(">BBH").unpack_from
_OWN_PART = Struct("<18I").pack  # Jpeg up to work[1]


class JpegHeader(NamedTuple):
    width: int  # as stored
    height: int
    orientation: int
    record: bytes  # one JPEG struct
    scratch_bytes: int


def parse_header(data: bytes, limits: Limits) -> JpegHeader | None:
    """None for anything but a sound 8-bit sequential Huffman JPEG of one or three components."""
    size = len(data)
    if size > _MAX_FILE_BYTES or not data.startswith(b"\xff\xd8\xff"):
        return None
    frame = b""
    width = height = orientation = restart_interval = tables = missing = 0
    jfif, adobe_transform = False, None
    huffman = _DEFAULT_HUFFMAN.copy()
    quantisers: dict[int, int] = {}
    scans: tuple[tuple[bytes, int], ...] = ()
    starts, ends, tiles, quantiser_at, huffman_at = [0] * 3, [0] * 3, [0] * 3, [0] * 3, [0] * 6

    end = 2
    for _ in range(limits.max_jpeg_segments):
        if end + 4 > size:
            return None
        lead, marker, length = _SEGMENT(data, end)
        if lead != 0xFF or marker in _NOT_SEGMENTS:
            end = _next_segment(data, end)
            if end + 4 > size:
                return None
            lead, marker, length = _SEGMENT(data, end)
        start = end + 4
        end += 2 + length
        if length < 2 or end > size:
            return None

        if marker == _DHT:
            while start + 17 <= end:
                symbols = sum(data[start + 1 : start + 17])
                tables += 1
                if data[start] not in _HUFFMAN_SLOTS or symbols > 256 or tables > _MAX_TABLES:
                    return None
                huffman[data[start]] = start + 1
                start += 17 + symbols
            if start != end:
                return None
        elif marker == _DQT:
            while start < end:
                tables += 1
                if data[start] & 15 > 3 or tables > _MAX_TABLES:
                    return None
                quantisers[data[start] & 15] = start
                start += 129 if data[start] >> 4 else 65
            if start != end:
                return None
        elif _APP0 <= marker <= _APP15:
            if scans:
                continue
            if marker == _APP0:
                jfif = jfif or (length >= 16 and data.startswith(b"JFIF\0", start))
            elif marker == _APP1 and not orientation and data.startswith(b"Exif\0\0", start, end):
                orientation = orientation_of(data[start + 6 : end])
            elif marker == _APP14 and length >= 14 and data.startswith(b"Adobe", start):
                adobe_transform = data[start + 11]
        elif marker in (_BASELINE, _EXTENDED):
            if frame or length not in (11, 17):
                return None
            frame = data[start:end]
            height, width, missing = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4], frame[5]
            if frame[0] != 8 or length != 8 + 3 * missing:
                return None
            check_pixels(width, height, limits)
        elif marker == _SOS:
            header, scan = data[start:end], len(scans)
            members = components_of(frame, header) if frame and length <= 12 else ()
            if not members or scan >= limits.max_jpeg_scans:
                return None
            for member, quantiser, dc, ac in members:
                if quantiser_at[member]:
                    return None
                try:
                    quantiser_at[member] = quantisers[quantiser]
                    huffman_at[2 * member] = huffman[dc]
                    huffman_at[2 * member + 1] = huffman[0x10 | ac]
                except KeyError:
                    return None
            scans += ((header, restart_interval),)
            missing -= len(members)
            # A kernel finds where the last scan ends, so most files need no pass over their data.
            start, end = end, _next_segment(data, end) if missing else size
            starts[scan], ends[scan] = start, min(end + 2, size)
            tiles[scan] = (ends[scan] - (start & ~15)) // TILE_BYTES + 1
            if not missing:
                break
        elif marker == _DRI and length == 4:
            restart_interval = data[start] << 8 | data[start + 1]
        elif marker != _COM:
            return None
    else:
        raise DetectError(
            ErrorCode.TOO_LARGE,
            f"the JPEG has over {limits.max_jpeg_segments:,} segments (max_jpeg_segments)",
        )

    stored_as_rgb = not jfif and (
        frame[6::3] == b"RGB" if adobe_transform is None else adobe_transform == 0
    )
    geometry = geometry_of(frame, scans, stored_as_rgb)
    if geometry is None:
        return None
    record = _OWN_PART(*starts, *ends, *quantiser_at, *huffman_at, *tiles) + geometry.record
    scratch = scratch_bytes(sum(tiles), geometry.intervals, geometry.groups)
    return JpegHeader(width, height, orientation or 1, record, scratch)


def _next_segment(data: bytes, start: int) -> int:
    """Past junk, fill bytes, entropy-coded data and restart markers; `len(data)` if there is none.

    In NumPy, because a regular expression takes seconds over a large file made of FF bytes.
    """
    everything = np.frombuffer(data, np.uint8)
    step = 256
    while start + 1 < len(data):
        piece = everything[start : start + step + 1]
        code = piece[1:]
        found = (piece[:-1] == 0xFF) & (code != 0) & (code != 0xFF) & (code & 0xF8 != _RST0)
        if found.any():
            return start + int(found.argmax())
        start, step = start + step, min(8 * step, 1 << 17)
    return len(data)
