"""What a caller gets back."""

from collections.abc import Iterable, Iterator, Mapping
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


class Point(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True, slots=True)
class Detection:
    label: str
    class_id: int
    score: float
    box: Box
    region: str | None = None
    keypoints: tuple[Point, ...] = ()  # in the same pixels as the box
    zones: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. What is not set is left out."""
        plain = {
            "label": self.label,
            "class_id": self.class_id,
            "score": round(self.score, 5),
            "box": [round(edge, 2) for edge in self.box],
        }
        if self.region is not None:
            plain["region"] = self.region
        if self.keypoints:
            plain["keypoints"] = [[round(x, 2), round(y, 2)] for x, y in self.keypoints]
        if self.zones:
            plain["zones"] = list(self.zones)
        return plain


class LazyDetections:
    """Detections that become objects only when asked. A subclass that has them as arrays already
    also overrides `array`."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Detection]:
        raise NotImplementedError

    def array(self, name: str) -> "np.ndarray":
        """One field of every detection: box, score or class_id."""
        return _array(self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | LazyDetections) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


@dataclass(frozen=True, slots=True)
class Result:
    """One image's answer."""

    id: str
    width: int = 0
    height: int = 0
    _detections: tuple[Detection, ...] | LazyDetections = ()
    error: DetectError | None = None
    partial: bool = False
    model: str = ""
    model_version: str = ""

    @property
    def detections(self) -> list[Detection]:
        """Best first. Raises `error`, if any, so a failure never passes for an empty scene."""
        return list(self._found())

    @property
    def boxes(self) -> "np.ndarray":
        """float32 [n, 4]: x1, y1, x2, y2."""
        return self._array("box")

    @property
    def scores(self) -> "np.ndarray":
        return self._array("score")

    @property
    def class_ids(self) -> "np.ndarray":
        return self._array("class_id")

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
            "detections": [found.to_dict() for found in self._detections],
        }

    def _found(self) -> tuple[Detection, ...] | LazyDetections:
        if self.error is not None:
            raise DetectError(self.error.code, self.error.message)
        return self._detections

    def _array(self, name: str) -> "np.ndarray":
        found = self._detections if self.error is None else self._found()
        return _array(found, name) if isinstance(found, tuple) else found.array(name)


class _Unfrozen:
    __slots__ = Result.__slots__


def answered(
    id: str, width: int, height: int, found: LazyDetections, partial: bool, model: str, version: str
) -> Result:
    """A Result without an error, in a quarter of the time that a frozen class takes to make."""
    result: Any = _Unfrozen()
    result.id, result.width, result.height = id, width, height
    result._detections, result.error, result.partial = found, None, partial
    result.model, result.model_version = model, version
    result.__class__ = Result
    return result


def _array(detections: Iterable[Detection], name: str) -> "np.ndarray":
    import numpy as np  # only here: a client that wants no arrays starts faster without it

    kind = "int32" if name == "class_id" else "float32"
    values = np.array([getattr(found, name) for found in detections], kind)
    return values.reshape(-1, 4) if name == "box" else values
