"""A `Detector` reads a loaded Pillow image where it lies, and finds what it would in a copy."""

import io

import numpy as np
import pytest
from PIL import Image

from ssdserve.calls.pillow_pixels import upright_pixels
from ssdserve.server.in_process.pillow_images import padded_pixels
from tests.server.boxes import EVERY_BOX
from tests.support import image_files as files

NO_LIMIT = 1 << 30


def loaded(data):
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


@pytest.mark.parametrize(
    "detector", ["no", pytest.param("yes", marks=pytest.mark.kernels)], indirect=True
)
def test_it_gives_the_boxes_of_its_pixels(detector):
    picture = files.picture(97, 61)
    in_place = [picture, files.picture(701, 500, 1), loaded(files.saved(picture))]
    copied = [
        loaded(files.turned_jpeg(picture, 6)),
        loaded(files.saved(picture, "PNG", transparency=picture.getpixel((0, 0)))),
        loaded(files.saved(picture, "TIFF")),
        picture.convert("L"),
        picture.convert("RGBA"),
        picture.resize((2100, 2100)),  # in two blocks of memory
    ]
    assert all(padded_pixels(image, NO_LIMIT) for image in in_place)
    assert not any(padded_pixels(image, NO_LIMIT) for image in copied)
    images = in_place + copied
    expected = detector.detect(list(map(upright_pixels, images)), **EVERY_BOX)
    assert all(result.detections for result in expected)
    assert detector.detect(images, **EVERY_BOX) == expected


def test_an_iterator_may_paint_over_its_image(detector):
    pictures = [files.picture(seed=seed) for seed in range(6)]

    def frames():
        canvas = Image.new("RGB", pictures[0].size)
        for picture in pictures:
            canvas.paste(picture)
            yield canvas

    assert detector.detect(frames(), **EVERY_BOX) == detector.detect(pictures, **EVERY_BOX)


def test_a_closed_or_empty_image_fails_alone(detector):
    closed = files.picture()
    closed.close()
    results = detector.detect([closed, Image.new("RGB", (0, 4)), files.picture()])
    codes = [result.error and result.error.code for result in results]
    assert codes == ["corrupt_image", "invalid_argument", None]


def test_a_damaged_image_that_is_not_yet_loaded_fails_alone(detector):
    whole = files.saved(files.picture(), "WEBP")  # an opened WebP has no tiles to show it
    damaged = whole[:34].ljust(len(whole), b"\xff")
    results = detector.detect([Image.open(io.BytesIO(data)) for data in (damaged, whole)])
    assert [result.error and result.error.code for result in results] == ["corrupt_image", None]


def test_the_pixels_outlive_the_image():
    image = files.picture()
    expected, pixels = np.asarray(image), padded_pixels(image, NO_LIMIT)
    image.close()
    Image.new("RGB", image.size, "red")  # would take the freed memory
    assert np.array_equal(np.reshape(pixels.data, (*expected.shape[:2], 4))[..., :3], expected)


def test_the_padding_does_not_count_against_the_limit():
    image = files.picture(10, 10)
    assert padded_pixels(image, 400) and not padded_pixels(image, 399)
