"""Reads the headers of a batch of files, in header.c, and says which of them the kernels take."""

from collections.abc import Container
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.gpu.structs import CStruct
from ssdserve.limits import Limits, check_pixels
from ssdserve.native.library import Library
from ssdserve.native.spans import SPAN, spans_of
from ssdserve.preprocess.descriptors import LAYOUT_CONSTANTS, PICTURE
from ssdserve.preprocess.jpeg.progressive_record import (
    PROGRESSIVE_CONSTANTS,
    PROGRESSIVE_JPEG,
    SCAN,
)
from ssdserve.preprocess.jpeg.record import CONSTANTS, JPEG, SCRATCH


class Kind(IntEnum):
    HOST = 0  # for Pillow to decode, or to name what is wrong
    SEQUENTIAL = 1  # sound, 8-bit, Huffman-coded, of one or three components
    PROGRESSIVE = 2  # likewise, with scans that finish every coefficient
    TOO_MANY_PIXELS = 3
    TOO_MANY_SEGMENTS = 4


# What describes a file of each kind to its kernels.
RECORDS = {Kind.SEQUENTIAL: JPEG, Kind.PROGRESSIVE: PROGRESSIVE_JPEG}
RECORD_BYTES = max(record.size for record in RECORDS.values())

HEADER = CStruct("Header", kind="i4", width="i4", height="i4", orientation="i4", scratch_bytes="i8")
_BOUNDS = CStruct("Bounds", pixels="i8", segments="i8", scans="i8")
LIBRARY = Library(
    Path(__file__).with_suffix(".c"),
    [SPAN, _BOUNDS, HEADER, PICTURE, JPEG, SCAN, PROGRESSIVE_JPEG],
    {
        **CONSTANTS,
        **PROGRESSIVE_CONSTANTS,
        **SCRATCH,
        **LAYOUT_CONSTANTS,
        **{f"KIND_{kind.name}": kind.value for kind in Kind},
        "RECORD_BYTES": RECORD_BYTES,
    },
)
_FEW = 24
_read_few = LIBRARY.function("read_headers", "bipbb", brief=True)
_read_many = LIBRARY.function("read_headers", "bipbb")
_read_orientation = LIBRARY.function("orientation_of", "pi", brief=True)


class JpegHeader(NamedTuple):
    kind: int
    width: int  # as stored
    height: int
    orientation: int
    scratch_bytes: int  # an upper bound on the workspace that decoding takes
    record: bytes


def read_headers(spans: bytearray, limits: Limits) -> tuple[bytearray, bytearray]:
    """A HEADER for each SPAN; and the records, RECORD_BYTES apart."""
    count = len(spans) // SPAN.size
    bounds = _BOUNDS.flat.pack(limits.max_pixels, limits.max_jpeg_segments, limits.max_jpeg_scans)
    headers, records = bytearray(count * HEADER.size), bytearray(count * RECORD_BYTES)
    (_read_few if count <= _FEW else _read_many)(spans, count, bounds, headers, records)
    return headers, records


def header_arrays(spans: bytearray, limits: Limits) -> tuple[np.ndarray, np.ndarray]:
    """The same as arrays, with a row of bytes for each record."""
    headers, records = read_headers(spans, limits)
    rows = np.frombuffer(records, np.uint8).reshape(-1, RECORD_BYTES)
    return np.frombuffer(headers, HEADER.dtype), rows


def check_limits(kind: int, width: int, height: int, limits: Limits) -> None:
    """Raises for the kinds that are refusals."""
    if kind == Kind.TOO_MANY_PIXELS:
        check_pixels(width, height, limits)
    if kind == Kind.TOO_MANY_SEGMENTS:
        raise DetectError(
            ErrorCode.TOO_LARGE,
            f"the JPEG has over {limits.max_jpeg_segments:,} segments (max_jpeg_segments)",
        )


def parse_header(
    data: bytes | memoryview, limits: Limits, kinds: Container[int] = (Kind.SEQUENTIAL,)
) -> JpegHeader | None:
    """The same for one file. None if it is of none of `kinds`."""
    header, record = read_headers(spans_of([data]), limits)
    kind, width, height, orientation, scratch = HEADER.flat.unpack(header)
    check_limits(kind, width, height, limits)
    if kind not in kinds:
        return None
    return JpegHeader(
        kind, width, height, orientation, scratch, bytes(record[: RECORDS[kind].size])
    )


def orientation_of(tiff: bytes) -> int:
    """1 to 8, from the EXIF block of a file of any format. Missing or broken EXIF means upright."""
    return _read_orientation(bytes(tiff), len(tiff))
