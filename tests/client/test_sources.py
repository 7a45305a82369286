"""What is made of callers' images, and what they can make of results."""

import io
import json

import numpy as np
import PIL.Image
import pytest

from ssdserve import Box, DetectError, Detection, ErrorCode, Image, RawPixels, Result
from ssdserve.calls.sources import each_source, to_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def sent(source):
    return to_image(source, 0).content


def test_arrays_travel_as_their_pixels():
    assert sent(PIXELS) == RawPixels(PIXELS.tobytes(), 6, 4, "rgb")
    assert sent(PIXELS[::2, :, ::-1]) == RawPixels(PIXELS[::2, :, ::-1].copy().tobytes(), 6, 2)
    clear = np.dstack([PIXELS, PIXELS[..., 0]])
    assert sent(clear) == sent(PIL.Image.fromarray(clear)) != sent(PIXELS)
    assert sent(np.dstack([PIXELS, 0 * PIXELS[..., 0]])) == sent(PIXELS)
    assert sent(PIXELS[..., 0]) == sent(PIXELS[..., :1])
    assert sent(PIXELS[..., 0]).format == "grey"
    assert sent(RawPixels(PIXELS[:, ::2], np.int64(3), 4, "bgr")).data == PIXELS[:, ::2].tobytes()
    assert sent(np.frombuffer(b"a file", np.uint8)) == b"a file"


def test_an_array_is_one_image_unless_it_is_a_stack():
    assert len(list(each_source(PIXELS))) == 1
    assert [sent(image) for image in each_source(np.stack([PIXELS] * 2))] == [sent(PIXELS)] * 2
    assert list(each_source(np.array(["a.jpg", "b.jpg"]))) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PIXELS / 255, "float64"),
        (PIXELS.transpose(2, 0, 1), "(3, 4, 6)"),
        (PIXELS[:0], "6 × 0"),
        (RawPixels(b"", 1, 1, "yuyv"), "nv12"),
        (RawPixels(b"", 1.5, 1), "whole width"),
        ("nul\0.jpg", "null byte"),
        (Image(b"x", options={"min_score": 0.5}), "ssdserve.Options"),
        (7, "int is not an image"),
    ],
)
def test_what_is_no_image_says_why(source, cause):
    assert cause in to_image(source, 0).error.message


def test_pillow_images_are_sent_upright_and_left_alone():
    file, exif = io.BytesIO(), PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(PIXELS).save(file, "PNG", exif=exif)
    picture = PIL.Image.open(file)
    assert sent(picture) == file.getvalue()
    picture.load()
    assert sent(picture) == sent(np.rot90(PIXELS, -1))
    assert picture.size == (6, 4)


def test_what_a_caller_did_to_an_opened_jpeg_counts():
    file = io.BytesIO()
    PIL.Image.new("RGB", (64, 32)).save(file, "JPEG")
    drafted, turned = PIL.Image.open(file), PIL.Image.open(file)
    drafted.draft("RGB", (16, 8))
    turned.getexif()[0x0112] = 6
    assert (sent(drafted).width, sent(turned).width) == (16, 32)


def test_pillow_modes():
    picture, grey = PIL.Image.fromarray(PIXELS), PIXELS[..., 0]
    assert sent(picture.convert("RGBA")) == sent(PIXELS)
    assert sent(picture.quantize()) == sent(np.asarray(picture.quantize().convert("RGB")))
    assert sent(PIL.Image.fromarray(grey.astype(np.uint16) * 257)) == sent(grey)


def test_a_pillow_image_of_a_cut_file_fails_alone():
    file = io.BytesIO()
    PIL.Image.fromarray(PIXELS).save(file, "BMP")
    assert (
        "truncated" in to_image(PIL.Image.open(io.BytesIO(file.getvalue()[:-9])), 0).error.message
    )


def test_results_as_arrays_and_coco():
    found = (Detection("cat", 16, 0.75, Box(1, 2, 4, 8)), Detection("ufo", 3, 0.5, Box(0, 0, 1, 1)))
    result = Result("a", 9, 9, found)
    assert result.boxes.tolist() == [[1, 2, 4, 8], [0, 0, 1, 1]]
    assert (result.scores.tolist(), result.class_ids.tolist()) == ([0.75, 0.5], [16, 3])
    assert result.labels == ["cat", "ufo"]
    assert json.loads(json.dumps(result.to_coco(5, {"cat": 17}))) == [
        {"image_id": 5, "category_id": 17, "bbox": [1, 2, 3, 6], "score": 0.75}
    ]
    assert [row["category_id"] for row in result.to_coco(5)] == [16, 3]
    assert Result("empty").boxes.shape == (0, 4)


@pytest.mark.parametrize("view", ["boxes", "scores", "class_ids", "labels"])
def test_no_view_of_a_failure_looks_like_an_empty_scene(view):
    with pytest.raises(DetectError):
        getattr(Result("a", error=DetectError(ErrorCode.EMPTY_IMAGE, "empty")), view)


def test_an_open_file_is_one_image_and_not_its_lines(tmp_path):
    [source] = each_source(io.BytesIO(b"two\nlines"))
    assert sent(source) == b"two\nlines"
    source.close()
    assert to_image(source, 0).error.code == ErrorCode.UNREADABLE_FILE
    assert to_image(io.BytesIO(bytes(11)), 0, max_bytes=10).error.code == ErrorCode.TOO_LARGE


@pytest.mark.parametrize(
    ("array", "format", "cause"),
    [
        (PIXELS, "grey", r"\(4, 6, 3\) is not grey"),
        (PIXELS[..., 0], "bgr", "height, width, 3"),
        (PIXELS[..., 0], "nv12", r"height \* 3 / 2"),
        (PIXELS / 255, "rgb", "float64"),
        (PIXELS, "yuyv", "rgb, bgr, grey, nv12"),
    ],
)
def test_an_array_must_have_its_formats_shape(array, format, cause):
    with pytest.raises(DetectError, match=cause):
        RawPixels.from_array(array, format)


def test_another_librarys_array_is_read_as_numpys_is():
    class Tensor:
        def __init__(self, array):
            self.shape, self.__dlpack__ = array.shape, array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

        def __iter__(self):
            return iter([Tensor(PIXELS)] * self.shape[0])

    assert [sent(one) for one in each_source(Tensor(PIXELS))] == [sent(PIXELS)]
    assert [sent(one) for one in each_source(Tensor(np.stack([PIXELS] * 2)))] == [sent(PIXELS)] * 2
