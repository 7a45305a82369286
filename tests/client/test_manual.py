"""Runs the examples of docs/api.md."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ssdserve import Client
from tests.server.protocols.scene import picture, program
from tests.support.material import ROOT


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "a.jpg").write_bytes(picture())
    shutil.copy(ROOT / "proto/detector.proto", tmp_path)
    env = os.environ | {"no_grpc_proxy": "127.0.0.1"}
    return lambda *command: subprocess.check_output(command, cwd=tmp_path, env=env, text=True)


def test_python(run, tiny_server, tiny_model, tmp_path):
    cv2 = pytest.importorskip("cv2")
    clip = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (320, 240)
    )
    clip.write(cv2.imread(str(tmp_path / "a.jpg")))
    clip.release()
    ours = f"Detector({str(tiny_model)!r}, use_gpu='no')"
    photos, local, columns, video, later = (
        run(
            sys.executable,
            "-c",
            code.replace("localhost:50051", tiny_server).replace("Detector()", ours),
        )
        for code in examples("python")
        if "supervision" not in code  # which test_drawing.py runs
    )
    assert photos.startswith("a.jpg [Detection(") and "cannot read 'absent.jpg'" in photos
    assert local.startswith("a.jpg [[")
    assert re.fullmatch(r"\[ ?(\d+) +\1\] \(\d+, 4\) \{\}\n", columns)
    assert video.startswith("0 [[")
    assert "dog" in later


def test_node(run, tiny_server):
    node, npm = program("node"), program("npm")
    install = "install --prefix . --no-audit --no-fund --no-update-notifier --ignore-scripts"
    try:
        run(npm, *install.split(), "--fetch-retries=0", "@grpc/grpc-js@1", "@grpc/proto-loader@0.8")
    except subprocess.CalledProcessError:
        pytest.skip("needs npm's registry")
    [code] = examples("js")
    found = json.loads(run(node, "-e", code.replace("localhost:50051", tiny_server)))
    with Client(tiny_server) as client:
        [expected] = client.detect(picture(), min_score=0.5)
    assert found and [detection["label"] for detection in found] == expected.labels
    boxes = [[detection["box"][edge] for edge in ("x1", "y1", "x2", "y2")] for detection in found]
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.01)


def test_go_stubs_are_written(run, tmp_path):
    pytest.importorskip("grpc_tools")
    program("protoc-gen-go"), program("protoc-gen-go-grpc")
    [line] = examples("sh")
    run(sys.executable, "-m", "grpc_tools.protoc", "-I.", *line.split()[1:])
    stubs = (tmp_path / "ssdserve/v1/detector_grpc.pb.go").read_text()
    assert "package ssdservev1" in stubs and "func NewDetectorClient(" in stubs
