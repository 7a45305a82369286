"""Turns one source's tracks into events: they begin and end, visit zones and cross lines.

An object stands at the bottom centre of its box. Boxes jitter, so an object has left a zone or
crossed a line only once it stands clear of the edge.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import hypot, sqrt
from typing import Any, Literal, NamedTuple

from ssdserve.options import Zone
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Place
from ssdserve.video.cameras import Line
from ssdserve.video.tracking import LOST_SECONDS, Edges, Track, Tracker

EventKind = Literal[
    "track_began",
    "track_ended",
    "zone_entered",
    "zone_left",
    "line_crossed",
    "camera_down",
    "camera_up",
]
Spot = tuple[float, float]  # in pixels
Segment = tuple[Spot, Spot]
Report = Callable[..., None]  # takes an event's kind, and its details by name

# Distances from an edge are shares of the root of the box's area. An object is clear of a line once
# it is far from it, or has kept to one side for a while, and not too near on average.
_FAR, _NEAR = 0.25, 0.09
_WHILE_SECONDS, _WHILE_FRAMES = 0.75, 3


class Event(NamedTuple):
    """Something that happened at a source. The details that its kind lacks are None."""

    kind: EventKind
    source: str
    frame: int
    time: float  # that of its frame
    track_id: int | None = None
    label: str | None = None
    zone: str | None = None
    line: str | None = None
    direction: Literal["in", "out"] | None = None
    seconds: float | None = None  # how long the track, the stay in the zone or the outage lasted
    cause: str | None = None  # why the camera went down

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, in which `kind` is called `event`."""
        return {
            name: round(value, 3) if isinstance(value, float) else value
            for name, value in zip(("event", *self._fields[1:]), self, strict=True)
            if value is not None
        }


class TrackerColumns(NamedTuple):
    """A batch's rows as lists, which plain Python reads far faster than arrays."""

    offsets: list[int]
    sizes: list[list[int]]
    boxes: list[Edges]
    scores: list[float]
    class_ids: list[int]
    labels: list[str]
    places: Sequence[Place]

    @staticmethod
    def of(batch: ResultBatch) -> "TrackerColumns":
        arrays = batch.offsets, batch.sizes, batch.boxes, batch.scores, batch.class_ids
        offsets, sizes, boxes, scores, class_ids = (array.tolist() for array in arrays)
        return TrackerColumns(offsets, sizes, boxes, scores, class_ids, batch.labels, batch.places)


@dataclass(slots=True)
class _Stay:
    """A track's time in one zone."""

    entered: float
    until: float  # when it was first seen outside, or else last seen inside
    outside_since: float | None = None  # by the tracker's clock


@dataclass(slots=True)
class _Passage:
    """Where a track stands with one line. A side is True to the right of it."""

    settled: bool  # the side on which it began, or last stood clear
    side: bool
    through: bool = False  # it last changed sides between the line's ends, not around them
    was_clear: bool = False
    since: float = 0.0  # when it came to this side, by the tracker's clock
    frames: int = 0  # in which it has been seen on this side
    distances: float = 0.0  # and their sum

    def is_clear(self, distance: float, now: float) -> bool:
        self.frames, self.distances = self.frames + 1, self.distances + distance
        return distance > _FAR or (
            self.frames >= _WHILE_FRAMES
            and now - self.since >= _WHILE_SECONDS
            and self.distances > _NEAR * self.frames
        )


@dataclass(slots=True)
class _Visitor:
    label: str
    began: float
    seen: float
    spot: Spot
    passages: list[_Passage]  # one for each line
    stays: dict[str, _Stay] = field(default_factory=dict)


