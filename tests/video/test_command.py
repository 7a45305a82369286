"""`ssdserve video` on files."""

import json
import socket
import sys

import av
import cv2
import numpy as np
import pytest

from ssdserve.models.bundle.store import save_bundle
from tests.support.tiny_model import tiny_bundle
from tests.video import clips
from tests.video.clips import difference, patches

LEFT, RIGHT = "0,0,0.5,0,0.5,1,0,1", "0.5,0,1,0,1,1,0.5,1"


@pytest.fixture
def video(run, tiny_server, tmp_path):
    clips.write(tmp_path / "a.mp4", [patches(size=(384, 288))] * 10)
    return lambda *arguments, **more: run("video", "--server", tiny_server, *arguments, **more)


def lines_of(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def played(path):
    """By OpenCV: each frame, and its time."""
    player, frames = cv2.VideoCapture(str(path)), []
    while (frame := player.read()[1]) is not None:
        frames.append((frame[..., ::-1], player.get(cv2.CAP_PROP_POS_MSEC) / 1000))
    return frames


def test_json_lines_and_counts(video):
    outcome = video("a.mp4", "--json", "--track", "--track-score", 0, "--zone", f"left={LEFT}")
    lines = lines_of(outcome)
    assert [(n["source"], n["frame"], n["time"]) for n in lines] == [
        ("a.mp4", n, n / 10) for n in range(10)
    ]
    assert {found["track_id"] for found in lines[0]["detections"]} == {None}
    found = lines[9]["detections"]
    assert sorted(each["track_id"] for each in found) == list(range(1, len(found) + 1))
    left = [each["box"][0] + each["box"][2] < 384 for each in found]
    assert set(left) == {False, True}
    assert [each["zones"] for each in found] == [["left"] * inside for inside in left]
    rows = [row.split() for row in outcome.stderr.splitlines()]
    assert rows[0] == ["a.mp4:", "10", "frames"]
    assert sum(int(row[2]) for row in rows if row[0] == "left") == sum(left)
    assert sum(int(row[2]) for row in rows if row[0] == "(anywhere)") == len(found)


def test_a_cameras_file_gives_each_its_own_name_and_zones(video, tmp_path):
    (tmp_path / "cameras.toml").write_text(
        f'[a]\nsource = "a.mp4"\nfps = 1\nignore = [[{LEFT}]]\nzones.right = [{RIGHT}]\n'
        '[b]\nsource = "a.mp4"\n'
    )
    lines = lines_of(
        video("--cameras", "cameras.toml", "--json", "--fps", 2, "--zone", f"left={LEFT}")
    )
    zones = {(n["source"], n["frame"]): {tuple(d["zones"]) for d in n["detections"]} for n in lines}
    assert zones == {("a", 0): {("right",)}, ("b", 0): {("left",), ()}, ("b", 5): {("left",), ()}}


def test_without_a_server_it_prints_a_line_a_frame_and_a_bad_source_fails_alone(
    run, tiny_model, video
):
    outcome = run("video", "a.mp4", "b\x1b.mp4", "--model", tiny_model, "--use-gpu", "no", status=1)
    assert outcome.stdout.count("a.mp4  frame ") == 10
    assert "b\\x1b.mp4  frame 0  FAILED, unreadable_file: cannot read it: No such" in outcome.stdout
    assert "a.mp4: 10 frames\n" in outcome.stdout


def test_the_drawn_video_plays_in_time_with_boxes_and_zones(video, tmp_path):
    flags = "--fps", 5, "--max-detections", 1, "--zone", "z=0.1,0.8,0.9,0.8,0.9,0.95"
    lines = lines_of(video("a.mp4", "--json", "--draw", "out/drawn.mp4", *flags))
    frames = played(tmp_path / "out/drawn.mp4")
    assert [time for _, time in frames] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])
    picture, original = frames[4][0], patches(size=(384, 288))
    changed = np.abs(picture.astype(int) - original).max(axis=2) > 30
    x1, _, x2, y2 = map(round, lines[4]["detections"][0]["box"])
    assert changed[y2 - 2, x1:x2].mean() > 0.8
    assert changed[round(0.8 * 287), 40:340].mean() > 0.8
    assert np.median(np.abs(picture.astype(int) - original)) <= 4


