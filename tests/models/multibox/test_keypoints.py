"""A trained face model's landmarks, through a real server and every way of asking."""

import json

import numpy as np
import pytest
import requests
from click.testing import CliRunner
from PIL import Image

import ssdserve
from ssdserve.scripts.accuracy.import_check import sample_pictures
from ssdserve.scripts.local_server import local_server
from ssdserve.scripts.main import main
from tests.models.importers.harness import DEVICES, imported
from tests.support import material
from tests.support.image_files import turned_jpeg

# What OpenCV's FaceDetectorYN finds in the portrait with the same file.
LANDMARKS = np.array(
    [[218.8, 190.1], [306.3, 192.7], [260.8, 241.0], [221.6, 273.7], [299.2, 276.7]]
)


@pytest.fixture(scope="module", params=DEVICES)
def server(request, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("keypoints") / "yunet"
    imported(material.shared("models/more/yunet/yunet_n_320_320.onnx"), bundle, "--no-check")
    flags = "--use-gpu", request.param, "--workers", 1, "--max-batch", 8, "--http-port", 0
    with local_server("--model", bundle, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def portrait():
    """Wider than it is tall, so that it is letterboxed."""
    return Image.fromarray(next(sample_pictures())).crop((0, 0, 512, 400))


def jpeg(picture, orientation=1):
    return turned_jpeg(picture, orientation, quality=98, subsampling=0)


def landmarks(server, image, **options):
    with ssdserve.Client(server.address) as client:
        (result,) = client.detect([image], **options)
    (face,) = result.detections
    return np.array(face.keypoints)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_they_are_in_the_upright_image(orientation, server, portrait):
    np.testing.assert_allclose(landmarks(server, jpeg(portrait, orientation)), LANDMARKS, atol=1)


@pytest.mark.parametrize(("across", "down"), [(True, False), (False, True), (True, True)])
def test_a_flip_is_undone(across, down, server, portrait):
    mirrored = np.asarray(portrait)[:: -1 if down else 1, :: -1 if across else 1].copy()
    found = landmarks(server, mirrored, flip_horizontal=across, flip_vertical=down)
    expected = np.where([across, down], portrait.size - LANDMARKS, LANDMARKS)
    np.testing.assert_allclose(found, expected, atol=1)


@pytest.mark.parametrize(
    "options",
    [
        {"regions": [ssdserve.Region("corner", 0.5, 0.5, 1, 1)]},
        {"tiles": ssdserve.Tiles(2, 2)},
        {"tiles": ssdserve.Tiles(3, 3)},  # which cut the face
        {"tiles": ssdserve.Tiles(2, 2), "nms": "weighted"},
    ],
    ids=str,
)
def test_they_stay_on_the_face(options, server, portrait):
    wall = Image.new("RGB", (1024, 800), "grey")
    wall.paste(portrait, portrait.size)
    found = landmarks(server, jpeg(wall), **options)
    np.testing.assert_allclose(
        found - portrait.size, LANDMARKS, atol=1 if "regions" in options else 12
    )


def test_weighted_nms_blends_them(server, portrait):
    with ssdserve.Client(server.address) as client:
        (cluster,) = client.detect([jpeg(portrait)], iou_threshold=1)
    mean = np.average([each.keypoints for each in cluster.detections], 0, cluster.scores)
    assert np.abs(mean - LANDMARKS).max() > 2
    np.testing.assert_allclose(landmarks(server, jpeg(portrait), nms="weighted"), mean, atol=0.05)


@pytest.mark.parametrize(
    ("route", "read"),
    [
        ("v1/detect", lambda reply: reply["results"][0]["detections"]),
        ("v1/vision/detection", lambda reply: reply["predictions"]),
    ],
)
def test_they_come_over_http(route, read, server, portrait):
    url = f"http://{server.http_address}/{route}"
    (face,) = read(requests.post(url, files={"image": jpeg(portrait)}, timeout=60).json())
    np.testing.assert_allclose(face["keypoints"], LANDMARKS, atol=1)


def test_the_command_writes_and_draws_them(server, portrait, tmp_path):
    grey = portrait.convert("L").convert("RGB")
    grey.save(tmp_path / "p.png")
    arguments = tmp_path / "p.png", "--server", server.address, "--json", "--draw", tmp_path / "out"
    result = CliRunner().invoke(main, ["detect", *map(str, arguments)], catch_exceptions=False)
    (face,) = json.loads(result.stdout)["detections"]
    np.testing.assert_allclose(face["keypoints"], LANDMARKS, atol=6)
    (drawn,) = (tmp_path / "out").glob("*.jpg")
    colour = np.ptp(np.asarray(Image.open(drawn)), axis=2)
    x, y = np.int64(face["keypoints"]).T
    assert colour[y, x].min() > 60 and colour[y + 15, x].max() < 20
