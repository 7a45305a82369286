"""What a caller gets for each frame."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ssdserve.errors import DetectError, invalid
from ssdserve.inputs import RawPixels
from ssdserve.results import Detection, Result

if TYPE_CHECKING:
    import numpy as np

Picture = Any  # a JPEG's bytes, RawPixels in RGB, or a CuPy array of RGB


@dataclass(frozen=True)
class Frame:
    source: str  # the camera's name
    number: int  # from 0, counting frames that were skipped
    time: float  # seconds into a file; for a live source, Unix time on arrival
    result: Result
    _track_ids: list[int | None] | None = None
    _picture: Picture = field(default=None, repr=False, compare=False)

    @property
    def error(self) -> DetectError | None:
        return self.result.error

    @cached_property
    def detections(self) -> list[Detection]:
        """Best first. Raises `error`, if any."""
        return self.result.detections

    @property
    def track_ids(self) -> list[int | None]:
        """One for each detection. None without tracking, and when an object is first seen."""
        return self._track_ids or [None] * len(self.detections)

    def pixels(self) -> "np.ndarray":
        """The upright frame in host memory: uint8 [height, width, 3], RGB."""
        import numpy as np

        if self.error is not None:
            raise DetectError(self.error.code, self.error.message)
        if (picture := self._picture) is None:
            raise invalid("pixels() needs detect_video(..., keep_pixels=True)")
        if isinstance(picture, RawPixels):
            shape = picture.height, picture.width, 3
            return np.frombuffer(picture.data, np.uint8).reshape(shape).copy()
        if isinstance(picture, bytes):
            from ssdserve.limits import Limits
            from ssdserve.preprocess.pillow.decode import decode_on_host

            return np.array(decode_on_host(picture, Limits(), allow_partial=True).pixels)
        with picture.device:
            return picture.get()

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with either `error` or `detections`."""
        plain = self.result.to_dict()
        del plain["id"]
        if self.error is None:
            plain["detections"] = [
                found.to_dict() | {"track_id": track_id, "zones": list(found.zones)}
                for found, track_id in zip(self.detections, self.track_ids, strict=True)
            ]
        return {"source": self.source, "frame": self.number, "time": round(self.time, 3), **plain}