def test_drawing_survives_odd_and_changing_sizes(video, tmp_path):
    sizes = [(191, 143), (384, 288), (96, 144)]
    (tmp_path / "b.mjpeg").write_bytes(b"".join(clips.jpeg(patches(1, size)) for size in sizes))
    video("b.mjpeg", "a.mp4", "./a.mp4", "--draw", "out", "--min-score", 1)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a.mp4", "a-2.mp4", "b.mp4"}
    frames = played(tmp_path / "out/b.mp4")
    assert [picture.shape for picture, _ in frames] == [(144, 192, 3)] * 3
    assert difference(frames[1][0], patches(1)) < 8


def test_drawing_replaces_only_what_it_drew(video, tmp_path, caplog):
    original = (tmp_path / "a.mp4").read_bytes()
    assert "did not draw it" in video("a.mp4", "--draw", "a.mp4", status=1).stderr
    assert "drawing in a-2.mp4" in video("a.mp4", "--draw", ".").stderr + caplog.text
    assert (tmp_path / "a.mp4").read_bytes() == original
    video("a.mp4", "--draw", "b.mp4")
    video("a.mp4", "--draw", "b.mp4", "--fps", 2)
    assert "one of the sources" in video("b.mp4", "--draw", "b.mp4", status=1).stderr
    assert "a folder" in video("a.mp4", "a.mp4", "--draw", "b.mp4", status=1).stderr
    with av.open(tmp_path / "b.mp4") as container:
        assert container.streams.video[0].frames == 2


def test_drawing_keeps_the_video_of_another_source_of_the_same_name(video, tmp_path):
    (tmp_path / "tuesday").mkdir()
    clips.write(tmp_path / "tuesday/a.mp4", [patches()] * 3)
    for source in ["a.mp4", "tuesday/a.mp4", "./a.mp4", "tuesday"]:
        video(source, "--draw", "out", "--fps", 5)
    drawn = {path.name: len(played(path)) for path in (tmp_path / "out").iterdir()}
    assert drawn == {"a.mp4": 5, "a-2.mp4": 2}


def test_a_line_turns_tracking_on_and_is_drawn(video, tmp_path):
    flags = "--line", "door=0.25,0.1,0.25,0.9", "--track-score", 0, "--max-detections", 1
    assert " #1 " in video("a.mp4", *flags, "--draw", "b.mp4").stdout
    yellow = np.abs(played(tmp_path / "b.mp4")[0][0] - [255, 255, 0]).max(axis=2) < 110
    assert yellow[60:250, 94:98].any(axis=1).mean() > 0.8
    assert "write it as door=" in video("a.mp4", "--line", "door=a", status=2).stderr


def test_events_are_those_of_the_frames(video):
    flags = "a.mp4", "--track-score", 0, "--max-detections", 1
    events = lines_of(video(*flags, "--events"))
    assert [(e["event"], e["frame"]) for e in events] == [("track_began", 1), ("track_ended", 9)]
    assert [
        e for line in lines_of(video(*flags, "--json", "--track")) for e in line["events"]
    ] == events


def test_a_camera_loads_its_own_model_from_beside_the_file(run, tiny_model, video, tmp_path):
    save_bundle(tiny_bundle("other", seed=1), tmp_path / "shop/other")
    cameras = '[a]\nsource = "../a.mp4"\nmodel = "other"\n[b]\nsource = "../a.mp4"\n'
    (tmp_path / "shop/cameras.toml").write_text(cameras)
    flags = "--model", tiny_model, "--use-gpu", "no", "--json", "--fps", 1
    lines = lines_of(run("video", "--cameras", "shop/cameras.toml", *flags))
    assert {line["source"]: line["model"] for line in lines} == {"a": "other", "b": "tiny"}


def test_a_metrics_port_that_is_taken_is_named(video):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = video("a.mp4", "--metrics-port", taken.getsockname()[1], status=1)
    assert "cannot listen on 127.0.0.1:" in outcome.stderr


def test_the_extra_is_named_when_it_is_missing(video, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert ".[video]" in video("a.mp4", status=1).stderr


def test_it_needs_a_source(video):
    assert "--cameras" in video(status=2).stderr
