"""Many photos' results as columns, from which every output is written."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import msgspec
import numpy as np

from ssdserve.errors import ErrorCode
from ssdserve.results import Detection, Result


class Detections(msgspec.Struct):
    """An entry a detection. The last three are empty if no detection has any."""

    labels: list[str]
    class_ids: list[int]
    scores: bytes  # float32
    boxes: bytes  # float32: x1, y1, x2, y2
    regions: list[str | None]
    zones: list[tuple[str, ...]]
    keypoints: list[Any]  # of (x, y)

    def rounded(self) -> tuple[list[float], list[list[float]]]:
        """The scores and boxes, as `Detection.to_dict` gives them."""
        scores, edges = (
            np.frombuffer(each, "f4").astype("f8") for each in (self.scores, self.boxes)
        )
        return scores.round(5).tolist(), edges.round(2).reshape(-1, 4).tolist()

    def rounded_points(self) -> list[list[tuple[float, float]]]:
        return [[(round(x, 2), round(y, 2)) for x, y in points] for points in self.keypoints]


class Batch(msgspec.Struct):
    """An entry a photo. One version of one model answered them all."""

    model: str
    model_version: str
    ids: list[str]
    widths: list[int]
    heights: list[int]
    partial: list[bool]
    counts: list[int]
    errors: dict[int, tuple[ErrorCode, str]]  # by the photo's place
    detections: Detections

    @staticmethod
    def of(ids: list[str], results: Sequence[Result], model: str, version: str) -> "Batch":
        found = [[] if result.error else result.detections for result in results]
        detections, counts = _from_objects(list(chain.from_iterable(found))), list(map(len, found))
        return Batch(
            model,
            version,
            ids,
            [result.width for result in results],
            [result.height for result in results],
            [result.partial for result in results],
            counts,
            {n: (e.code, e.message) for n, result in enumerate(results) if (e := result.error)},
            detections,
        )

    def spans(self) -> Iterator[tuple[int, int]]:
        """Where each photo's detections start and end."""
        return pairwise(accumulate(self.counts, initial=0))

    def text_ids(self) -> list[str]:
        """For UTF-8 outputs: with escapes for a file name's bytes that are not UTF-8."""
        return [
            id if id.isascii() else id.encode(errors="backslashreplace").decode() for id in self.ids
        ]


def _from_objects(found: list[Detection]) -> Detections:
    return Detections(
        [each.label for each in found],
        [each.class_id for each in found],
        np.array([each.score for each in found], "f4").tobytes(),
        np.array([edge for each in found for edge in each.box], "f4").tobytes(),
        _if_any([each.region for each in found]),
        _if_any([each.zones for each in found]),
        _if_any([list(map(list, each.keypoints)) for each in found]),
    )


def _if_any(values: list[Any]) -> list[Any]:
    return values if any(values) else []
