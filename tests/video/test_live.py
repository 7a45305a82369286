"""Live sources, through real sockets."""

import json
import logging
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from itertools import islice
from threading import Timer

import cv2
import numpy as np
import pytest

from ssdserve import Camera, Client, DetectError, Options
from ssdserve.scripts.local_server import local_server
from ssdserve.video import drawn
from ssdserve.video.sources import demuxing
from tests.server.protocols.scene import wait_for
from tests.video import clips
from tests.video.clips import detect_video, difference, patches
from tests.video.live import PASSWORD, RtspCamera, Site, free_port, until

JPEG = clips.jpeg(patches())


@pytest.fixture
def rtsp(stack, tmp_path):
    return stack.enter_context(closing(RtspCamera(tmp_path)))


def of(frames, source, kind=None):
    """The source's next real frame, or its next with this kind of event."""
    mine = (frame for frame in frames if frame.source == source)
    return until(mine, lambda f: kind in [e.kind for e in f.events] if kind else not f.notice)


def test_an_rtsp_camera_may_start_late_stop_and_come_back_changed(detector, rtsp, mjpeg, caplog):
    caplog.set_level(logging.INFO, "ssdserve")
    name = f"rtsp://127.0.0.1:{rtsp.port}/live"
    cameras = [rtsp.url, Camera(mjpeg().url, "other")]
    with detect_video(detector, cameras, track=True, track_score=0) as frames:
        assert of(frames, name, "camera_down").events[0].cause == "Connection refused"
        rtsp.start([patches(1)])
        first = of(frames, name, "camera_up")
        assert difference(first.pixels(), patches(1)) < 3
        assert abs(first.time - time.time()) < 60
        tracked = {event.track_id for event in of(frames, name, "track_began").events}

        rtsp.stop()
        down = of(frames, name, "camera_down")
        assert down.notice and down.error.retryable
        assert tracked <= {event.track_id for event in down.events if event.kind == "track_ended"}
        assert {frame.source for frame in islice(frames, 4)} == {"other"}

        rtsp.start([patches(2, (384, 288))], "libx265")
        second = of(frames, name, "camera_up")
        assert difference(second.pixels(), patches(2, (384, 288))) < 3
        assert second.number > first.number
        assert second.events[0].seconds == pytest.approx(second.time - down.time)
    assert f"{name}: Connection refused; trying again" in caplog.text
    assert f"{name}: connected" in caplog.text
    assert PASSWORD not in caplog.text + repr(second) + repr(down)


