"""`ssdserve detect` against real servers."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import PIL.Image
import psutil
import pytest

from ssdserve import Client
from tests.client.scripted_server import ScriptedServer


def rows(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def test_the_table_and_json_hold_the_clients_answer(detect, photo, tiny_server):
    path = photo("a.jpg")
    with Client(tiny_server) as client:
        [result] = client.detect(path)
    [row] = rows(detect(path, "--json"))
    header, title, *lines = detect(path).stdout.splitlines()
    assert header.split() == ["label", "score", "x1", "y1", "x2", "y2"]
    assert (title, row["width"], row["height"]) == (f"{path}  (160×120)", 160, 120)
    assert result.detections
    for found, line, entry in zip(result.detections, lines, row["detections"], strict=True):
        label, *numbers = line.split()
        assert found.label == label == entry["label"]
        assert list(map(float, numbers)) == pytest.approx([found.score, *found.box], abs=0.051)
        assert [entry["score"], *entry["box"]] == pytest.approx([found.score, *found.box], abs=0.01)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--min-score 0.1 --iou-threshold 0.1", {"min_score": 0.1, "iou_threshold": 0.1}),
        ("--labels cat,dog --max-detections 2", {"labels": ["cat", "dog"], "max_detections": 2}),
        ("--nms agnostic --nms-topk 3", {"nms": "agnostic", "nms_topk": 3}),
        ("--label-min-score cat=0.01", {"label_min_scores": {"cat": 0.01}}),
        ("--flip-vertical", {"flip_vertical": True}),
        ("--region door=0,0,0.5,1", {"regions": {"door": (0, 0, 0.5, 1)}}),
        ("--tiles 2x3:0.25", {"tiles": (2, 3, 0.25)}),
    ],
)
def test_flags_are_the_clients_options(detect, photo, tiny_server, flags, options):
    path = photo("a.jpg")
    with Client(tiny_server) as client:
        [plain], [wanted] = client.detect(path), client.detect(path, **options)
    assert rows(detect(path, "--json", *flags.split())) == [wanted.to_dict()] != [plain.to_dict()]


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--tiles many", 2, "2x3"),
        ("--region door=1,2", 2, "door=0.1,0,0.5,1"),
        ("--label-min-score cat", 2, "person=0.6"),
        ("--min-score nan", 2, "from 0 to 1"),
        ("--labels unicorn", 1, "cat, dog, bird"),
        ("--model yolo", 1, "tiny"),
    ],
)
def test_bad_flags_say_what_is_valid(detect, photo, flags, status, cause):
    outcome = detect(photo("a.jpg"), *flags.split(), status=status)
    assert (cause in outcome.stderr, outcome.stdout) == (True, "")


def test_a_folder_is_searched_and_bad_files_fail_alone(detect, photo, tmp_path):
    whole = photo("in/a.JPG").read_bytes()
    for name in ("in/deep/z.png", "in/.thumbnails/a.jpg", "in/._a.jpg"):
        photo(name)
    bad = {"b.jpg": b"", "c.jpg": whole[: len(whole) // 2], "d.jpg": b"<html>", "notes.txt": b""}
    for name, data in bad.items():
        (tmp_path / "in" / name).write_bytes(data)
    (tmp_path / "in/e.jpg").symlink_to("nowhere")
    (tmp_path / "in/loop").symlink_to(".")
    os.mkfifo(tmp_path / "in/pipe.jpg")

    outcome = detect("in", "--json", status=1)
    assert [(row["id"], row.get("error", {}).get("code")) for row in rows(outcome)] == [
        ("in/a.JPG", None),
        ("in/b.jpg", "empty_image"),
        ("in/c.jpg", "truncated_image"),
        ("in/d.jpg", "not_an_image"),
        ("in/e.jpg", "unreadable_file"),
        ("in/deep/z.png", None),
    ]
    assert outcome.stderr.splitlines() == [
        "left out 5:",
        f"  2 hidden, such as {outcome.stderr.splitlines()[1].split()[-1]}",
        "  1 links to folders, such as in/loop",
        "  1 pipes or devices, such as in/pipe.jpg",
        "  1 without a photo's suffix, such as in/notes.txt",
        "4 of 6 photos failed",
    ]


def test_a_folder_without_photos_is_an_error(detect):
    assert "no photo in ." in detect(".", status=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_file_names_stay_text(detect, photo):
    path = photo(os.fsdecode(b"in/\x1b[2J\n\xff\xc3\xa9.jpg"))
    assert "in/\\x1b[2J\\n\\udcffé.jpg  (160×120)" in detect("in", "--draw", "out").stdout
    assert os.path.samefile(rows(detect("in", "--json"))[0]["id"], path)  # noqa: PTH121


def test_boxes_are_drawn_where_they_are_on_the_upright_photo(detect, photo, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    path = photo("a.png", size=(1200, 900), exif=exif)
    [row] = rows(detect(path, "--json", "--max-detections", 1, "--draw", "out"))
    upright = np.rot90(np.asarray(PIL.Image.open(path).convert("L"), int), -1)
    drawn = np.asarray(PIL.Image.open(tmp_path / "out/a.jpg").convert("L"), int)
    changed = abs(drawn - upright) > 20
    x1, y1, x2, y2 = map(round, row["detections"][0]["box"])
    assert changed[y1:y2, x1 + 2].mean() > 0.5 < changed[y1:y2, x2 - 3].mean()
    assert changed[y2 - 3, x1:x2].mean() > 0.5
    assert changed.mean() < 0.03


def test_an_absent_server_is_named(run, photo):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert address in run("detect", photo("a.jpg"), "--server", address, status=1).stderr
        assert address in run("health", "--server", address, status=1).stderr


def test_health_asks_the_port_of_the_environment(run, tiny_server, monkeypatch):
    monkeypatch.setenv("SSDSERVE_PORT", tiny_server.rpartition(":")[2])
    assert "is serving" in run("health", "--timeout", 60).stdout


def test_an_unknown_model_lists_the_catalogue(run, photo):
    assert "ultraface" in run("detect", photo("a.jpg"), "--model", "yolo", status=1).stderr


def test_without_a_server_it_is_one_process_that_listens_nowhere(
    tiny_model, tiny_server, photo, tmp_path
):
    standing = {
        "SSDSERVE_TOKEN": "secret",
        "SSDSERVE_METRICS_PORT": tiny_server.rpartition(":")[2],
        "SSDSERVE_DEFAULT_MODEL": "another",
        "SSDSERVE_GPUS": "all",
    }
    # More output than a pipe holds, so it is still at work when the signal comes.
    names = [photo("a.jpg").name] * 3000
    command = [sys.executable, "-m", "ssdserve", "detect", *names, "--json"]
    command += ["--model", tiny_model, "--use-gpu", "no"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | standing, stdout=subprocess.PIPE
    ) as process:
        assert json.loads(process.stdout.readline())["detections"]
        running = psutil.Process(process.pid)
        assert (running.children(), running.net_connections()) == ([], [])
        process.terminate()
        process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGTERM


def test_the_token_comes_from_a_file_or_else_the_environment(run, photo, tmp_path, monkeypatch):
    server = ScriptedServer()
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbffirst\r\nsecond\r\n")
    monkeypatch.setenv("SSDSERVE_TOKEN", "third")
    try:
        for flags, token in [(["--token-file", "token"], "first"), ([], "third")]:
            run("detect", photo("a.jpg"), "--server", server.address, *flags)
            assert server.metadata["authorization"] == f"Bearer {token}"
    finally:
        server.stop()


def test_names_too_long_to_read_or_to_draw_fail_alone(detect, photo):
    longest = "a" * 251
    names = ["b" * 300, photo(f"{longest}.jpg"), photo(f"{longest}.png"), photo("last.jpg")]
    for _ in range(2):  # the second run finds pictures in its way
        outcome = detect(*names, "--json", "--draw", "out", status=1)
        assert ["error" in row for row in rows(outcome)] == [True, False, False, False]
        assert "2 of 4 photos failed" in outcome.stderr
    assert sorted(os.listdir("out")) == [f"{longest}.jpg", "last.jpg"]  # noqa: PTH208


def test_a_name_outside_the_outputs_code_page_is_escaped(photo, tiny_server):
    command = [
        sys.executable,
        "-m",
        "ssdserve",
        "detect",
        photo("é猫.jpg"),
        "--server",
        tiny_server,
    ]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "é\\u732b.jpg" in printed.decode("cp1252")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_an_error_and_a_closed_pipe_is_not_mentioned(photo, tiny_server):
    command = [sys.executable, "-m", "ssdserve", "detect", photo("a.jpg"), "--server", tiny_server]
    reader, writer = os.pipe()
    os.close(reader)
    said = []
    for output in (os.open("/dev/full", os.O_WRONLY), writer):
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
        os.close(output)
        assert done.returncode != 0
        said.append(done.stderr)
    assert "Error: [Errno 28] No space left" in said[0]
    assert ("Traceback" in said[0], "Broken pipe" in said[1]) == (False, False)


def test_a_closed_standard_output_is_named(photo, tiny_server):
    command = [sys.executable, "-m", "ssdserve", "detect", photo("a.jpg"), "--server", tiny_server]
    done = subprocess.run(
        ["sh", "-c", '"$@" >&-', "sh", *command], stderr=subprocess.PIPE, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "standard output is closed" in done.stderr


def test_a_video_fails_and_names_the_command_for_it(detect, photo, tmp_path):
    frame = photo("in/a.jpg").read_bytes()
    part = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + frame + b"\r\n"
    videos = {
        "in/clip.mjpeg": frame * 3,
        "clip.MP4": b"",
        "frames": frame * 3,
        "camera.dump": part * 3,
        "download": b"\0\0\0\x18ftypisom" + bytes(100),
    }
    for name, data in videos.items():
        (tmp_path / name).write_bytes(data)
    picture = PIL.Image.open("in/a.jpg")
    picture.save("stereo", "MPO", save_all=True, append_images=[picture])
    *failed, stereo = rows(detect(*videos, "stereo", "--json", status=1))
    assert ["ssdserve video" in row["error"]["message"] for row in failed] == [True] * len(videos)
    assert stereo["detections"]
    assert "1 videos, which `ssdserve video` reads" in detect("in").stderr


def test_a_camera_names_that_command_too_and_keeps_its_password(detect):
    said = detect("rtsp://me:hun/ter2@127.0.0.1/live?password=hunter2", status=1).output
    assert ("ssdserve video" in said, "ter2" in said) == (True, False)
