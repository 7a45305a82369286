"""Decodes a batch of progressive JPEGs into planes of samples, in three launches."""

from pathlib import Path
from struct import Struct

import numpy as np

from ssdserve.gpu.kernels import Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.descriptors import PICTURE
from ssdserve.preprocess.jpeg.decoder import Planes
from ssdserve.preprocess.jpeg.progressive_record import (
    PROGRESSIVE_CONSTANTS,
    PROGRESSIVE_JPEG,
    SCAN,
)
from ssdserve.preprocess.jpeg.record import GROUP_BLOCKS

# Device addresses, but for the first two.
_BATCH = CStruct(
    "Batch",
    count="i8",
    record_bytes="i8",  # records are cut short after the most scans that any has
    jpegs="u8",
    files="u8",
    scratch="u8",  # an address an image
    group_ends="u8",  # int [count]: the running sum of the images' groups
    flags="u8",  # int [count], then the number of the next scan to be walked
)
_pack_batch = Struct(f"{_BATCH.size // 8}Q").pack
_SCANS_AT = dict(PROGRESSIVE_JPEG.dtype.fields or {})["scans"][1]
_PREPARE_THREADS = 256


def _stage(name: str) -> Program:
    constants = {
        **PROGRESSIVE_CONSTANTS,
        "GROUP_BLOCKS": GROUP_BLOCKS,
        "PREPARE_THREADS": _PREPARE_THREADS,
    }
    structs = [PICTURE, SCAN, PROGRESSIVE_JPEG, _BATCH]
    return Program(Path(__file__).with_name(name), structs, constants)


_PREPARE = _stage("prepare.cu")
_WALK = _stage("walk.cu")
_REPLAY = _stage("replay.cu")


def decode(
    records: np.ndarray, addresses: np.ndarray, workspace: Workspace, stream: Stream
) -> Planes:
    """As the sequential `decode`, for contiguous PROGRESSIVE_JPEG records.

    A batch takes as long as its longest scan, which is milliseconds, however few images it has.
    """
    count = len(records)
    if not count:
        return Planes(np.zeros(0, PICTURE.dtype), np.zeros(0, np.int64), workspace.take(0))
    scans = int(records["scan_count"].max())
    record_bytes = (_SCANS_AT + scans * SCAN.size + 7) & ~7
    ends = records["scratch_bytes"].cumsum(dtype=np.uint64)
    scratch = ends - records["scratch_bytes"] + workspace.take(ends[-1])
    group_ends = (records["blocks"] // GROUP_BLOCKS).cumsum(dtype=np.int32)
    jpegs = records.view(np.uint8).reshape(count, -1)[:, :record_bytes]
    parts = jpegs, addresses, scratch, group_ends, np.zeros(count + 1, np.int32)
    places = [
        workspace.upload(
            np.frombuffer(b"".join(part.tobytes() for part in parts), np.uint8), stream
        )
    ]
    for part in parts[:-1]:
        places.append(places[-1] + part.nbytes)

    batch = _pack_batch(count, record_bytes, *places)
    _PREPARE.launch("prepare_scans", (count, scans), _PREPARE_THREADS, batch, stream=stream)
    _WALK.launch("walk_scans", count * scans, 32, batch, stream=stream)
    _REPLAY.launch("replay_blocks", int(group_ends[-1]), GROUP_BLOCKS, batch, stream=stream)
    pictures = records["picture"].copy()
    pictures[:, :3] += scratch[:, None]
    sizes = records["blocks"].astype(np.int64) * 64
    return Planes(pictures.view(PICTURE.dtype)[:, 0], sizes, places[-1])
