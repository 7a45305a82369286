"""Boxes, labels and blurs on a picture."""

import io
import re

import cv2
import numpy as np
import PIL.Image
import pytest

from ssdserve import Box, DetectError, Detection, Image, Point, RawPixels
from ssdserve.drawing.blurring import blur_boxes
from ssdserve.drawing.boxes import draw_boxes
from tests.support.material import ROOT
from tests.support.results import result_of


def drawn(detections, *more, size=(640, 400)):
    draw_boxes(picture := PIL.Image.new("RGB", size, "grey"), detections, *more)
    return np.asarray(picture)


def painted(pixels):
    return (pixels != 128).any(axis=2)


@pytest.mark.parametrize(("count", "side"), [(3, 90), (12, 50), (25, 30), (60, 40), (130, 16)])
def test_no_label_hides_a_box(count, side):
    """The boxes lie apart, so that only labels can cover their insides."""
    step = side + 6
    cells = [(x, y) for x in range(0, 640 - side, step) for y in range(0, 400 - side, step)]
    chosen = np.random.default_rng(count).permutation(cells)[:count].tolist()
    found = [
        Detection("traffic light", n, 0.9, Box(x, y, x + side, y + side))
        for n, (x, y) in enumerate(chosen)
    ]
    pixels = drawn(found)
    labels = painted(pixels)
    for each, (x, y) in zip(found, chosen, strict=True):
        alone = drawn([each])
        for edge in np.s_[y : y + side, x], np.s_[y, x : x + side]:
            assert (pixels[edge] == alone[y, x]).all()
        assert labels[y + 2 : y + side - 2, x + 2 : x + side - 2].mean() < 1 / 3
        labels[y : y + side, x : x + side] = False
    assert labels.mean() < 0.15
    assert count > 30 or labels.any()


def test_a_box_inside_another_has_its_label():
    table = Detection("table", 0, 0.9, Box(0, 0, 640, 400))
    cup = Detection("cup", 1, 0.5, Box(300, 200, 360, 260))
    assert painted(drawn([table, cup]))[190:199, 300:330].all()


def test_a_track_keeps_its_colour_whatever_its_class():
    def corner(class_id, *tracks):
        return (*drawn([Detection("x", class_id, 0.9, Box(50, 50, 150, 150))], tracks)[149, 50],)

    assert corner(0, 7) == corner(1, 7) != corner(0, 8)
    assert corner(1, None) == corner(1) != corner(0)


def test_keypoints_are_drawn():
    picture = PIL.Image.new("RGB", (400, 400))
    draw_boxes(
        picture, [Detection("face", 0, 0.9, Box(50, 50, 350, 350), None, (Point(120, 250),))]
    )
    rows, columns = np.nonzero(np.asarray(picture)[100:300, 100:300].any(axis=2))
    assert (columns.mean() + 100, rows.mean() + 100) == pytest.approx((120, 250), abs=1)


@pytest.mark.parametrize("box", [(0, 0, 0, 0), (9, 9, 9, 9), (-5, -5, 50, 50), (3.2, 3.2, 3.3, 8)])
def test_any_box_can_be_blurred(box):
    picture = PIL.Image.new("RGB", (9, 9), "red")
    blur_boxes(picture, [Detection("face", 0, 0.9, Box(*box))])
    assert picture.getcolors() == [(81, (255, 0, 0))]


def test_a_result_draws_on_every_form_of_its_image(tmp_path):
    patches = np.random.default_rng(0).integers(30, 220, (6, 8, 3), np.uint8)
    pixels = patches.repeat(20, 0).repeat(20, 1)
    result = result_of("", 160, 120, [Detection("cat", 1, 0.9, Box(20, 30, 120, 100))])
    draw_boxes(wanted := PIL.Image.fromarray(pixels), result.detections)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(np.rot90(pixels)).save(path := tmp_path / "a.png", exif=exif)
    planes = cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420)
    nv12 = np.vstack([planes[:120], planes[120:].reshape(2, -1).T.reshape(60, 160)])
    untouched, picture = pixels.copy(), PIL.Image.fromarray(pixels)
    for image in (
        *(path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), Image(path, "id")),
        *(pixels, picture, PIL.Image.open(path)),
        *(RawPixels.from_array(pixels[..., ::-1], "bgr"), RawPixels.from_array(nv12, "nv12")),
    ):
        assert abs(np.asarray(result.draw(image), int) - wanted).max() <= 2
    assert (pixels == untouched).all() and (untouched == picture).all()
    with pytest.raises(DetectError, match="is 160×60, and this result is for one of 160×120"):
        result.draw(pixels[:60])


@pytest.mark.parametrize("count", [0, 2])
def test_the_manuals_way_to_supervision(count):
    sv = pytest.importorskip("supervision")
    found = [
        Detection("cat", 7, 0.75, Box(1, 2, 30, 40)),
        Detection("dog", 3, 0.5, Box(5, 6, 7, 8)),
    ]
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL
    )
    [recipe] = [block for block in blocks if "sv.Detections(" in block]
    exec(recipe, names := {"result": result_of("", 64, 48, found[:count])})
    assert [
        Detection(data["class_name"], class_id, score, Box(*box))
        for box, _, score, class_id, _, data in names["detections"]
    ] == found[:count]
    scene = sv.LabelAnnotator().annotate(np.zeros((48, 64, 3), np.uint8), names["detections"])
    assert scene.any() == bool(count)
