"""Live sources, through real sockets."""

import json
import logging
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from threading import Thread

import cv2
import pytest

from ssdserve import Camera, Client, DetectError
from ssdserve.scripts.local_server import local_server
from ssdserve.video import decoding, drawn
from tests.video import clips
from tests.video.clips import detect_video, difference, patches
from tests.video.live import PASSWORD, MjpegCamera, RtspCamera, free_port

pytestmark = pytest.mark.timeout(90)

JPEG = clips.jpeg(patches())


@pytest.fixture
def rtsp(tmp_path):
    camera = RtspCamera(tmp_path)
    yield camera
    camera.stop()


@pytest.fixture
def mjpeg():
    with ExitStack() as stack:

        def start(picture=lambda _: JPEG):
            camera = MjpegCamera(picture)
            stack.callback(camera.stop)
            return camera

        yield start


def until(frames, wanted):
    return next(filter(wanted, frames))


def test_an_rtsp_camera_may_start_late_stop_and_come_back_changed(detector, rtsp, mjpeg, caplog):
    caplog.set_level(logging.INFO, "ssdserve")
    name = f"rtsp://127.0.0.1:{rtsp.port}/live"
    with closing(detect_video(detector, [rtsp.url, Camera(mjpeg().url, "other")])) as frames:
        until(frames, lambda _: f"{name}: Connection refused; trying again" in caplog.text)
        rtsp.start(patches(1))
        first = until(frames, lambda frame: frame.source == name)
        assert difference(first.pixels(), patches(1)) < 3
        assert abs(first.time - time.time()) < 30

        rtsp.stop()
        until(frames, lambda _: "trying again" in caplog.text.partition("connected")[2])
        assert {frame.source for frame in list(islice(frames, 8))[3:]} == {"other"}

        rtsp.start(patches(2, (384, 288)), "libx265")
        second = until(frames, lambda frame: frame.source == name)
        assert difference(second.pixels(), patches(2, (384, 288))) < 3
        assert second.number > first.number
    assert caplog.text.count(f"{name}: connected") == 2
    assert PASSWORD not in caplog.text + repr(second)


def test_motion_jpeg_goes_on_as_it_came_at_any_size(detector, mjpeg):
    files = [JPEG, clips.jpeg(patches(1, (96, 72)))]
    with closing(detect_video(detector, mjpeg(lambda n: files[n // 3 % 2]).url)) as frames:
        for file, width in zip(files, (192, 96), strict=True):
            frame = until(frames, lambda frame, width=width: frame.result.width == width)
            assert frame._picture == file
            assert frame.detections == detector.detect(file)[0].detections


def test_a_slow_caller_gets_the_newest_frame(cpu, mjpeg):
    camera = mjpeg()
    with closing(detect_video(cpu, camera.url)) as frames:
        before = next(frames).number
        while camera.sent < before + 20:
            time.sleep(0.02)
        assert next(frames).number > before + 10


def test_fps_thins_a_live_source(cpu, mjpeg):
    frames = list(islice(detect_video(cpu, mjpeg().url, fps=4), 4))
    assert len({int((frame.time + 0.001) * 4) for frame in frames}) == 4


def test_a_camera_that_stalls_holds_up_no_other_and_is_called_again(
    cpu, mjpeg, caplog, monkeypatch
):
    monkeypatch.setattr(decoding, "SILENCE_SECONDS", 1.0)
    stalling = mjpeg()
    cameras = [Camera(stalling.url, "stalling"), Camera(mjpeg().url, "other")]
    with closing(detect_video(cpu, cameras)) as frames:
        until(frames, lambda frame: frame.source == "stalling")
        stalling.flowing.clear()
        meanwhile = 0
        while "stalling: no data for 1 s" not in caplog.text:
            meanwhile += next(frames).source == "other"
        assert meanwhile > 3
        stalling.flowing.set()
        assert until(frames, lambda frame: frame.source == "stalling").error is None


def test_a_damaged_frame_fails_alone(cpu, mjpeg):
    camera = mjpeg(lambda n: JPEG[:1500] if n % 4 == 3 else JPEG)
    with closing(detect_video(cpu, camera.url)) as frames:
        assert until(frames, lambda frame: frame.error).error.code == "truncated_image"
        assert until(frames, lambda frame: not frame.error).detections


def test_a_wrong_password_is_neither_repeated_nor_shown(run, tiny_server, rtsp, mjpeg):
    rtsp.start(patches())
    camera = mjpeg()
    urls = [url.replace(PASSWORD, "sw@rdfish") for url in (rtsp.url, camera.url)]
    outcome = run("video", *urls, "--server", tiny_server, "--json", status=1)
    lines = [json.loads(line) for line in outcome.stdout.splitlines()]
    assert ["401 Unauthorized" in line["error"]["message"] for line in lines] == [True, True]
    assert "rdfish" not in outcome.output
    assert camera.requests <= 2  # without the password, then with it


def test_a_file_behind_a_url_is_a_file(cpu, tmp_path):
    clips.write(tmp_path / "a.mkv", [patches()] * 30)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        url = f"HTTP://127.0.0.1:{site.server_port}"
        frames = list(detect_video(cpu, f"{url}/a.mkv"))
        (absent,) = detect_video(cpu, f"{url}/b.mkv")
        site.shutdown()
    assert [(f.number, round(f.time * 10)) for f in frames] == [(n, n) for n in range(30)]
    assert "404" in absent.error.message


def test_a_servers_outage_fails_live_frames_but_ends_a_run_of_files(tiny_model, mjpeg, tmp_path):
    clip = clips.write(tmp_path / "a.mp4", [patches()] * 20)
    with ExitStack() as stack:
        with local_server("--model", tiny_model, "--use-gpu", "no", "--workers", "1") as server:
            client = stack.enter_context(Client(server.address, retry_seconds=0.1))
            live, file = detect_video(client, mjpeg().url), detect_video(client, clip)
            assert next(live).detections
            assert next(file).detections
        assert [frame.error.code for frame in islice(live, 2)] == ["unavailable"] * 2
        live.close()
        with pytest.raises(DetectError) as raised:
            list(file)
        assert raised.value.code == "unavailable"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_videos_that_play(tiny_server, mjpeg, tmp_path, stop):
    camera, dead = mjpeg(), f"rtsp://admin:{PASSWORD}@127.0.0.1:{free_port()}/?pwd={PASSWORD}"
    flags = "--server", tiny_server, "--json", "--track", "--draw", tmp_path
    command = [sys.executable, "-m", "ssdserve", "video", camera.url, dead, *flags]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as process:
        lines = [json.loads(process.stdout.readline()) for _ in range(5)]
        while stop == signal.SIGKILL and lines[-3]["time"] < lines[0]["time"] + 1.2:
            lines.append(json.loads(process.stdout.readline()))
        process.send_signal(stop)
        output, notes = process.communicate()
    (path,) = tmp_path.iterdir()
    assert path.name == f"127.0.0.1-{camera.server_port}-mjpeg.mp4"
    assert cv2.VideoCapture(str(path)).read()[1].shape == (144, 192, 3)
    assert drawn.output_paths(path, [Camera("next run")]) == [path]
    assert "Connection refused" in notes
    assert PASSWORD not in output + notes + str(lines)
    if stop != signal.SIGKILL:
        assert process.returncode == 128 + stop
        assert "objects" in notes
