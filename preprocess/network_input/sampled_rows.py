"""The rows of a large frame that the resize reads, so that only those travel to the GPU.

Bilinear sampling reads at most two rows for each that it writes: 600 of a 1080p frame for an input
of 300, and 360 for one of 640. A packed frame is a table, followed by those rows:

    int32 [height]: each row's place among those kept | padding | the rows that are kept

A row that is left out has the place 0. Its weight is 0 wherever it is read.
"""

from functools import lru_cache

import numpy as np

from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.network_input.views import reads_planes
from ssdserve.preprocess.operators.host_resample import taps_of
from ssdserve.schema.model_spec import InputSpec
from ssdserve.system.free_list import aligned

_MOST_KEPT = 0.85  # of the rows


class SampledRows:
    def __init__(self, kept: np.ndarray, pitch: int) -> None:
        """`kept` has a bool for each row, and `pitch` is the bytes of one."""
        self._kept, self._pitch = kept, pitch
        self.rows_at = aligned(4 * len(kept))
        self._table = np.zeros(self.rows_at // 4, np.int32)
        self._table[: len(kept)][kept] = np.arange(np.count_nonzero(kept))
        starts, ends = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).T
        runs = np.stack([starts, ends - starts], axis=1) * pitch
        self._spans = np.concatenate([[(self._table.ctypes.data, self.rows_at)], runs])
        ends = self._spans[:, 1].cumsum()
        self.offsets = ends - self._spans[:, 1]  # of each span in the packed frame
        self.size = int(ends[-1])

    def spans(self, address: int) -> np.ndarray:
        """The address and the size of each piece to copy, for a frame that lies at `address`."""
        spans = self._spans.copy()
        spans[1:, 0] += address
        return spans

    def packed(self, frame: bytes | memoryview) -> bytes:
        rows = np.frombuffer(frame, np.uint8).reshape(-1, self._pitch)
        return self._table.tobytes() + rows[self._kept].tobytes()


@lru_cache(maxsize=64)
def sampled_rows(spec: InputSpec, views: bytes, height: int, pitch: int) -> SampledRows | None:
    """For an interleaved frame and its VIEWs. None if they read most of its rows."""
    if not reads_planes(spec):
        return None
    kept = np.zeros(height, bool)
    for view in np.frombuffer(views, VIEW.dtype):
        target, flip = (
            ("target_width", "flip_x") if view["transpose"] else ("target_height", "flip_y")
        )
        top, extent = int(view["y"]), int(view["height"])
        taps, weights = taps_of(extent, int(view[target]), spec.resize)
        read = taps[weights != 0]
        kept[top + (extent - 1 - read if view[flip] else read)] = True
    return SampledRows(kept, pitch) if kept.mean() <= _MOST_KEPT else None


def unpacked(packed: memoryview, rows_at: int, height: int, pitch: int) -> memoryview:
    """A whole frame again, which is right in the rows that are read."""
    rows = np.frombuffer(packed[rows_at:], np.uint8).reshape(-1, pitch)
    return rows.take(np.frombuffer(packed, np.int32, height), axis=0).reshape(-1).data
