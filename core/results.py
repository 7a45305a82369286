"""What a caller gets back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ssdserve.errors import DetectError

if TYPE_CHECKING:
    import numpy as np


class Box(NamedTuple):
    """Pixel edges in the image as EXIF turns it upright."""

    x1: float
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True, slots=True)
class Detection:
    label: str
    class_id: int
    score: float
    box: Box
    region: str | None = None


@dataclass(frozen=True, slots=True)
class Result:
    """One image's answer."""

    id: str
    width: int = 0
    height: int = 0
    _detections: tuple[Detection, ...] = ()
    error: DetectError | None = None
    partial: bool = False
    model: str = ""
    model_version: str = ""

    @property
    def detections(self) -> list[Detection]:
        """Best first. Raises `error`, if any, so a failure never passes for an empty scene."""
        if self.error is not None:
            raise DetectError(self.error.code, self.error.message)
        return list(self._detections)

    @property
    def boxes(self) -> "np.ndarray":
        """float32 [n, 4]: x1, y1, x2, y2."""
        return _array([found.box for found in self.detections], "float32").reshape(-1, 4)

    @property
    def scores(self) -> "np.ndarray":
        return _array([found.score for found in self.detections], "float32")

    @property
    def class_ids(self) -> "np.ndarray":
        return _array([found.class_id for found in self.detections], "int32")

    @property
    def labels(self) -> list[str]:
        return [found.label for found in self.detections]

    def to_coco(
        self, image_id: int | str, categories: Mapping[str, int] | None = None
    ) -> list[dict[str, Any]]:
        """Rows of a COCO results file.

        `categories` gives each label's category id, and labels it lacks are left out. Without it
        the ids are the model's own, which need not be a data set's.
        """
        return [
            {
                "image_id": image_id,
                "category_id": found.class_id if categories is None else categories[found.label],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": found.score,
            }
            for found in self.detections
            for x1, y1, x2, y2 in [found.box]
            if categories is None or found.label in categories
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with either `error` or `detections`."""
        if self.error is not None:
            error = self.error
            cause = {"code": error.code.value, "message": error.message}
            return {"id": self.id, "error": {**cause, "retryable": error.retryable}}
        return {
            "id": self.id,
            "width": self.width,
            "height": self.height,
            "model": self.model,
            "model_version": self.model_version,
            "partial": self.partial,
            "detections": [
                {
                    "label": found.label,
                    "class_id": found.class_id,
                    "score": round(found.score, 5),
                    "box": [round(edge, 2) for edge in found.box],
                    **({} if found.region is None else {"region": found.region}),
                }
                for found in self._detections
            ],
        }


def _array(values: list[Any], dtype: str) -> "np.ndarray":
    import numpy as np  # only here: a client that wants no arrays starts faster without it

    return np.array(values, dtype)
