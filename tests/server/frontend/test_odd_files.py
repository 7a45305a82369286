"""Files that other programs wrote, with the default model, through a server on both back ends."""

import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

from tests.server.boxes import rows, unmatched
from tests.server.rig import CPU, GPU, running
from tests.support.material import ROOT, shared

FOLDER = shared("odd-files")
TWINS = {
    "lead_crlf.jpg": "clean.jpg",
    "ink_alpha.png": "grey.png",
    "hidden_rgb.png": "hidden_seen.png",
    "float_grey.tif": "grey.png",
    "float_one_bright_pixel.tif": "grey.png",
    "ten_in_16.tif": "grey.png",
}
REFUSED = {
    "cut_with_end_marker.jpg": ("truncated_image", "allow_partial"),
    "lost_packet.jpg": ("truncated_image", "allow_partial"),
    "preview.dng": ("unsupported_image", "camera raw"),
    "thermal14.png": ("unsupported_image", "range"),
    "planar16.tif": ("unsupported_image", "planar"),
    "float_rgb.tif": ("unsupported_image", "floating"),
    "five_band.tif": ("unsupported_image", "5-band"),
    "cgbi.png": ("unsupported_image", "CgBI"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source, out = shared("models/ssd_mobilenet_v1_coco"), tmp_path_factory.mktemp("odd") / "ssd"
    flags = source / "detect.tflite", "--labels", source / "labelmap.txt", "--out", out
    subprocess.run([sys.executable, "-m", "ssdserve", "import", "--no-check", *flags], check=True)
    return out


@pytest.fixture(
    scope="module", params=[CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
def client(request, model, tmp_path_factory):
    with running(tmp_path_factory.mktemp("odd"), "--model", model, *request.param) as rig:
        yield rig.client


def assert_alike(result, expected):
    assert (result.width, result.height, result.partial) == (expected.width, expected.height, False)
    lone = unmatched(rows(result.detections), rows(expected.detections), 3, 0.03)
    assert not (lone[:, 1] > 0.5).any(), lone


def test_every_file_has_its_case():
    names = {path.name for path in FOLDER.iterdir() if path.suffix not in ("", ".md")}
    assert names == {*TWINS, *REFUSED, "xmp_orientation.png"}


@pytest.mark.parametrize(("name", "twin"), TWINS.items())
def test_it_gives_its_clean_twins_boxes(client, name, twin):
    result, expected = client.detect([FOLDER / name, FOLDER / "clean" / twin], min_score=0.4)
    assert_alike(result, expected)
    sure = [found.label for found in result.detections if found.score > 0.5]
    assert ("giraffe" in sure) == (name != "hidden_rgb.png")


@pytest.mark.parametrize("name", [*list(TWINS)[1:], "xmp_orientation.png"])
def test_its_pillow_image_gives_the_same(client, name):
    with PIL.Image.open(FOLDER / name) as opened, PIL.Image.open(FOLDER / name) as loaded:
        loaded.load()
        expected, *results = client.detect([FOLDER / name, opened, loaded], min_score=0.4)
    for result in results:
        assert_alike(result, expected)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name_and_its_pillow_image_too(client, name):
    code, words = REFUSED[name]
    result, neighbour = client.detect([FOLDER / name, FOLDER / "clean/clean.jpg"])
    assert result.error.code == code and words in result.error.message
    assert "giraffe" in neighbour.labels
    try:
        opened = PIL.Image.open(FOLDER / name)
    except PIL.UnidentifiedImageError:
        return
    with opened:
        assert client.detect(opened)[0].error.code == code


@pytest.mark.parametrize("name", ["cut_with_end_marker.jpg", "lost_packet.jpg"])
def test_lost_data_passes_when_allowed_and_says_so(client, name):
    paths = [FOLDER / name, FOLDER / "clean/clean.jpg"]
    result, whole = client.detect(paths, allow_partial=True, min_score=0.1)
    assert (result.partial, whole.partial, result.width) == (True, False, whole.width)
    assert result.detections


def test_the_manuals_way_with_a_thermal_image(client, tmp_path, monkeypatch):
    (tmp_path / "thermal.png").symlink_to(FOLDER / "thermal14.png")
    monkeypatch.chdir(tmp_path)
    code = (ROOT / "docs/images.md").read_text().split("```python\n")[1].split("```")[0]
    names = {"np": np, "PIL": PIL, "client": client}
    exec(code.replace("client.", "[result] = client."), names)
    assert "giraffe" in names["result"].labels
