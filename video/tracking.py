"""Follows one source's objects from frame to frame, and gives each an id.

Each track is a constant-velocity Kalman filter on its box's centre. A box is matched by how likely
it is under that filter, not by overlap, which fails once an object moves its own width between two
frames. Time is in seconds and distance in box sizes, so one set of constants serves every frame
rate and resolution. They were chosen on pedestrians and generated traffic at 1 to 30 frames a
second.

It is plain Python, because for a frame's few boxes NumPy's calls cost more than its loops save.
"""

from collections.abc import Sequence
from itertools import count
from math import log, sqrt

TRACK_SCORE = 0.6
LOST_SECONDS = 2.0  # an object that goes unseen for longer gets a new id
# A longer time between frames says little of how far things moved, so it counts as this much. A
# time-lapse is then tracked like any slow camera.
_LONGEST_STEP = 1.0

# Standard deviations. Lengths are in box sizes: the longer side across, and the height down.
_JITTER = 0.05  # of a box's centre
_FIRST_SPEED, _FIRST_WIDE_SPEED = 0.8, 2.4  # a second; wide objects are mostly vehicles
_FIRST_MOVE = 0.15  # a frame, whatever the time between frames
_ACCELERATION, _TURNING = 0.21, 0.2  # the change of speed in a second: fixed, and as a share of it
_HEIGHT_CHANGE, _WIDTH_CHANGE = 0.17, 0.3  # as the logarithm of a ratio

# Costs are twice the negative logarithm of a likelihood.
_GATE = 22.0  # the most that a match may cost, by its position and size
_LOST_GATE = 4.0  # and with its uncertainty, for a track that missed the last frame
_HIDDEN_HEIGHT, _HIDDEN_WIDTH = 6.0, 3.0  # the most for a change of one side alone
_UNCONFIRMED = 2.0  # added for a track that has no id yet
_LEAP_GATE, _LEAP = 64.0, 100.0  # a new track may leap this far, but only after all other matches
_CLOSE_CALL = 4.0  # a box that costs another track at most this much more may cover both objects
_SHARED_JITTER = 7.0  # which multiplies its variance by this

_SIZE_GAIN = 0.35  # the least share of a box's size that its track takes on
_SAME_OBJECT = 0.25  # a box that overlaps a tracked one by this IoU starts no track

Edges = Sequence[float]  # x1, y1, x2, y2


class Track:
    """`id` is None until the object has been seen twice, or three times after a leap."""

    __slots__ = (
        *("id", "class_id", "row", "box", "first_box", "seen", "wanted"),
        *("x", "y", "vx", "vy", "width", "height", "position", "coupling", "speed"),
    )

    def __init__(self, class_id: int, row: int, box: Edges, now: float, step: float) -> None:
        self.id: int | None = None
        self.class_id, self.row = class_id, row  # the row is that of its last box, in its frame
        self.box = self.first_box = box
        self.seen, self.wanted = now, 1  # when it was last seen, and sightings until its id
        self.x, self.y, self.width, self.height = _centre_and_size(box)
        self.vx = self.vy = 0.0
        # The filter's covariance, which both axes share.
        speed = _FIRST_WIDE_SPEED if self.width > self.height else _FIRST_SPEED
        self.position, self.coupling = _JITTER**2, 0.0
        self.speed = speed**2 + ((_FIRST_MOVE / step) ** 2 if step else 0)

    def predict(self, step: float) -> None:
        across, down = self.vx / max(self.width, self.height), self.vy / self.height
        noise = step * (_ACCELERATION**2 + _TURNING**2 * (across * across + down * down))
        self.x += step * self.vx
        self.y += step * self.vy
        self.position += step * (2 * self.coupling + step * (self.speed + noise / 3))
        self.coupling += step * (self.speed + noise / 2)
        self.speed += noise

    def correct(self, x: float, y: float, width: float, height: float, jitter: float) -> None:
        """A box that changes its height, as when legs are hidden, moves its centre by half that."""
        variance = self.position + jitter + ((height - self.height) / self.height) ** 2 / 4
        gain, speed_gain = self.position / variance, self.coupling / variance
        dx, dy = x - self.x, y - self.y
        self.x += gain * dx
        self.y += gain * dy
        self.vx += speed_gain * dx
        self.vy += speed_gain * dy
        self.speed -= speed_gain * self.coupling
        self.position *= 1 - gain
        self.coupling *= 1 - gain
        gain = max(gain, _SIZE_GAIN)
        self.width += gain * (width - self.width)
        self.height += gain * (height - self.height)


