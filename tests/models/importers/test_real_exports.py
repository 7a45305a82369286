"""Trained anchor-free and landmark detectors: served, and compared with their publishers' steps."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from ssdserve.scripts.main import main
from tests.models.importers import publishers
from tests.models.importers.harness import (
    DEVICES,
    assert_same_boxes,
    assert_same_keypoints,
    imported,
    pixels_of,
    served_rows,
    serving,
)
from tests.support import material

FILES = {
    "yolox": "yolox_nano/yolox_nano.onnx",
    "nanodet": "nanodet/nanodet_m_320.onnx",
    "retinaface": "retinaface/FaceDetector.onnx",
    "yunet": "yunet/yunet_n_320_320.onnx",
}
QUICK = "--no-check", "--precision", "fp16"  # which each of them would get anyway


def source(name):
    return material.shared(f"models/more/{FILES[name]}")


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder, beside = tmp_path_factory.mktemp("real"), source("retinaface").parent
    retinaface = (
        *("--labels", beside / "labels.txt", "--anchors", beside / "priors.json"),
        *("--variances", "0.1,0.2", "--box-order", "xy"),
        *("--bgr", "--mean", "123,117,104", "--std", 1),
        *("--iou-threshold", 0.4),
    )
    flags = {
        "yolox": ("--labels", "coco"),
        "nanodet": ("--labels", "coco"),
        "retinaface": retinaface,
    }
    for name in FILES:
        imported(source(name), folder / name, *flags.get(name, ()), *QUICK)
    return folder


@pytest.fixture(scope="module", params=DEVICES)
def client(request, bundles):
    with serving(bundles, request.param) as client:
        yield client


def photos(request):
    on_gpu = request.node.get_closest_marker("gpu")
    return material.photos(96) if on_gpu else material.photos(20)[10:]


@pytest.mark.parametrize(
    ("name", "steps", "side"),
    [
        ("yolox", publishers.YOLOX, 416),
        ("nanodet", publishers.NANODET, 320),
        ("retinaface", publishers.RETINAFACE, 640),
    ],
)
def test_served_boxes_are_the_publishers(name, steps, side, client, request):
    run, paths = steps.reference(source(name), (side, side), 0.3), photos(request)
    expected = [run(pixels_of(path)) for path in paths]
    found = served_rows(client, paths, name, min_score=0.3, max_detections=1000)
    assert_same_boxes(expected, found, 0.3, at_least=10)
    if name == "retinaface":
        assert_same_keypoints(expected, found, at_least=10)


def test_yunet_gives_opencvs_faces(client, request):
    cv2 = pytest.importorskip("cv2")
    detector = cv2.FaceDetectorYN.create(str(source("yunet")), "", (320, 320), 0.5, 0.3)
    pictures = [cv2.resize(pixels_of(path), (320, 320)) for path in photos(request)]
    expected = []
    for pixels in pictures:
        faces = detector.detect(np.ascontiguousarray(pixels[..., ::-1]))[1]
        faces = np.zeros((0, 15)) if faces is None else faces
        boxes = np.hstack([faces[:, :2], faces[:, :2] + faces[:, 2:4]])
        expected.append(
            np.column_stack([boxes / 320, faces[:, 14], 0 * faces[:, 14], faces[:, 4:14] / 320])
        )
    found = served_rows(client, pictures, "yunet", min_score=0.5, max_detections=1000)
    assert_same_boxes(expected, found, 0.5, at_least=8)
    assert_same_keypoints(expected, found, at_least=8)


@pytest.mark.parametrize(("name", "least"), [("yolox", 27.9), ("nanodet", 22.0)])
@pytest.mark.gpu
def test_map_through_the_server(name, least, bundles):
    coco = material.shared("coco")
    flags = "--images", coco / "images", "--annotations", coco / "instances.json", "--json"
    flags += "--model", bundles / name, "--use-gpu", "yes"
    result = CliRunner().invoke(main, ["evaluate", *map(str, flags)], catch_exceptions=False)
    assert json.loads(result.stdout)["mAP"] >= least
