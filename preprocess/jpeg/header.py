"""Walks a JPEG's segments and decides whether the kernels take it.

This runs in Python for every image, so it notes only where the tables are; a kernel builds and
checks them. It accepts nothing that libjpeg refuses or would read another way.
"""

from struct import Struct
from typing import NamedTuple

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits, check_pixels
from ssdserve.preprocess.exif import orientation_of
from ssdserve.preprocess.jpeg.geometry import AC, NO_TABLE, QUANTISER, geometry_of, scan_of
from ssdserve.preprocess.jpeg.record import JPEG, TILE_BYTES, TILE_SCRATCH

__all__ = ["JPEG", "JpegHeader", "parse_header"]

_BASELINE, _EXTENDED, _DHT, _SOS, _DQT, _DRI = 0xFFC0, 0xFFC1, 0xFFC4, 0xFFDA, 0xFFDB, 0xFFDD
_APP0, _APP1, _APP14, _COM = 0xFFE0, 0xFFE1, 0xFFEE, 0xFFFE
_MARKERS = frozenset((_BASELINE, _EXTENDED, _DHT, _SOS, _DQT, _DRI, *range(_APP0, 0xFFF0), _COM))
_RST0 = 0xD0
_MAX_FILE_BYTES = 255 << 20  # the kernels count bits in 31
_MAX_TABLES = 256  # a segment can hold thousands, each a turn of a Python loop
# Slots 0 and 1 of either class hold the standard's example tables until a DHT replaces them.
_FIRST_TABLES = {NO_TABLE: 0, 0x00: 0, 0x01: 1, AC: 0, AC | 1: 1}
_HUFFMAN_SLOTS = frozenset(kind | slot for kind in (0, AC) for slot in range(4))
_SEGMENT = Struct(">HH").unpack_from
_FRAME = Struct(">BHHB").unpack_from
_OWN_PART = Struct("<19I").pack  # Jpeg up to work[1]


class JpegHeader(NamedTuple):
    width: int  # as stored
    height: int
    orientation: int
    record: bytes  # one JPEG struct
    scratch_bytes: int


def parse_header(data: bytes | memoryview, limits: Limits) -> JpegHeader | None:
    """None for anything but a sound 8-bit sequential Huffman JPEG of one or three components."""
    size = len(data)
    if size > _MAX_FILE_BYTES or data[:3] != b"\xff\xd8\xff":
        return None
    frame = b""
    width = height = orientation = restart_interval = table_count = missing = 0
    jfif, adobe_transform = False, None
    tables = _FIRST_TABLES.copy()  # slot: where its table is
    scans: tuple[tuple[bytes, int], ...] = ()
    tables_at: tuple[int, ...] = ()
    starts, ends, tiles = [0, 0, 0], [0, 0, 0], [0, 0, 0]

    end = 2
    for _ in range(limits.max_jpeg_segments):
        if end + 4 > size:
            return None
        marker, length = _SEGMENT(data, end)
        if marker not in _MARKERS:
            end = _next_segment(data, end)
            marker, length = _SEGMENT(data, end) if end + 4 <= size else (0, 0)
            if marker not in _MARKERS:
                return None
        start = end + 4
        end += 2 + length
        if not start <= end <= size:
            return None

        if marker == _DHT:
            while start < end:
                slot, symbols = data[start], sum(data[start + 1 : start + 17])
                table_count += 1
                if slot not in _HUFFMAN_SLOTS or symbols > 256 or table_count > _MAX_TABLES:
                    return None
                tables[slot] = start + 1
                start += 17 + symbols
            if start != end:
                return None
        elif marker == _DQT:
            while start < end:
                slot = data[start]
                table_count += 1
                if slot & 12 or table_count > _MAX_TABLES:
                    return None
                tables[QUANTISER | slot & 3] = start
                start += 129 if slot > 15 else 65
            if start != end:
                return None
        elif marker >= _APP0:
            if scans:
                continue
            if marker == _APP0:
                jfif = jfif or (length >= 16 and data[start : start + 5] == b"JFIF\0")
            elif marker == _APP1 and not orientation and data[start:end][:6] == b"Exif\0\0":
                orientation = orientation_of(bytes(data[start + 6 : end]))
            elif marker == _APP14 and length >= 14 and data[start : start + 5] == b"Adobe":
                adobe_transform = data[start + 11]
        elif marker <= _EXTENDED:
            if frame or length not in (11, 17):
                return None
            frame = bytes(data[start:end])
            bits, height, width, components = _FRAME(frame)
            if bits != 8 or length != 8 + 3 * components or not (width and height):
                return None
            check_pixels(width, height, limits)
            missing = (1 << components) - 1
        elif marker == _SOS:
            header, index = bytes(data[start:end]), len(scans)
            scan = scan_of(frame, header) if frame and length <= 12 else None
            if scan is None or scan.components & ~missing or index >= limits.max_jpeg_scans:
                return None
            try:
                own_at = scan.find_tables(tables)
            except KeyError:
                return None
            tables_at = tuple(map(max, tables_at, own_at)) if index else own_at
            scans += ((header, restart_interval),)
            missing ^= scan.components
            # A kernel finds where the last scan ends, so most files need no pass over their data.
            start, end = end, _next_segment(data, end) if missing else size
            starts[index], ends[index] = start, end + 2 if end + 2 < size else size
            tiles[index] = (ends[index] - (start & ~15)) // TILE_BYTES + 1
            if not missing:
                break
        elif length == 4:  # DRI
            restart_interval = data[start] << 8 | data[start + 1]
        else:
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
    sets = 1 if not tables_at[5] else 2 if tables_at[3:5] == tables_at[6:8] else 3
    record = _OWN_PART(*starts, *ends, *tables_at, sets, *tiles) + geometry.record
    scratch = geometry.scratch_bytes + sum(tiles) * TILE_SCRATCH
    return JpegHeader(width, height, orientation or 1, record, scratch)


def _next_segment(data: bytes | memoryview, start: int) -> int:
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
