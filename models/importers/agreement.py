"""How well a bundle's detections agree with its source's."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ssdserve.models.importers.source import Found
from ssdserve.models.multibox.boxes import ious
from ssdserve.schema.model_spec import Defaults


@dataclass(frozen=True)
class Tolerance:
    """When two boxes are the same detection, and what share of matches to expect."""

    iou: float
    score: float
    least_score: float  # boxes under it are not compared
    expected: float


FLOAT = Tolerance(iou=0.95, score=0.02, least_score=0.0, expected=0.98)
# A bundle computes in floats what the source rounds to 8 bits at every layer. Among weak boxes
# that noise decides which survives NMS.
QUANTISED = Tolerance(iou=0.6, score=0.15, least_score=0.4, expected=0.8)
# A quantised file that is run in floats. The constants of its box decoder are still rounded.
UNROUNDED = Tolerance(iou=0.85, score=0.02, least_score=0.0, expected=0.9)


@dataclass(frozen=True)
class Agreement:
    """`boxes` counts each matched, missing, moved or extra box once."""

    pictures: int
    boxes: int
    matched: int
    tolerance: Tolerance

    @property
    def share(self) -> float:
        return self.matched / self.boxes if self.boxes else 1.0

    @property
    def passes(self) -> bool:
        return self.share >= self.tolerance.expected


def compare(
    pairs: Iterable[tuple[Found, Found]], options: Defaults, tolerance: Tolerance
) -> Agreement:
    """`pairs` are the source's and the bundle's answers for each picture, both under `options`."""
    pictures = boxes = matched = 0
    for source, bundle in pairs:
        floor = _floor((source, bundle), options, tolerance)
        hits = _matches(source, bundle, tolerance)
        found = hits[_counted(source, floor)].any(axis=1)
        extra = ~hits[:, _counted(bundle, floor)].any(axis=0)
        pictures += 1
        boxes += int(found.sum() + max((~found).sum(), extra.sum()))
        matched += int(found.sum())
    return Agreement(pictures, boxes, matched, tolerance)


def _floor(answers: tuple[Found, Found], options: Defaults, tolerance: Tolerance) -> float:
    """Near the threshold, or the end of a full list, a rounding decides whether a box is there."""
    full = [each.scores.min() for each in answers if len(each.scores) >= options.max_detections]
    edge = max([options.min_score, *full])
    return max(edge * (1 + tolerance.score), tolerance.least_score)


def _counted(answer: Found, floor: float) -> np.ndarray:
    """A box with no area takes a place in a source's list, but is no detection."""
    return (answer.scores > floor) & (answer.boxes[:, 2:] > answer.boxes[:, :2]).all(axis=1)


def _matches(first: Found, second: Found, tolerance: Tolerance) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        overlap = ious(first.boxes, second.boxes) >= tolerance.iou
    close = np.abs(first.scores[:, None] - second.scores) <= tolerance.score
    if first.keypoints is not None and second.keypoints is not None:
        apart = np.abs(first.keypoints[:, None] - second.keypoints).max(axis=(2, 3))
        sides = (first.boxes[:, 2:] - first.boxes[:, :2]).max(axis=1, keepdims=True)
        close &= apart <= (1 - tolerance.iou) * sides
    return overlap & close & (first.columns[:, None] == second.columns)
