"""What a caller gets back."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdserve.errors import DetectError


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
