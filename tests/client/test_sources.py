"""What is made of callers' images."""

import io

import numpy as np
import PIL.Image
import pytest

from ssdserve import DetectError, ErrorCode, Image, RawPixels
from ssdserve.calls import sources
from ssdserve.calls.batching import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def sent(source, max_bytes=None, lasting=False):
    """What travels, or the error that the image gets."""

    def read(source, lasting):
        return sources.content_of(source, max_bytes, lasting)

    return read_image(source, 0, read, lasting).content


def each_source(images):
    return sources.each_source(images)[0]


def test_arrays_travel_as_their_pixels():
    assert sent(PIXELS) == RawPixels(PIXELS.tobytes(), 6, 4, "rgb")
    assert sent(PIXELS[::2, :, ::-1]) == RawPixels(PIXELS[::2].tobytes(), 6, 2, "bgr")
    clear = np.dstack([PIXELS, PIXELS[..., 0]])
    assert sent(clear) == sent(PIL.Image.fromarray(clear)) != sent(PIXELS)
    assert sent(np.dstack([PIXELS, 0 * PIXELS[..., 0]])) == sent(PIXELS)
    assert sent(PIXELS[..., 0]) == sent(PIXELS[..., :1])
    assert sent(PIXELS[..., 0]).format == "grey"
    assert sent(RawPixels(PIXELS[:, ::2], np.int64(3), 4, "bgr")).data == PIXELS[:, ::2].tobytes()
    assert sent(np.frombuffer(b"a file", np.uint8)) == b"a file"


@pytest.mark.parametrize("lasting", [True, False])
def test_an_array_is_copied_only_if_it_may_change(lasting):
    for source in (PIXELS, PIXELS[..., ::-1], RawPixels(PIXELS, 6, 4, "bgr")):
        assert np.shares_memory(np.asarray(sent(source, None, lasting).data), PIXELS) == lasting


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
    assert cause in sent(source).message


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
    assert "truncated" in sent(PIL.Image.open(io.BytesIO(file.getvalue()[:-9]))).message


def test_an_open_file_is_one_image_and_not_its_lines(tmp_path):
    [source] = each_source(io.BytesIO(b"two\nlines"))
    assert sent(source) == b"two\nlines"
    source.close()
    assert sent(source).code == ErrorCode.UNREADABLE_FILE
    assert sent(io.BytesIO(bytes(11)), max_bytes=10).code == ErrorCode.TOO_LARGE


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
