"""Detections as the kernels write them, and their way to objects and arrays."""

from collections.abc import Iterator, Sequence
from functools import cache

import msgspec
import numpy as np

from ssdserve.results import Box, Detection, LazyDetections, Point

_FLOAT32, _UINT16 = np.dtype(np.float32), np.dtype(np.uint16)
_SCORE_AT, _COLUMN_AT = 16, 20
_NO_ROW = bytes(24)  # NumPy wants an offset to lie inside its buffer


@cache
def row_dtype(keypoints: int) -> np.dtype:
    """A DETECTION, followed by its keypoints as (x, y) in pixels."""
    fields = [("box", "f4", 4), ("score", "f4"), ("column", "u2"), ("crop", "u2")]
    return np.dtype([*fields, ("keypoints", "f4", (keypoints, 2))] if keypoints else fields)


class RowTable:
    """What the numbers in a row stand for, under one model and one set of options."""

    def __init__(
        self, classes: Sequence[tuple[str, int]], keypoints: int, regions: Sequence[str]
    ) -> None:
        """`classes` has each score column's label and id."""
        self.dtype = row_dtype(keypoints)
        self.row_bytes = self.dtype.itemsize
        self.classes = classes
        self.class_ids = np.array([class_id for _, class_id in classes], np.int32)
        self.regions = regions  # named by a row's `crop`
        self.flat = np.dtype("f4, f4, f4, f4, f4, u2, u2" + ", f4, f4" * keypoints)


class Rows(LazyDetections, msgspec.Struct, gc=False, eq=False):
    """One image's rows. Those of many join into one array, of the table's dtype."""

    data: bytes
    table: RowTable
    zones: Sequence[tuple[str, ...]] = ()  # each row's, if the options gave any

    def __len__(self) -> int:
        return len(self.data) // self.table.row_bytes

    def __iter__(self) -> Iterator[Detection]:
        table, zones = self.table, self.zones
        rows = np.frombuffer(self.data, table.flat).tolist()
        for index, (x1, y1, x2, y2, score, column, crop, *points) in enumerate(rows):
            label, class_id = table.classes[column]
            yield Detection(
                label,
                class_id,
                score,
                Box(x1, y1, x2, y2),
                table.regions[crop] if table.regions else None,
                tuple(map(Point, points[::2], points[1::2])) if points else (),
                zones[index] if zones else (),
            )

    def array(self, name: str) -> np.ndarray:
        """A structured array would take several times as long."""
        size, data = self.table.row_bytes, self.data or _NO_ROW
        count = len(self.data) // size
        if name == "box":
            return np.ndarray((count, 4), _FLOAT32, data, 0, (size, 4)).copy()
        if name == "score":
            return np.ndarray(count, _FLOAT32, data, _SCORE_AT, (size,)).copy()
        return self.table.class_ids.take(np.ndarray(count, _UINT16, data, _COLUMN_AT, (size,)))