def test_motion_jpeg_goes_on_as_it_came_at_any_size(detector, mjpeg):
    files = [JPEG, clips.jpeg(patches(1, (96, 72)))]
    with closing(detect_video(detector, mjpeg(lambda n: files[n // 3 % 2]).url)) as frames:
        for file, width in zip(files, (192, 96), strict=True):
            frame = until(frames, lambda frame, width=width: frame.result.width == width)
            assert frame._picture == file
            assert frame.detections == detector.detect(file)[0].detections


def test_a_slow_caller_gets_the_newest_frame_and_is_told_what_was_dropped(cpu, mjpeg):
    with detect_video(cpu, mjpeg().url) as frames:
        seen = [next(frames)]
        (watch,) = frames._running
        wait_for(lambda: watch.reader._number > seen[0].number + 12)
        newest = watch.reader._number - 1
        while seen[-1].number < newest:
            seen.append(next(frames))
    assert len(seen) < 8
    assert sum(1 + frame.dropped for frame in seen) == seen[-1].number + 1
    assert all(frame.lag > 0 for frame in seen)


def test_fps_thins_a_live_source(cpu, mjpeg):
    frames = list(islice(detect_video(cpu, mjpeg().url, fps=4), 4))
    assert len({int((frame.stream_time + 0.001) * 4) for frame in frames}) == 4
    assert frames[3].stream_time - frames[0].stream_time > 0.5


def test_a_camera_that_stalls_holds_up_no_other_and_can_be_removed(cpu, mjpeg, monkeypatch):
    monkeypatch.setattr(demuxing, "SILENCE_SECONDS", 1000)
    stalling = mjpeg()
    cameras = [Camera(stalling.url, "stalling"), Camera(mjpeg().url, "other")]
    with detect_video(cpu, cameras, track=True, track_score=0) as frames:
        of(frames, "stalling", "track_began")
        stalling.flowing.clear()
        for _ in range(6):
            of(frames, "other")
        frames.remove("stalling")
        last = until(frames, lambda frame: frame.last)
        assert (last.source, last.notice) == ("stalling", True)
        assert {event.kind for event in last.events} == {"track_ended"}
        stalling.flowing.set()
        assert {frame.source for frame in islice(frames, 6)} == {"other"}
        with pytest.raises(DetectError, match="no camera is named"):
            frames.remove("stalling")


def test_a_silent_camera_is_called_again(cpu, mjpeg, monkeypatch):
    monkeypatch.setattr(demuxing, "SILENCE_SECONDS", 0.5)
    camera = mjpeg()
    with detect_video(cpu, Camera(camera.url, "a")) as frames:
        of(frames, "a")
        camera.flowing.clear()
        assert of(frames, "a", "camera_down").error.message == "no data for 0.5 s"
        camera.flowing.set()
        assert of(frames, "a", "camera_up").error is None


def test_a_camera_that_sends_no_key_frame_is_down(cpu, stack, tmp_path, monkeypatch):
    monkeypatch.setattr(demuxing, "BLIND_SECONDS", 0)
    monkeypatch.setattr(demuxing.Demuxer, "arrives_like_a_file", lambda _: False)
    data = clips.write(tmp_path / "a.ts", [patches()] * 60, encoding={"g": "40"}).read_bytes()
    (tmp_path / "a.ts").write_bytes(data[len(data) // 188 // 4 * 188 :])
    site = stack.enter_context(closing(Site(tmp_path)))
    with detect_video(cpu, f"{site.url}/a.ts?chunked") as frames:
        assert "no key frame" in next(frames).events[0].cause


def test_another_thread_can_close_a_run_that_waits_for_a_dead_camera(cpu):
    frames = detect_video(cpu, f"rtsp://127.0.0.1:{free_port()}/live")
    assert next(frames).notice
    Timer(0.05, frames.close).start()
    assert list(frames) == []


def test_an_update_disturbs_only_the_cameras_that_change(cpu, mjpeg):
    kept, changed = mjpeg(), mjpeg()
    cameras = [Camera(kept.url, "kept"), Camera(changed.url, "changed")]
    with detect_video(cpu, cameras, track=True, track_score=0) as frames:
        ids = {event.track_id for event in of(frames, "changed", "track_began").events}
        of(frames, "kept")
        calls = kept.requests
        with pytest.raises(DetectError, match="yak"):
            frames.update([Camera(kept.url, "kept", options=Options(labels=["yak"]))])
        frames.update([cameras[0], Camera(changed.url, "changed", 10), Camera(mjpeg().url, "new")])
        assert until(frames, lambda frame: frame.last).source == "changed"
        assert not ids & {event.track_id for event in of(frames, "changed", "track_began").events}
        assert of(frames, "new").detections
        assert of(frames, "kept").detections
    assert kept.requests == calls


def test_a_damaged_frame_fails_alone(cpu, mjpeg):
    camera = mjpeg(lambda n: JPEG[:1500] if n % 4 == 3 else JPEG)
    with closing(detect_video(cpu, camera.url)) as frames:
        assert until(frames, lambda frame: frame.error).error.code == "truncated_image"
        assert until(frames, lambda frame: not frame.error).detections


def test_a_wrong_password_is_neither_repeated_nor_shown(run, tiny_server, rtsp, mjpeg):
    rtsp.start([patches()])
    camera = mjpeg()
    urls = [url.replace(PASSWORD, "sw@rdfish") for url in (rtsp.url, camera.url)]
    outcome = run("video", *urls, "--server", tiny_server, "--json", status=1)
    lines = [json.loads(line) for line in outcome.stdout.splitlines()]
    assert ["401 Unauthorized" in line["error"]["message"] for line in lines] == [True, True]
    assert "rdfish" not in outcome.output
    assert camera.requests <= 2  # without the password, then with it


def test_a_servers_outage_fails_live_frames_but_ends_a_run_of_files(tiny_model, mjpeg, tmp_path):
    clip = clips.write(tmp_path / "a.mp4", [patches()] * 200)
    with ExitStack() as stack:
        with local_server("--model", tiny_model, "--use-gpu", "no", "--workers", "1") as server:
            client = stack.enter_context(Client(server.address, retry_seconds=0.1))
            live, file = detect_video(client, mjpeg().url), detect_video(client, clip)
            assert next(live).detections
            assert next(file).detections
        for _ in range(2):
            assert until(live, lambda frame: frame.error).error.code == "unavailable"
        live.close()
        with pytest.raises(DetectError) as raised:
            list(file)
        assert raised.value.code == "unavailable"


def plays(path):
    return np.shape(cv2.VideoCapture(str(path)).read()[1]) == (144, 192, 3)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_videos_that_play(tiny_server, mjpeg, tmp_path, stop):
    camera, dead = mjpeg(), f"rtsp://admin:{PASSWORD}@127.0.0.1:{free_port()}/?pwd={PASSWORD}"
    flags = "--server", tiny_server, "--json", "--track", "--draw", tmp_path
    command = [sys.executable, "-m", "ssdserve", "video", camera.url, dead, *flags]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as process:
        lines = []
        while sum("detections" in line for line in lines) < 5 or (
            stop == signal.SIGKILL and not any(map(plays, tmp_path.iterdir()))
        ):
            lines.append(json.loads(process.stdout.readline()))
        process.send_signal(stop)
        output, notes = process.communicate()
    (path,) = tmp_path.iterdir()
    assert path.name == f"127.0.0.1-{camera.server_port}-mjpeg.mp4"
    assert plays(path)
    drawn.DrawnVideos(path, lambda: [Camera("next run")], Options())  # which may replace it
    assert "Connection refused" in notes
    assert PASSWORD not in output + notes + str(lines)
    if stop != signal.SIGKILL:
        assert process.returncode == 128 + stop
        assert "objects" in notes