class Tracker:
    """Labels are tracked apart, and ids count from 1."""

    def __init__(self, track_score: float = TRACK_SCORE) -> None:
        self.track_score = track_score
        self.matched: list[Track] = []  # the tracks with an id that the last frame showed
        self.ended: list[Track] = []  # and those that it ended
        self.now = 0.0  # in seconds, with long steps shortened
        self._tracks: list[Track] = []
        self.ids = count(1)
        self._time: float | None = None
        self._interval = float("inf")

    def update(
        self, boxes: Sequence[Edges], scores: Sequence[float], classes: Sequence[int], time: float
    ) -> list[int | None]:
        """Each box's id. The boxes are one frame's, best first, and `time` is in seconds."""
        last, step = self.now, self._advance(time)
        tracks = self._keep_recent(last, step)
        shapes = [_centre_and_size(box) for box in boxes]
        pairs: list[tuple[float, int, int]] = []
        for index, track in enumerate(tracks):
            track.predict(step)
            pairs += _costs(track, index, track.seen < last, shapes, classes)
        pairs.sort()

        ids: list[int | None] = [None] * len(boxes)
        taken: dict[int, float] = {}  # each matched row's cost
        rows: dict[int, int] = {}  # by track
        shared = set()
        for cost, index, row in pairs:
            if row not in taken and index not in rows:
                taken[row], rows[index] = cost, row
        if len(pairs) > len(rows):
            shared = {
                row
                for cost, index, row in pairs
                if tracks[index].id and rows.get(index) != row
                if cost < taken.get(row, 0) + _CLOSE_CALL
            }
        self.matched = []
        for index, row in rows.items():
            track = tracks[index]
            track.correct(*shapes[row], _JITTER**2 * (_SHARED_JITTER if row in shared else 1))
            track.row, track.box, track.seen = row, boxes[row], self.now
            if track.id is None:
                track.wanted -= taken[row] < _LEAP
                if track.wanted:
                    continue
                track.id = next(self.ids)
            ids[row] = track.id
            self.matched.append(track)

        if len(taken) < len(boxes):
            self._start_tracks(boxes, scores, classes, list(taken), step)
        return ids

    def clear(self) -> None:
        """Forgets every track, as when the source goes down. Ids go on counting."""
        self._tracks, self._time = [], None

    def _advance(self, time: float) -> float:
        """One long interval is a gap in the video; two in a row are its frame rate."""
        if self._time is None:
            self._time = time
            return 0.0
        interval, before = max(time - self._time, 0.001), self._interval
        self._time, self._interval = time, interval
        step = interval * min(1, _LONGEST_STEP / min(interval, before))
        self.now += step
        return step

    def _keep_recent(self, last: float, step: float) -> list[Track]:
        """A track without an id may miss no frame."""
        oldest = self.now - LOST_SECONDS - 1.01 * min(step, _LONGEST_STEP)
        self.ended = [track for track in self._tracks if track.seen < oldest and track.id]
        self._tracks = [t for t in self._tracks if t.seen >= oldest and (t.id or t.seen == last)]
        return self._tracks

    def _start_tracks(
        self,
        boxes: Sequence[Edges],
        scores: Sequence[float],
        classes: Sequence[int],
        tracked: list[int],
        step: float,
    ) -> None:
        """A detector often gives one object two boxes, which must not make two tracks."""
        for row, box in enumerate(boxes):
            if scores[row] < self.track_score or row in tracked:
                continue
            label = classes[row]
            if not any(classes[r] == label and _is_repeat(box, boxes[r]) for r in tracked):
                tracked.append(row)
                self._tracks.append(Track(label, row, box, self.now, step))


def _costs(
    track: Track,
    index: int,
    lost: bool,
    shapes: Sequence[tuple[float, float, float, float]],
    classes: Sequence[int],
) -> list[tuple[float, int, int]]:
    """(cost, index, row) for each box that may be this track's."""
    track_x, track_width, track_height = track.x, track.width, track.height
    scale, variance = max(track_width, track_height), track.position + _JITTER**2
    may_leap = track.id is None and track.box is track.first_box
    reach = scale * (sqrt((_LEAP_GATE if may_leap else _GATE) * variance) + 0.5)
    pairs = []
    for row, (x, y, width, height) in enumerate(shapes):
        if not -reach < x - track_x < reach or classes[row] != track.class_id:
            continue
        across = variance + ((width - track_width) / scale) ** 2 / 4
        down = variance + ((height - track_height) / track_height) ** 2 / 4
        distance = ((x - track_x) / scale) ** 2 / across
        distance += ((y - track.y) / track_height) ** 2 / down
        taller = (log(height / track_height) / _HEIGHT_CHANGE) ** 2
        wider = (log(width / track_width) / _WIDTH_CHANGE) ** 2
        size = min(taller, _HIDDEN_HEIGHT + wider) + min(wider, _HIDDEN_WIDTH + taller)
        if distance + size < _GATE:
            cost = distance + size + log(across * down)
            if not lost or cost < _LOST_GATE:
                pairs.append((cost if track.id else cost + _UNCONFIRMED, index, row))
        elif may_leap and size < _GATE / 2 and distance < _LEAP_GATE:
            pairs.append((_LEAP + sqrt(distance) + size, index, row))
    return pairs


def _centre_and_size(box: Edges) -> tuple[float, float, float, float]:
    x1, y1, x2, y2 = box
    return (x1 + x2) / 2, (y1 + y2) / 2, max(x2 - x1, 1), max(y2 - y1, 1)


def _is_repeat(box: Edges, other: Edges) -> bool:
    (x1, y1, x2, y2), (left, top, right, bottom) = box, other
    if x1 >= right or left >= x2 or y1 >= bottom or top >= y2:
        return False
    common = (min(x2, right) - max(x1, left)) * (min(y2, bottom) - max(y1, top))
    return common > _SAME_OBJECT * (
        (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - common
    )
