"""One source's track ids, by trackforge's ByteTrack."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from ssdserve.results import Detection

TRACK_SCORE = 0.6  # as ByteTrack was published, like the margin below
_MARGIN = 0.1  # boxes this far below the score that starts a track are still matched first
_LOST_SECONDS = 2.0  # an object that was not seen for longer gets a new id
_LOST_FRAMES = 3  # but at a low rate, no sooner than after this many frames
_MOST_LOST_FRAMES = 60
_LEAST_OVERLAP = 0.1  # between a box and where its track was expected
_SAME_OBJECT = 0.3  # the overlap above which the weaker of two boxes may be a repeat


class Tracker:
    """Labels are tracked apart. Ids count from 1, and an object gets one when seen again."""

    def __init__(self, fps: float | None, track_score: float) -> None:
        self._patience, self._track_score = patience(fps), track_score
        self._weak = 0.99 * (track_score - _MARGIN)
        self._ids = count(1)
        self._labels: dict[int, _Label] = {}

    def update(self, detections: Sequence[Detection], time: float) -> list[int | None]:
        labels = self._labels = {
            key: label for key, label in self._labels.items() if time - label.seen <= self._patience
        }
        rows: dict[int, list[int]] = {key: [] for key in labels}
        for row, found in enumerate(detections):
            rows.setdefault(found.class_id, []).append(row)
        ids: list[int | None] = [None] * len(detections)
        for key, members in rows.items():
            label = labels.get(key) or labels.setdefault(key, _Label(self._track_score))
            known = {t: was for t, was in label.tracks.items() if time - was[0] <= self._patience}
            boxes = _as_inputs([detections[row] for row in members], self._weak)
            for track, _, _, _, member in label.tracker.update(boxes):
                if member is not None:
                    track_id = (known[track][1] or next(self._ids)) if track in known else None
                    known[track] = time, track_id
                    ids[members[member]], label.seen = track_id, time
            label.tracks = known
        return ids


def patience(fps: float | None) -> float:
    """How many seconds an object may go unseen and keep its id."""
    return max(_LOST_SECONDS, _LOST_FRAMES / fps) if fps else _LOST_SECONDS


class _Label:
    def __init__(self, track_score: float) -> None:
        from trackforge import BYTETRACK

        self.tracker: Any = BYTETRACK(
            track_thresh=max(0, track_score - _MARGIN),
            det_thresh=track_score,
            track_buffer=_MOST_LOST_FRAMES,
            match_thresh=1 - _LEAST_OVERLAP,
        )
        self.tracks: dict[int, tuple[float, int | None]] = {}  # when last seen, and our id
        self.seen = 0.0


def _as_inputs(found: Sequence[Detection], weak: float) -> list[tuple[list[float], float, int]]:
    """Best first. A detector often gives one object two boxes, which would make two tracks. So a
    box that overlaps a better one counts as `weak`: it can only keep a track going."""
    inputs = []
    distinct: list[tuple[float, ...]] = []
    for each in found:
        (x1, y1, x2, y2), score = each.box, each.score
        area = (x2 - x1) * (y2 - y1)
        for left, top, right, bottom, other in distinct:
            if x1 < right and left < x2 and y1 < bottom and top < y2:
                common = (min(x2, right) - max(x1, left)) * (min(y2, bottom) - max(y1, top))
                if common > _SAME_OBJECT * (area + other - common):
                    score = min(score, weak)
                    break
        else:
            distinct.append((x1, y1, x2, y2, area))
        inputs.append(([x1, y1, x2 - x1, y2 - y1], score, 0))
    return inputs
