"""What a caller gets for each frame."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ssdserve.errors import DetectError, bare, invalid
from ssdserve.results import Detection, Result
from ssdserve.video.events import Event


@dataclass
class Frame:
    """One frame's result. A source that fails or goes down gives one that has only an `error`."""

    source: str  # the camera's name
    number: int  # from 0, counting frames that were skipped
    time: float  # seconds into a file; for a live source, Unix time on arrival
    result: Result
    stream_time: float = 0.0  # seconds since the first frame, by the source's own clock
    events: list[Event] = field(default_factory=list)
    dropped: int = 0  # live frames since the one before that were replaced by a newer one
    lag: float = 0.0  # seconds from a live frame's arrival to its result
    last: bool = False  # the source has ended, failed for good or been removed
    notice: bool = False  # it is no frame: it only says that its camera went down or was removed
    _track_ids: list[int | None] | None = None
    _picture: Any = field(default=None, repr=False, compare=False)

    @property
    def error(self) -> DetectError | None:
        return self.result.error

    @cached_property
    def detections(self) -> list[Detection]:
        """Best first. Raises `error`, if any."""
        return self.result.detections

    @property
    def tracked(self) -> bool:
        return self._track_ids is not None

    @property
    def track_ids(self) -> list[int | None]:
        """One for each detection. None without tracking, and when an object is first seen."""
        return self._track_ids or [None] * len(self.result.labels)

    def pixels(self) -> np.ndarray:
        """The upright frame in host memory: uint8 [height, width, 3], RGB."""
        from ssdserve.video.pictures.host import rgb_array

        if self.error is not None:
            raise bare(self.error)
        if self._picture is None:
            raise invalid("pixels() needs detect_video(..., keep_pixels=True)")
        return rgb_array(self._picture)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with either `error` or `detections`."""
        when = {"source": self.source, "frame": self.number, "time": round(self.time, 3)}
        plain: dict[str, Any] = when | self.result.to_dict()
        del plain["id"]
        if found := plain.get("detections"):
            for each, track_id in zip(found, self.track_ids, strict=True):
                each["track_id"] = track_id
                each.setdefault("zones", [])
        plain["events"] = [event.to_dict() for event in self.events]
        return plain
