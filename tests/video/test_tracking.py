"""Ids on known paths, and what is counted."""

import json
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from ssdserve import Box, Camera, Detection, Detector, Frame
from ssdserve.models.bundle.store import save_bundle
from ssdserve.models.importers import ImportSettings, import_model
from ssdserve.scripts.output.video_counts import Counts
from ssdserve.video.tracking import TRACK_SCORE, Tracker
from tests.support.material import shared
from tests.support.results import result_of
from tests.video import clips
from tests.video.clips import detect_video

VTEST = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")


def box(x, y=0, label="person", score=0.9, zones=()):
    return Detection(label, len(label), score, Box(x, y, x + 40, y + 90), zones=zones)


def ids_of(frames, rate=10, fps=None):
    tracker = Tracker(fps, TRACK_SCORE)
    return [tracker.update(found, n / rate) for n, found in enumerate(frames)]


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
    ids = ids_of([[box(0), *others]] * 2 + [others] * gap + [[box(0), *others]] * 2, fps, fps)
    assert ids[-1][0] == (1 if again == 1 else 2 + len(others))


@pytest.mark.parametrize(("track", "totals"), [(True, ["2", "2", "1"]), (False, ["7", "3", "1"])])
def test_counts(track, totals):
    zones = [(), ("door",), (), ("door", "step"), ()]
    frames = [[box(5 * n, zones=where)] for n, where in enumerate(zones)]
    frames[0].append(box(300))
    frames[1].append(box(300, zones=("door",)))
    counts = Counts([Camera("a.mp4", "a"), Camera("b.mp4", "b")], track)
    for n, (found, ids) in enumerate(zip(frames, ids_of(frames), strict=True)):
        counts.add(
            Frame("a", n, n / 10, result_of("a", 9, 9, tuple(found)), ids if track else None)
        )
    assert [row.split() for row in counts.table().splitlines()] == [
        ["a:", "5", "frames"],
        ["zone", "label", "objects" if track else "boxes"],
        *(
            [zone, "person", n]
            for zone, n in zip(["(anywhere)", "door", "step"], totals, strict=True)
        ),
        ["b:", "0", "frames"],
    ]


@pytest.fixture(scope="module")
def coco_model(tmp_path_factory):
    source, out = shared("models/ssd_mobilenet_v1_coco"), tmp_path_factory.mktemp("coco") / "ssd"
    settings = ImportSettings(labels=source / "labelmap.txt")
    save_bundle(import_model(source / "detect.tflite", settings), out)
    return out


@pytest.fixture(scope="module")
def coco(coco_model):
    with Detector(coco_model, use_gpu="no") as detector:
        yield detector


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


@pytest.mark.skipif(not VTEST.exists(), reason="needs vtest.avi of Debian's opencv-doc")
def test_real_footage_gives_the_frames_that_opencv_reads_and_a_walker_one_id(coco):
    reference, walker = cv2.VideoCapture(str(VTEST)), []
    for frame in detect_video(coco, VTEST, track=True, labels="person"):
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


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_nvdecs_boxes_agree_with_the_cpus(coco, coco_model, tmp_path, codec):
    photos = sorted(shared("coco/images").glob("*.jpg"))[:24]
    pictures = [np.asarray(PIL.Image.open(p).convert("RGB").resize((1920, 1080))) for p in photos]
    path = clips.write(tmp_path / "a.mp4", pictures, codec, matrix=1)
    with Detector(coco_model, use_gpu="yes") as gpu:
        pairs = list(zip(*(detect_video(d, path) for d in (coco, gpu)), strict=True))
        pixels = [[frame.pixels() for frame in pair] for pair in pairs]
        # FFmpeg's quick conversion is a level darker, which is enough to swap two boxes that tie
        # in NMS. So each box is looked for among the other side's before NMS.
        unsuppressed = {"min_score": 0.4, "iou_threshold": 1, "max_detections": 1000}
        candidates = [detect_video(d, path, **unsuppressed) for d in (gpu, coco)]
        matched = [
            has_twin(found, theirs.detections)
            for pair, *others in zip(pairs, *candidates, strict=True)
            for ours, theirs in zip(pair, others, strict=True)
            for found in ours.detections
        ]
    print(f"{sum(matched)} of {len(matched)} boxes agree")
    assert max(np.abs(first.astype(int) - second).max() for first, second in pixels) <= 4
    assert len(matched) > 100
    assert np.mean(matched) > 0.97


def has_twin(found, others):
    """Within 0.05 in score, and with each edge within 1% of the frame's width."""
    return any(
        twin.label == found.label
        and abs(twin.score - found.score) < 0.05
        and np.abs(np.subtract(twin.box, found.box)).max() < 19.2
        for twin in others
    )
