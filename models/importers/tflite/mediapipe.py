"""MediaPipe's face, palm and pose detectors, whose settings are in MediaPipe and not in the file.

They are told by their shapes: one score, and a box with keypoints, for each of so many anchors.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ssdserve.models.importers.labels.files import label_rows
from ssdserve.schema.model_spec import Defaults, ResizeSpec

_MINUS_ONE_TO_ONE, _ZERO_TO_ONE = (127.5, 127.5), (0.0, 255.0)


@dataclass(frozen=True)
class MediaPipeFamily:
    name: str
    label: str
    side: int
    keypoints: int
    levels: tuple[tuple[int, int], ...]  # stride, and anchors a cell
    normalisation: tuple[float, float] | None  # None: it differs between releases
    min_score: float = 0.5

    @property
    def counts(self) -> list[int]:
        return [(self.side // stride) ** 2 * each for stride, each in self.levels]

    def fields(self) -> dict[str, Any]:
        """A SourceNetwork's."""
        grids = [(self.side // stride, each) for stride, each in self.levels]
        anchors = [
            ((x + 0.5) / grid, (y + 0.5) / grid, 1, 1)
            for grid, each in grids
            for y, x, _ in np.ndindex(grid, grid, each)
        ]
        return {
            "kind": f"MediaPipe {self.name}",
            "anchors": np.array(anchors),
            "head": {
                "activation": "sigmoid",
                "coding": "linear",
                "order": "xy",
                "variances": (1 / self.side,) * 4,
                "keypoints": self.keypoints,
            },
            # MediaPipe warps with no half-pixel shift, which at these sizes moves every box.
            "resize": ResizeSpec(centres="legacy", fit="letterbox"),
            "defaults": Defaults(min_score=self.min_score, iou_threshold=0.3, nms="weighted"),
            "background": False,
            "labels": label_rows([self.label]),
        }


_FAMILIES = (
    MediaPipeFamily("BlazeFace, short range", "face", 128, 6, ((8, 2), (16, 6)), _MINUS_ONE_TO_ONE),
    MediaPipeFamily(
        "BlazeFace, back camera", "face", 256, 6, ((16, 2), (32, 6)), _MINUS_ONE_TO_ONE, 0.65
    ),
    MediaPipeFamily("BlazeFace, full range", "face", 192, 6, ((4, 1),), _MINUS_ONE_TO_ONE, 0.6),
    MediaPipeFamily("palm detector", "palm", 192, 7, ((8, 2), (16, 6)), _ZERO_TO_ONE),
    MediaPipeFamily("palm detector", "palm", 128, 7, ((8, 2), (16, 6)), None),
    MediaPipeFamily("palm detector", "palm", 256, 7, ((8, 2), (16, 2), (32, 6)), None),
    MediaPipeFamily(
        "pose detector", "person", 224, 4, ((8, 2), (16, 2), (32, 6)), _MINUS_ONE_TO_ONE
    ),
    MediaPipeFamily("pose detector", "person", 128, 4, ((8, 2), (16, 6)), None),
)


def find_family(
    size: tuple[int, int], shapes: list[tuple[int, ...]]
) -> tuple[MediaPipeFamily, list[int], list[int]] | None:
    """Also which outputs hold its boxes and its scores: one each, or one for each level."""
    for family in _FAMILIES:
        for counts in ([sum(family.counts)], family.counts):
            boxes = [(1, count, 4 + 2 * family.keypoints) for count in counts]
            scores = [(1, count, 1) for count in counts]
            if size == (family.side,) * 2 and sorted(shapes) == sorted(boxes + scores):
                return family, list(map(shapes.index, boxes)), list(map(shapes.index, scores))
    return None
