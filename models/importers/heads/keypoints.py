"""Finds out by experiment whether a head holds keypoints, and how its graph decodes them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import msgspec
import numpy as np

from ssdserve.models.multibox.boxes import decode_keypoints
from ssdserve.schema.model_spec import MAX_KEYPOINTS, HeadSpec

# What a graph does to a keypoint's numbers before it decodes them as the multibox stage does, as a
# gain and a shift. YOLOv8 and YOLO11 double them, and count from the corner of the cell.
_LINES = (1.0, 0.0), (2.0, -0.5)


@dataclass(frozen=True)
class Keypoints:
    numbers: np.ndarray  # [anchors, 2 · keypoints], as in Tables
    line: tuple[float, float] = _LINES[0]
    columns: np.ndarray | None = None  # where the graph's outputs have them, if it decodes them
    scale: tuple[float, float] = 1, 1

    def decoded(self, table: np.ndarray) -> np.ndarray | None:
        """[rows, keypoints, 2] in 0 to 1, from the table of the graph's outputs."""
        if self.columns is None:
            return None
        return table[:, self.columns].reshape(len(table), len(self.columns) // 2, 2) / self.scale


@dataclass(frozen=True)
class Trial:
    """One anchor, and its row of the outputs when some values of the maps are changed."""

    row: int
    anchor: np.ndarray
    run: Callable[[tuple[Any, Any]], np.ndarray | None]
    slack: float  # in 0 to 1 of the input


def find_keypoints(
    numbers: np.ndarray, trial: Trial, head: HeadSpec, size: tuple[int, int], expected: int
) -> Keypoints | None:
    """A head that the graph gives undecoded counts only if it has the `expected` keypoints."""
    for each in (2, 3):  # numbers a keypoint. A bundle has no place for the third, its visibility.
        count, rest = divmod(numbers.shape[1], each)
        if rest or not 0 < count <= MAX_KEYPOINTS:
            continue
        pairs = numbers.reshape(len(numbers), count, each)[..., :2].reshape(len(numbers), -1)
        values = np.random.default_rng(0).uniform(3, 6, 2 * count)
        before, after = (trial.run((pairs[trial.row], x)) for x in (0, values))
        if before is None or after is None or (before != after).sum() != len(values):
            continue
        columns = np.flatnonzero(before != after)
        if np.allclose(after[columns], values, atol=1e-4):
            if (each, count) == (2, expected):
                return Keypoints(pairs)
            continue
        spec = msgspec.structs.replace(head, keypoints=count)
        for (gain, shift), scale in product(_LINES, ((1, 1), size)):
            row = np.concatenate([np.zeros(spec.box_columns - len(values)), gain * values + shift])
            right = decode_keypoints(spec, trial.anchor[None], row[None])[0]
            if np.allclose(after[columns].reshape(-1, 2) / scale, right, atol=trial.slack):
                return Keypoints(pairs, (gain, shift), columns, scale)
    return None
