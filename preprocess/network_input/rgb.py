"""Writes pictures of any layout out as interleaved RGB."""

from pathlib import Path

import numpy as np

from ssdserve.gpu.kernels import Program, Stream
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.descriptors import LAYOUT_CONSTANTS, PICTURE, Layout

_THREADS = 256
_MAX_BLOCKS = 1 << 15  # bounds the idle blocks that small pictures beside a large one are given
_PROGRAM = Program(
    Path(__file__).with_suffix(".cu"), [PICTURE], {**LAYOUT_CONSTANTS, "THREADS": _THREADS}
)


def to_rgb(pictures: np.ndarray, workspace: Workspace, stream: Stream) -> np.ndarray:
    """The same pictures as Layout.RGB, each 16-byte aligned and with no padding between rows."""
    count = len(pictures)
    targets = np.zeros(count, PICTURE.dtype)
    if not count:
        return targets
    pixels = pictures["width"].astype(np.int64) * pictures["height"]
    sizes = (pixels + 15) // 16 * 48
    ends = sizes.cumsum()
    targets["plane"][:, 0] = workspace.take(ends[-1]) + ends - sizes
    targets["pitch"][:, 0] = 3 * pictures["width"]
    targets["width"], targets["height"] = pictures["width"], pictures["height"]
    targets["layout"] = Layout.RGB
    write_rgb(pictures, targets["plane"][:, 0], workspace, stream)
    return targets


def write_rgb(
    pictures: np.ndarray, addresses: np.ndarray, workspace: Workspace, stream: Stream
) -> None:
    """`addresses` are 64-bit, and each has room for its picture's pixels."""
    count, most = (
        len(pictures),
        int((pictures["width"].astype(np.int64) * pictures["height"]).max()),
    )
    blocks = min(-(-most // (16 * _THREADS)), -(-_MAX_BLOCKS // count))
    both = np.frombuffer(pictures.tobytes() + addresses.tobytes(), np.uint8)
    at = workspace.upload(both, stream)
    _PROGRAM.launch("write_rgb", (blocks, count), _THREADS, at, at + pictures.nbytes, stream=stream)