class Scene:
    """What one source shows, from frame to frame. Times are seconds by the source's own clock."""

    def __init__(self, tracker: Tracker, zones: Sequence[Zone], lines: Sequence[Line]) -> None:
        self.tracker, self._zones, self._lines = tracker, zones, lines
        self._visitors: dict[Track, _Visitor] = {}
        self._size: list[int] = []
        self._segments: list[Segment] = []  # of the lines
        self._outlines: dict[str, list[Segment]] = {}
        self._before = 0.0  # the time of the last frame

    def observe(
        self, columns: TrackerColumns, index: int, time: float, report: Report
    ) -> list[int | None]:
        """The track id of each box in frame `index` of the batch."""
        if (size := columns.sizes[index]) != self._size:
            self.end(report)
            self._resize(size)
        tracker, first = self.tracker, columns.offsets[index]
        rows = slice(first, columns.offsets[index + 1])
        ids = tracker.update(
            columns.boxes[rows], columns.scores[rows], columns.class_ids[rows], time
        )
        for track in tracker.ended:
            self._end(track, report)
        for track in tracker.matched:
            visitor = self._visitors.get(track)
            if visitor is None:
                visitor = self._begin(track, columns.labels[first + track.row], report)
            visitor.seen = time
            zones = columns.places[first + track.row].zones if columns.places else ()
            if self._lines:
                self._follow_lines(track, visitor, report)
            if zones or visitor.stays:
                self._follow_zones(track, visitor, zones, report)
        self._before = time
        return ids

    def end(self, report: Report) -> None:
        """Ends every track."""
        self.tracker.clear()
        for track in list(self._visitors):
            self._end(track, report)

    def _resize(self, size: list[int]) -> None:
        self._size = width, height = size
        self._segments = [
            ((x1 * width, y1 * height), (x2 * width, y2 * height))
            for _, x1, y1, x2, y2 in self._lines
        ]
        self._outlines = {}
        for name, polygon in self._zones:
            corners = [(x * width, y * height) for x, y in polygon]
            edges = zip(corners, [*corners[1:], corners[0]], strict=True)
            self._outlines.setdefault(name, []).extend(edges)

    def _begin(self, track: Track, label: str, report: Report) -> _Visitor:
        """From its first box, since it may have crossed a line before it had an id."""
        spot = _spot_of(track.first_box)
        sides = [_offset(segment, spot) > 0 for segment in self._segments]
        passages = [_Passage(side, side, since=track.seen) for side in sides]
        visitor = self._visitors[track] = _Visitor(label, self._before, 0, spot, passages)
        report("track_began", track_id=track.id, label=label)
        return visitor

    def _end(self, track: Track, report: Report) -> None:
        visitor = self._visitors.pop(track)
        report = partial(report, track_id=track.id, label=visitor.label)
        for line, passage in zip(self._lines, visitor.passages, strict=True):
            # It came up to the line and vanished just beyond it, as through a door.
            if passage.was_clear and passage.through and passage.side != passage.settled:
                report("line_crossed", line=line.name, direction="in" if passage.side else "out")
        for zone, stay in visitor.stays.items():
            report("zone_left", zone=zone, seconds=stay.until - stay.entered)
        report("track_ended", seconds=visitor.seen - visitor.began)

    def _follow_lines(self, track: Track, visitor: _Visitor, report: Report) -> None:
        spot, scale = _spot_of(track.box), _scale_of(track)
        for line, ends, passage in zip(self._lines, self._segments, visitor.passages, strict=True):
            offset = _offset(ends, spot)
            if (side := offset > 0) != passage.side:
                move = visitor.spot, spot
                passage.side, passage.since = side, track.seen
                passage.frames, passage.distances = 0, 0.0
                passage.through = _offset(move, ends[0]) * _offset(move, ends[1]) <= 0
            if passage.is_clear(abs(offset) / scale, track.seen):
                if side != passage.settled and passage.through:
                    way = "in" if side else "out"
                    details = {"track_id": track.id, "label": visitor.label, "line": line.name}
                    report("line_crossed", direction=way, **details)
                passage.settled, passage.was_clear = side, True
        visitor.spot = spot

    def _follow_zones(
        self, track: Track, visitor: _Visitor, zones: Sequence[str], report: Report
    ) -> None:
        time, stays = visitor.seen, visitor.stays
        for zone in [zone for zone in stays if zone not in zones]:
            stay, spot = stays[zone], _spot_of(track.box)
            if stay.outside_since is None:
                stay.until, stay.outside_since = time, track.seen
            away = min(_distance(edge, spot) for edge in self._outlines[zone])
            if away > _FAR * _scale_of(track) or track.seen - stay.outside_since > LOST_SECONDS:
                details = {"track_id": track.id, "label": visitor.label, "zone": zone}
                report("zone_left", seconds=stays.pop(zone).until - stay.entered, **details)
        for zone in zones:
            if zone in stays:
                stays[zone].until, stays[zone].outside_since = time, None
            else:
                stays[zone] = _Stay(time, time)
                report("zone_entered", track_id=track.id, label=visitor.label, zone=zone)


def _spot_of(box: Edges) -> Spot:
    return (box[0] + box[2]) / 2, box[3]


def _scale_of(track: Track) -> float:
    return sqrt(track.width * track.height)


def _offset(segment: Segment, spot: Spot) -> float:
    """How far the spot lies to the right, for one who looks along the segment on the screen."""
    (x1, y1), (x2, y2) = segment
    return ((x2 - x1) * (spot[1] - y1) - (y2 - y1) * (spot[0] - x1)) / hypot(x2 - x1, y2 - y1)


def _distance(segment: Segment, spot: Spot) -> float:
    (x1, y1), (x2, y2) = segment
    dx, dy, x, y = x2 - x1, y2 - y1, spot[0] - x1, spot[1] - y1
    along = min(max((x * dx + y * dy) / (dx * dx + dy * dy or 1), 0), 1)
    return hypot(x - along * dx, y - along * dy)
