"""The one internal call, onto which every protocol translates."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ssdserve.errors import DetectError
from ssdserve.inputs import Image, RawPixels
from ssdserve.models.descriptors import DETECTION
from ssdserve.options import NO_OPTIONS, Options
from ssdserve.results import Box, Detection, Result
from ssdserve.server.ipc.pool_state import ServedModel

# A view is a file still inside its message. An error is an image that its protocol refused.
Content = bytes | memoryview | RawPixels | DetectError
_NOTHING = np.empty(0, DETECTION.dtype)


@dataclass(frozen=True, slots=True)
class Call:
    images: Sequence[Image[Content]]
    options: Options = NO_OPTIONS
    model: str = ""  # empty: the default
    timeout: float | None = None  # seconds from now
    id: str = ""


@dataclass(frozen=True, slots=True)
class Outcome:
    """One image's answer, still as the kernel's rows."""

    id: str
    width: int = 0
    height: int = 0
    rows: np.ndarray = field(default_factory=lambda: _NOTHING)  # DETECTION
    regions: tuple[str, ...] = ()  # named by a row's `crop`
    partial: bool = False
    error: DetectError | None = None


@dataclass(slots=True)
class Timing:
    """Seconds. Where a call rode in several batches, the longest of each stage."""

    intake: float = 0
    queue: float = 0
    decode: float = 0
    network: float = 0
    total: float = 0


@dataclass(frozen=True, slots=True)
class Reply:
    model: ServedModel
    outcomes: Sequence[Outcome]
    timing: Timing

    def results(self) -> list[Result]:
        return [
            Result(
                outcome.id,
                outcome.width,
                outcome.height,
                tuple(self._detections(outcome)),
                outcome.error,
                outcome.partial,
                self.model.manifest.name,
                self.model.version,
            )
            for outcome in self.outcomes
        ]

    def _detections(self, outcome: Outcome) -> list[Detection]:
        detections = []
        for *box, score, column, crop in outcome.rows.view(_FLAT_DETECTION).tolist():
            kind = self.model.manifest.classes[column]
            assert kind is not None  # such columns are barred by their thresholds
            region = outcome.regions[crop] if outcome.regions else None
            detections.append(Detection(kind.label, kind.id, score, Box(*box), region))
        return detections


_FLAT_DETECTION = np.dtype("f4, f4, f4, f4, f4, u2, u2")


def drop_frames(error: BaseException) -> None:
    """An error's frames hold a call's images, often in a cycle. The collector counts objects, not
    bytes, so it would let gigabytes of failed calls pile up before it came."""
    link: BaseException | None = error
    while link is not None:
        link.__traceback__, link = None, link.__context__
