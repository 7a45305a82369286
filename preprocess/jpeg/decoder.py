"""Decodes a batch of JPEGs into planes of samples, in seven launches whatever the batch holds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ssdserve.kernels import Program, Stream
from ssdserve.preprocess.descriptors import PICTURE
from ssdserve.preprocess.jpeg import record
from ssdserve.preprocess.jpeg.record import GROUP_BLOCKS, GROUP_PIXELS, GROUPS, JPEG
from ssdserve.structs import CStruct
from ssdserve.workspace import Workspace

# Device addresses, but for the count. Each scratch array is shared out by a column of `firsts`.
_BATCH = CStruct(
    "Batch",
    count="i8",
    jpegs="u8",
    files="u8",
    flags="u8",
    firsts="u8",  # int [kind of work][3 × count + 1]: the running sum of Jpeg.work
    codings="u8",
    summaries="u8",
    destuffed="u8",
    subsequences="u8",
    work_lists="u8",
    interval_ends="u8",
    block_ends="u8",
    block_heads="u8",
    chunk_sums="u8",
    planes="u8",
)
_GROUP_PIXELS = np.int64(GROUP_PIXELS)  # widens the 32-bit counts that it multiplies
_READ_AHEAD = 64  # bytes that the kernels may load, and not use, after the last scan

_SETTLE_THREADS = 1024
_DC_THREADS = 128
_DESTUFF_THREADS = record.TILE_BYTES // 16
_SYNCHRONISE_THREADS = record.TILE_SUBSEQUENCES + 32
_CONSTANTS = {
    **record.CONSTANTS,
    "DESTUFF_THREADS": _DESTUFF_THREADS,
    "SYNCHRONISE_THREADS": _SYNCHRONISE_THREADS,
    "SETTLE_THREADS": _SETTLE_THREADS,
    "DC_THREADS": _DC_THREADS,
}


def _stage(name: str) -> Program:
    return Program(Path(__file__).with_name(name), [PICTURE, JPEG, _BATCH], _CONSTANTS)


_DESTUFF = _stage("destuff.cu")
_SYNCHRONISE = _stage("synchronise.cu")
_LOCATE = _stage("locate.cu")
_DC = _stage("dc.cu")
_IDCT = _stage("idct.cu")


@dataclass(frozen=True)
class Decoded:
    pictures: np.ndarray  # PICTURE; an image's planes are one run of bytes from plane[0]
    sizes: np.ndarray  # the length of each run
    flags: int  # device address of int32 [n]; where nonzero, the picture is not this image


def decode(
    records: np.ndarray, addresses: np.ndarray, workspace: Workspace, stream: Stream
) -> Decoded:
    """Enqueue the decoding of the files that `parse_header` described in `records`.

    `addresses` are of the whole files on the device. Each is a multiple of 16, and 16 bytes after
    each file's end can be read.
    """
    count = len(records)
    pictures = records["picture"].copy().view(PICTURE.dtype).reshape(count)
    if not count:
        return Decoded(pictures, np.zeros(0, np.int64), workspace.take(0))
    firsts = np.zeros((4, 3 * count + 1), np.int32)
    records["work"].transpose(1, 0, 2).reshape(4, -1).cumsum(1, out=firsts[:, 1:])
    tiles, intervals, groups, chunks = firsts[:, -1].tolist()

    take = workspace.take
    subsequences = tiles * record.TILE_SUBSEQUENCES
    planes = take(groups * GROUP_PIXELS)
    scratch = (
        take(count * record.CODING_BYTES),
        take(tiles * record.SUMMARY_BYTES),
        take(tiles * record.TILE_BYTES + _READ_AHEAD),
        take(subsequences * 16),
        take(subsequences * 8),
        take(intervals * 4),
        take(groups * GROUP_BLOCKS * 4),
        take(groups * GROUP_BLOCKS * 8),
        take(chunks * 4),
    )
    # One copy takes up all four arrays.
    described = records.tobytes(), addresses.tobytes(), bytes(4 * count), firsts.tobytes()
    jpegs = workspace.upload(np.frombuffer(b"".join(described), np.uint8), stream)
    files = jpegs + count * JPEG.size
    flags = files + 8 * count
    fields = count, jpegs, files, flags, flags + 4 * count, *scratch, planes
    batch = np.array([fields], _BATCH.dtype)

    _DESTUFF.launch("survey", count + tiles, _DESTUFF_THREADS, batch, stream=stream)
    _DESTUFF.launch("destuff", tiles, _DESTUFF_THREADS, batch, stream=stream)
    _SYNCHRONISE.launch("synchronise_tiles", tiles, _SYNCHRONISE_THREADS, batch, stream=stream)
    _SYNCHRONISE.launch("settle_scans", (count, 3), _SETTLE_THREADS, batch, stream=stream)
    _LOCATE.launch("locate_blocks", tiles, record.TILE_SUBSEQUENCES, batch, stream=stream)
    _DC.launch("sum_dc", chunks, _DC_THREADS, batch, stream=stream)
    _IDCT.launch("decode_blocks", groups, GROUP_BLOCKS, batch, stream=stream)

    edges = firsts[GROUPS, ::3] * _GROUP_PIXELS
    pictures["plane"] += (edges[:-1, None] + planes).view(np.uint64)
    return Decoded(pictures, edges[1:] - edges[:-1], flags)
