"""Events on known paths, and what is counted from them."""

from itertools import pairwise

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from ssdserve import Box, Camera, Detection, Options
from ssdserve.scripts.output.video_counts import VideoCounts
from ssdserve.video.cameras import named_cameras
from ssdserve.video.events import TrackerColumns
from ssdserve.video.sources.reader import FrameArrival
from ssdserve.video.watch import ModelRoute, Watch
from tests.support.results import batch_of

DOOR = {"door": [0.5, 0.2, 0.5, 0.8]}  # x = 500 from y = 200 to 800; `in` is to the screen's left
HALL = Options(zones={"hall": [0.3, 0, 0.7, 0, 0.7, 1, 0.3, 1]})


def frames_of(spots, fps=10, track=True, **settings):
    """Of one person of 40×90 who stands at these spots, or at x on y = 500, in 1000×1000."""
    (camera,) = named_cameras(Camera("a.mp4", "a", **settings))
    watch, frames = Watch(camera, ModelRoute(None, None), Options(), track, None), []
    for n, spot in enumerate(spots):
        found = []
        if spot is not None:
            x, y = spot if np.ndim(spot) else (spot, 500)
            zones = ("hall",) if camera.options == HALL and 300 <= x <= 700 else ()
            found = [Detection("person", 1, 0.9, Box(x - 20, y - 90, x + 20, y), zones=zones)]
        batch = batch_of("a", 1000, 1000, found)
        arrival = FrameArrival(watch, n, n / fps, n / fps, None, last=n == len(spots) - 1)
        frames.append(watch.frame(arrival, batch[0], TrackerColumns.of(batch), 0))
    return frames


def events_of(spots, **settings):
    return [event for frame in frames_of(spots, **settings) for event in frame.events]


def crossings(spots, **settings):
    return [e.direction for e in events_of(spots, lines=DOOR, **settings) if e.line]


def walk(*stops, step=8):
    legs = pairwise(stops)
    return [x for a, b in legs for x in np.linspace(a, b, abs(b - a) // step, endpoint=False)]


def test_a_walk_gives_its_events_in_order_with_their_times():
    events = events_of(walk(202, 802, step=10), lines=DOOR, options=HALL)
    common = {"source": "a", "track_id": 1, "label": "person"}
    assert [event.to_dict() for event in events] == [
        {"event": kind, "frame": frame, "time": frame / 10, **common, **details}
        for kind, frame, details in [
            ("track_began", 1, {}),
            ("zone_entered", 10, {"zone": "hall"}),
            ("line_crossed", 32, {"line": "door", "direction": "out"}),
            ("zone_left", 52, {"zone": "hall", "seconds": 4.0}),
            ("track_ended", 59, {"seconds": 5.9}),
        ]
    ]


def test_each_direction_is_counted_and_swaps_with_the_lines_ends():
    spots = walk(400, 600, 400, 600, step=4)
    assert crossings(spots) == ["out", "in", "out"]
    swapped = events_of(spots, lines={"door": [[0.5, 0.8], [0.5, 0.2]]})
    assert [event.direction for event in swapped if event.line] == ["in", "out", "in"]


@pytest.mark.parametrize("fps", [2, 10, 30])
@pytest.mark.parametrize("seed", range(5))
def test_a_box_that_flickers_on_the_line_counts_once(seed, fps):
    flicker = np.random.default_rng(seed).uniform(495, 505, 10 * fps).tolist()
    coming, going = walk(400, 500, step=40 // fps), walk(500, 600, step=40 // fps)
    assert crossings([*coming, *flicker, *going], fps=fps) == ["out"]
    assert crossings([*coming, *flicker, *coming[::-1]], fps=fps) == []


def test_a_short_step_over_the_line_counts_if_it_lasts():
    assert crossings([*walk(440, 510, step=4), *[510] * 15, *walk(510, 440, step=4)]) == [
        "out",
        "in",
    ]


def test_going_around_the_lines_end_is_no_crossing():
    assert crossings([(x, 900) for x in walk(400, 600)]) == []


def test_vanishing_just_beyond_the_line_is_a_crossing():
    assert crossings([*walk(400, 512, step=7), *[None] * 30]) == ["out"]


def test_a_crossing_before_the_track_has_an_id_counts():
    assert crossings([480, 520, 560], fps=2) == ["out"]


def test_a_box_that_flickers_at_a_zones_edge_is_one_stay():
    events = events_of([*walk(260, 300), *[297, 303] * 20, *walk(300, 240)], options=HALL)
    assert [event.kind for event in events if event.zone] == ["zone_entered", "zone_left"]


def test_a_track_that_is_lost_leaves_its_zone_as_of_when_it_was_last_seen():
    events = events_of([500] * 11 + [None] * 40, options=HALL)
    assert [(e.kind, e.frame, e.seconds) for e in events[2:]] == [
        ("zone_left", 32, pytest.approx(0.9)),
        ("track_ended", 32, pytest.approx(1.0)),
    ]


def counted(frames):
    counts = VideoCounts(lambda: [Camera("a.mp4", "a"), Camera("b.mp4", "b")])
    for frame in frames:
        counts.add(frame)
    (registry := CollectorRegistry()).register(counts)
    return [row.split() for row in counts.table().splitlines()], registry.get_sample_value


def test_an_object_counts_once_in_a_zone_and_each_time_at_a_line():
    frames = frames_of(walk(240, 760, 400, step=4), lines=DOOR, options=HALL)
    rows, metric = counted(frames[:-1])
    assert rows == [
        ["a:", str(len(frames) - 1), "frames"],
        ["zone", "label", "objects"],
        ["(anywhere)", "person", "1"],
        ["hall", "person", "1"],
        ["line", "label", "in", "out"],
        ["door", "person", "1", "1"],
        ["b:", "0", "frames"],
    ]
    hall = {"camera": "a", "zone": "hall", "label": "person"}
    assert metric("ssdserve_camera_objects_present", hall) == 1
    assert [metric("ssdserve_camera_up", {"camera": name}) for name in "ab"] == [1, 0]
    assert counted(frames)[1]("ssdserve_camera_objects_present", hall) == 0


def test_without_tracking_every_box_counts():
    rows, _ = counted(frames_of([200, 400, None, 500], track=False, options=HALL))
    assert rows[1:4] == [
        ["zone", "label", "boxes"],
        ["(anywhere)", "person", "3"],
        ["hall", "person", "2"],
    ]
