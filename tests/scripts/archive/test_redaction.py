"""`--redact` under its defaults, with a real face model."""

import random

import numpy as np
import PIL.Image
import pytest

from ssdserve import Detector, ModelInfo, Options
from ssdserve.scripts.archive.redaction import tiles_for
from tests.models.importers.harness import imported
from tests.support.material import shared

CROWD = "coco/images/000000024021.jpg"


@pytest.fixture(scope="module")
def yunet(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("redaction") / "yunet"
    imported(shared("models/more/yunet/yunet_n_320_320.onnx"), bundle, "--no-check")
    return bundle


@pytest.fixture
def share_hidden(run, yunet):
    def share_hidden(path, upright, faces):
        """Of the faces, those that have lost two thirds of their detail in the copy."""
        run("detect", path, "--model", yunet, "--use-gpu", "no", "--redact", "out")
        with PIL.Image.open(f"out/{path.stem}.jpg") as copy:
            before, after = (np.asarray(each.convert("L"), int) for each in (upright, copy))

        def detail(pixels, x1, y1, x2, y2):
            return np.square(np.diff(pixels[y1:y2, x1:x2], 2)).mean()

        boxes = np.int32(faces).clip(0)
        return np.mean([detail(after, *box) < detail(before, *box) / 3 for box in boxes])

    return share_hidden


def test_a_crowd_is_hidden(share_hidden, yunet):
    with Detector(yunet, use_gpu="no") as detector:
        [found] = detector.detect(shared(CROWD), tiles=(3, 4), max_detections=1000)
    assert len(found.boxes) > 130
    assert share_hidden(shared(CROWD), PIL.Image.open(shared(CROWD)), found.boxes) > 0.97


def test_small_faces_in_a_large_photo_that_is_stored_on_its_side(share_hidden, tmp_path):
    cbook = pytest.importorskip("matplotlib.cbook")
    with PIL.Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as portrait:
        small = portrait.resize((108, 126))  # in which the face is 48 pixels high
    photo, faces, rng = PIL.Image.new("RGB", (2400, 1600), "grey"), [], random.Random(0)
    for cell in range(48):
        x, y = cell % 8 * 300 + rng.randrange(190), cell // 8 * 266 + rng.randrange(140)
        photo.paste(small, (x, y))
        faces.append((x + 38, y + 27, x + 74, y + 68))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    photo.rotate(90, expand=True).save(path := tmp_path / "a.jpg", exif=exif, quality=95)
    assert share_hidden(path, photo, faces) >= 0.9


@pytest.mark.parametrize("flags", ["--tiles 1x1", "--region all=0,0,1,1"])
def test_the_users_own_search_stands(table, photo, flags):
    given = photo("a.jpg"), *flags.split(), "--min-score", 0.5, "--max-detections", 3
    assert table(*given, "--redact", "out") == table(*given)


def test_tiles_stay_within_the_limit_and_the_networks_shape():
    rng, model = random.Random(0), ModelInfo("m", "v", (), (), 320, 240, Options(), "cpu")
    assert tiles_for(0, 0, model, 64)[:2] == tiles_for(160, 120, model, 64)[:2] == (1, 1)
    assert tiles_for(320, 240, model, 64)[:2] == tiles_for(500, 400, model, 64)[:2] == (2, 2)
    assert tiles_for(2400, 1600, model, 0)[:2] == (1, 1)
    for _ in range(300):
        width, height = (round(2 ** rng.uniform(0, 16)) for _ in "wh")
        rows, columns, overlap = tiles_for(width, height, model, 64)
        tile = [side / (n - (n - 1) * overlap) for side, n in ((width, columns), (height, rows))]
        assert rows * columns <= 64
        assert rows * columns > 32 or (tile[0] <= 320.01 and tile[1] <= 240.01)
