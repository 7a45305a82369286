"""A detection's row: what the kernels write, and what every protocol and output reads."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

ROW_FIELDS = {
    "box": "4f4",  # x1, y1, x2, y2 in pixels
    "score": "f4",
    "column": "u2",  # of the model's scores, which `Classes` names
    "crop": "u2",  # which of its image's network inputs found it
}


@cache
def row_dtype(keypoints: int) -> np.dtype:
    """The fields above, followed by any keypoints as (x, y) in pixels."""
    points = [("keypoints", "f4", (keypoints, 2))] if keypoints else []
    return np.dtype([*ROW_FIELDS.items(), *points])


def keypoints_in(row: np.dtype) -> int:
    return row["keypoints"].shape[0] if "keypoints" in (row.names or ()) else 0


class Classes:
    """The label and the class id that each value of a row's `column` stands for."""

    def __init__(self, pairs: Iterable[tuple[str, int]] = ()) -> None:
        self.pairs = tuple(pairs)
        self.labels = np.array([label for label, _ in self.pairs], object)
        self.ids = np.array([class_id for _, class_id in self.pairs], np.int32)


class Place(NamedTuple):
    """The region in which a detection was found, and the zones that hold it."""

    region: str | None = None
    zones: tuple[str, ...] = ()


NOWHERE = Place()
