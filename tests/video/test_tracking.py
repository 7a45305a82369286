"""Ids on known paths, in generated traffic and in real footage."""

import json
from collections import Counter

import cv2
import numpy as np
import PIL.Image
import pytest

import ssdserve
from ssdserve import Box, Camera, Detection, Detector
from ssdserve.video.tracking import Tracker
from tests.support.material import shared
from tests.video import clips, scoring
from tests.video.clips import detect_video

COLUMNS = "box", "score", "class_id"


def box(x, y=0, label="person", score=0.9):
    return Detection(label, len(label), score, Box(x, y, x + 40, y + 90))


def ids_of(frames, fps=10):
    tracker = Tracker()
    return [
        tracker.update(*([getattr(d, name) for d in found] for name in COLUMNS), n / fps)
        for n, found in enumerate(frames)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_objects_in_lanes_keep_their_ids_through_noise_and_misses(seed):
    random = np.random.default_rng(seed)
    speeds, frames, lanes = random.uniform(-12, 12, 6), [], []
    for n in range(80):
        lanes.append([lane for lane in random.permutation(6) if n < 3 or random.random() > 0.1])
        frames.append([box(*random.normal((speeds[k] * n, 120 * k), 1.5)) for k in lanes[-1]])
    pairs = {
        p
        for ks, ids in zip(lanes[1:], ids_of(frames)[1:], strict=True)
        for p in zip(ks, ids, strict=True)
    }
    assert sorted(track_id for _, track_id in pairs) == [1, 2, 3, 4, 5, 6]


def test_two_who_cross_keep_their_ids():
    ids = ids_of([[box(10 * n), box(400 - 10 * n, 15)] for n in range(40)])
    assert ids == [[None, None]] + [[1, 2]] * 39


def test_a_second_box_on_one_object_gets_no_id():
    ids = ids_of([[box(5 * n), box(5 * n + 15, score=0.8)] for n in range(5)])
    assert ids == [[None, None]] + [[1, None]] * 4


def test_labels_are_tracked_apart():
    assert ids_of([[box(0)]] * 2 + [[box(0, label="dog")]] * 2) == [[None], [1], [None], [2]]


def test_a_weak_box_starts_no_track_but_keeps_one_going():
    ids = ids_of([[box(0, score=score)] for score in (0.4, 0.4, 0.9, 0.4, 0.4)])
    assert ids == [[None], [None], [None], [1], [1]]


@pytest.mark.parametrize(("gap", "fps", "again"), [(15, 10, 1), (25, 10, 2), (1, 0.2, 1)])
@pytest.mark.parametrize("others", [[], [box(500)]])
def test_an_id_outlasts_a_short_absence_only(gap, fps, again, others):
    ids = ids_of([[box(0), *others]] * 2 + [others] * gap + [[box(0), *others]] * 2, fps)
    assert ids[-1][0] == (1 if again == 1 else 2 + len(others))


def test_a_time_lapse_needs_no_flag():
    assert ids_of([[box(30 * n)] for n in range(6)], 1 / 60) == [[None]] + [[1]] * 5


@pytest.mark.parametrize(("fps", "lengths_a_second"), [(30, 10), (10, 10), (5, 6), (2, 3), (1, 1)])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_each_fast_car_keeps_one_id(seed, fps, lengths_a_second):
    truth, detections = scoring.traffic(seed, fps, lengths_a_second)
    tracks = scoring.tracked(detections, fps)
    assert abs(scoring.count_ids(tracks) - scoring.count_ids(truth)) <= 1
    assert scoring.idf1(truth, tracks) > 85


@pytest.mark.parametrize(
    ("name", "step", "bytetrack"),  # ByteTrack's IDF1, from trackforge 0.4
    [
        ("tud_campus", 1, 66.4),
        ("tud_campus", 3, 61.2),
        ("tud_campus", 5, 53.4),
        ("tud_stadtmitte", 1, 72.9),
        ("tud_stadtmitte", 3, 78.6),
        ("tud_stadtmitte", 5, 73.4),
    ],
)
def test_crowds_are_tracked_about_as_well_as_by_bytetrack(name, step, bytetrack):
    truth, detections = scoring.mot_truth(name), scoring.mot_detections(name)
    scores = [
        scoring.idf1(truth[first::step], scoring.tracked(detections[first::step], 25 / step))
        for first in range(min(step, 3))
    ]
    assert np.mean(scores) > bytetrack - 3


@pytest.mark.parametrize("fps", [pytest.param(n, marks=pytest.mark.long) for n in (10, 5)] + [2])
def test_nineteen_people_and_their_crossings_are_counted(vtest, yolox_model, fps):
    truth = scoring.mot_truth("pets09_s2l1")
    with Detector(yolox_model, use_gpu="no") as detector:
        settings = {"fps": fps, "labels": "person", "lines": {"middle": [0.5, 0, 0.5, 1]}}
        frames = list(ssdserve.detect_video(detector, vtest, **settings))
    tracks = [
        {id: box for id, box in zip(f.track_ids, f.result.boxes.tolist(), strict=True) if id}
        for f in frames
    ]
    kinds = Counter(event.kind for frame in frames for event in frame.events)
    assert scoring.idf1([truth[frame.number] for frame in frames], tracks) >= 70
    assert 19 <= kinds["track_began"] == kinds["track_ended"] == scoring.count_ids(tracks) <= 25
    assert abs(kinds["line_crossed"] - 32) <= 3


def cut_out(label):
    """COCO's largest object with this label."""
    data = json.loads(shared("coco/instances.json").read_text())
    (category,) = [each["id"] for each in data["categories"] if each["name"] == label]
    best = max(
        (a for a in data["annotations"] if a["category_id"] == category), key=lambda a: a["area"]
    )
    x, y, width, height = best["bbox"]
    photo = PIL.Image.open(shared(f"coco/images/{best['image_id']:012}.jpg")).convert("RGB")
    return photo.crop((x, y, x + width, y + height)).resize((150, 150))


def test_objects_on_known_paths_keep_one_id_in_each_source(coco, tmp_path):
    sprites, pictures = {label: cut_out(label) for label in ("clock", "bus")}, []
    for n in range(30):
        picture = PIL.Image.new("RGB", (480, 352), "grey")
        picture.paste(sprites["clock"], (10 + 10 * n, 10))
        picture.paste(sprites["bus"], (320 - 10 * n, 190))
        pictures.append(np.asarray(picture))
    path = clips.write(tmp_path / "paths.mp4", pictures)
    cameras = [Camera(path, "all"), Camera(path, "half", fps=5)]
    ids = {}
    for frame in detect_video(coco, cameras, track=True, labels=list(sprites), min_score=0.5):
        centres = {"clock": (85 + 10 * frame.number, 85), "bus": (395 - 10 * frame.number, 265)}
        for label, centre in centres.items():
            row = frame.result.labels.index(label)
            assert frame.result.boxes[row].reshape(2, 2).mean(0) == pytest.approx(centre, abs=25)
            ids.setdefault((frame.source, label), []).append(frame.track_ids[row])
    for source, count in [("all", 30), ("half", 15)]:
        found = sorted((ids[source, label] for label in sprites), key=lambda each: each[1])
        assert found == [[None] + [track_id] * (count - 1) for track_id in (1, 2)]


def test_real_footage_gives_the_frames_that_opencv_reads_and_a_walker_one_id(coco, vtest):
    reference, walker = cv2.VideoCapture(str(vtest)), []
    for frame in detect_video(coco, vtest, track=True, labels="person"):
        assert clips.difference(frame.pixels(), reference.read()[1][..., ::-1]) < 1
        assert frame.time == pytest.approx(reference.get(cv2.CAP_PROP_POS_MSEC) / 1000)
        x, y = 270 + 6.5 * frame.number, 255  # on the man who walks alone, from the left
        inside = [
            b.x1 < x < b.x2 < b.x1 + 80 and b.y1 < y < b.y2
            for b in (d.box for d in frame.detections)
        ]
        walker.append(frame.track_ids[inside.index(True)])
        if frame.number == 12:
            break
    assert walker[1] is not None
    assert walker[1:] == [walker[1]] * 12
