"""Decodes a batch of JPEGs into planes of samples, in seven launches whatever the batch holds."""

from dataclasses import dataclass
from pathlib import Path
from struct import Struct

import numpy as np

from ssdserve.gpu.kernels import Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.descriptors import PICTURE
from ssdserve.preprocess.jpeg import record
from ssdserve.preprocess.jpeg.record import GROUP_BLOCKS, GROUP_PIXELS, JPEG
from ssdserve.preprocess.jpeg.work_offsets import SingleWorkOffsets, WorkOffsets

# Device addresses, but for the count. Each scratch array is shared out by a row of `firsts`.
_BATCH = CStruct(
    "Batch",
    count="i8",
    # These three are one run of bytes, the batch's description.
    jpegs="u8",
    files="u8",
    firsts="u8",  # int [kind of work][3 × count + 1]: the running sum of Jpeg.work
    flags="u8",
    planes="u8",
    codings="u8",
    summaries="u8",
    destuffed="u8",
    subsequences="u8",
    work_lists="u8",
    interval_ends="u8",
    block_ends="u8",
    block_heads="u8",
    chunk_sums="u8",
)
_pack_batch = Struct(f"{_BATCH.size // 8}Q").pack
# The description of so few images goes up as an argument of the first kernel, which spares a copy.
_FEW_IMAGES, _FEW_BYTES = 4, 1536
_READ_AHEAD = 64  # bytes that the kernels may load, and not use, after the last scan

_SETTLE_THREADS = 1024
_DC_THREADS = 256
_DESTUFF_THREADS = record.TILE_BYTES // 16
_SYNCHRONISE_THREADS = record.TILE_SUBSEQUENCES + 32
_CONSTANTS = {
    **record.CONSTANTS,
    "DESTUFF_THREADS": _DESTUFF_THREADS,
    "SYNCHRONISE_THREADS": _SYNCHRONISE_THREADS,
    "SETTLE_THREADS": _SETTLE_THREADS,
    "FEW_IMAGES": _FEW_IMAGES,
    "FEW_BYTES": _FEW_BYTES,
    "DC_THREADS": _DC_THREADS,
}


def _stage(name: str) -> Program:
    return Program(Path(__file__).with_name(name), [PICTURE, JPEG, _BATCH], _CONSTANTS)


_DESTUFF = _stage("destuff.cu")
_SYNCHRONISE = _stage("synchronise.cu")
_SETTLE = _stage("settle.cu")
_LOCATE = _stage("locate.cu")
_DC = _stage("dc.cu")
_IDCT = _stage("idct.cu")


@dataclass(frozen=True)
class Planes:
    pictures: np.ndarray  # PICTURE; an image's planes are one run of bytes from plane[0]
    sizes: np.ndarray  # the length of each run
    flags: int  # device address of int32 [n]; where nonzero, the picture is not this image


def decode(
    records: np.ndarray, addresses: np.ndarray, workspace: Workspace, stream: Stream
) -> Planes:
    """Enqueue the decoding of the files that `parse_header` described in `records`.

    `addresses` are of the whole files on the device. Each is a multiple of 16, and 16 bytes after
    each file's end can be read.
    """
    count, take = len(records), workspace.take
    if not count:
        return Planes(np.zeros(0, PICTURE.dtype), np.zeros(0, np.int64), take(0))
    jpegs = records.tobytes()
    offsets = SingleWorkOffsets(jpegs) if count == 1 else WorkOffsets(records)
    description = jpegs + addresses.tobytes() + offsets.firsts
    if count <= _FEW_IMAGES:
        described, few = take(_FEW_BYTES), description.ljust(_FEW_BYTES)
    else:
        described = workspace.upload(np.frombuffer(description, np.uint8), stream)
        few = bytes(_FEW_BYTES)

    tiles, intervals, groups, chunks = offsets.totals
    subsequences, blocks = tiles * record.TILE_SUBSEQUENCES, groups * GROUP_BLOCKS
    flags, planes = take(4 * count), take(groups * GROUP_PIXELS)
    batch = _pack_batch(
        count,
        described,
        described + len(jpegs),
        described + len(jpegs) + 8 * count,
        flags,
        planes,
        take(count * record.CODING_BYTES),
        take(tiles * record.SUMMARY_BYTES),
        take(tiles * record.TILE_BYTES + _READ_AHEAD),
        take(subsequences * 16),
        take(subsequences * 8),
        take(intervals * 4),
        take(blocks * 4),
        take(blocks * 8),
        take(chunks * 4),
    )

    lookups = offsets.table_sets * record.TABLE_SET_BYTES
    _DESTUFF.launch("survey", 3 * count + tiles, _DESTUFF_THREADS, batch, few, stream=stream)
    for program, name, grid, threads, shared_bytes in (
        (_DESTUFF, "destuff", tiles, _DESTUFF_THREADS, 0),
        (_SYNCHRONISE, "synchronise_tiles", tiles, _SYNCHRONISE_THREADS, lookups),
        (_SETTLE, "settle_scans", (count, 3), _SETTLE_THREADS, 0),
        (_LOCATE, "locate_blocks", tiles, record.TILE_SUBSEQUENCES, lookups),
        (_DC, "sum_dc", chunks, _DC_THREADS, 0),
        (_IDCT, "decode_blocks", groups, GROUP_BLOCKS, 0),
    ):
        program.launch(name, grid, threads, batch, stream=stream, shared_bytes=shared_bytes)
    return Planes(*offsets.pictures_at(planes), flags)
