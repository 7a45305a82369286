import random

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ssdserve.errors import SetupError
from ssdserve.preprocess.descriptors import PICTURE, VIEW, Layout
from ssdserve.preprocess.network_input.cpu import host_input
from ssdserve.preprocess.network_input.sampled_rows import sampled_rows, unpacked
from ssdserve.preprocess.network_input.views import (
    Rect,
    input_scratch_bytes,
    target_of,
    upright_size,
    view_record,
)
from ssdserve.schema.model_spec import BlurSpec, InputSpec, ResizeSpec

MEAN, STD = (120.0, 110.0, 100.0), (60.0, 50.0, 40.0)


def input_spec(*resize, blur=None, width=37, height=19, **settings):
    return InputSpec(width, height, MEAN, STD, ResizeSpec(*resize, **settings), blur)


SPECS = [
    input_spec(),
    input_spec(centres="legacy"),
    input_spec(fit="letterbox"),
    input_spec("nearest"),
    input_spec("nearest", centres="legacy", fit="letterbox"),
    input_spec("cubic", centres="legacy"),
    input_spec("lanczos3", True, fit="letterbox", fill=(9, 114, 250)),
    input_spec("gaussian", True, blur=BlurSpec(sigma=(0.7, 2.0))),
    input_spec(centres="legacy", blur=BlurSpec(window=(3, 5))),
]


def view_of(spec, pixels, orientation=1, crop=None, flips=(False, False), picture=0):
    upright = upright_size(pixels.shape[1], pixels.shape[0], orientation)
    crop = crop or Rect(0, 0, *upright)
    record = view_record(upright, orientation, crop, flips, target_of(spec, crop))
    view = np.frombuffer(record, VIEW.dtype).copy()
    view["picture"] = picture
    return view


def picture_of(planes, layout, width, height, steps=(1, 1)):
    """A PICTURE of device arrays."""
    picture = np.zeros(1, PICTURE.dtype)
    picture["plane"][0, : len(planes)] = [plane.data.ptr for plane in planes]
    picture["pitch"][0, : len(planes)] = [plane.strides[0] for plane in planes]
    picture["width"], picture["height"], picture["layout"] = width, height, layout
    picture["step_x"], picture["step_y"] = ((1, step, step) for step in steps)
    return picture


def write(spec, pictures, views, out=None):
    """Runs the kernels in no more workspace than input_scratch_bytes promises."""
    import cupy

    from ssdserve.gpu.workspace import Workspace
    from ssdserve.preprocess.network_input.gpu import write_inputs

    size = sum(
        input_scratch_bytes(spec, width, height, views[views["picture"] == index])
        for index, (width, height) in enumerate(pictures[["width", "height"]].tolist())
    )
    if out is None:
        out = cupy.empty((len(views), 3, spec.height, spec.width), "f4").transpose(0, 2, 3, 1)
    workspace = Workspace(cupy.empty(size, np.uint8), 1 << 16)
    write_inputs(spec, pictures, views, out, workspace, cupy.cuda.get_current_stream())
    return out.get()


def on_gpu(spec, images, views, out=None):
    import cupy

    planes = [cupy.asarray(np.ascontiguousarray(image)) for image in images]
    pictures = [picture_of([plane], Layout.RGB, *plane.shape[1::-1]) for plane in planes]
    return write(spec, np.concatenate(pictures), np.concatenate(views), out)


def on_cpu(spec, images, views):
    inputs = [host_input(spec, images[view["picture"][0]], view[0]) for view in views]
    return np.stack(inputs).transpose(0, 2, 3, 1)


@pytest.fixture(params=[on_cpu, pytest.param(on_gpu, marks=pytest.mark.kernels)])
def inputs(request):
    return request.param


@pytest.mark.parametrize("size", [(1, 1), (2, 90), (19, 37), (48, 64)])
def test_the_default_is_opencvs_bilinear_with_no_rounding(inputs, noise, size):
    spec, image = input_spec(), noise(*size, 3)
    expected = (cv2.resize(image.astype("f4"), (37, 19)) - MEAN) / STD
    np.testing.assert_allclose(
        inputs(spec, [image], [view_of(spec, image)])[0], expected, atol=1e-4
    )


def test_a_crop_is_flipped_blurred_and_letterboxed_as_an_image_of_its_own(inputs, noise):
    spec = input_spec(fit="letterbox", centres="half_pixel", blur=BlurSpec(sigma=(1.0, 0.5)))
    image = noise(60, 50, 3)
    view = view_of(spec, image, crop=Rect(7, 11, 30, 38), flips=(True, False))
    crop = cv2.GaussianBlur(image[11:49, 7:37][:, ::-1].astype("f4"), (5, 7), 0.5, sigmaY=1.0)
    levels = np.zeros((19, 37, 3))
    levels[:, 11:26] = cv2.resize(crop, (15, 19))
    np.testing.assert_allclose(inputs(spec, [image], [view])[0], (levels - MEAN) / STD, atol=1e-4)


@pytest.mark.parametrize(("filter", "opencvs"), [("linear", 1), ("cubic", 2)])
@pytest.mark.parametrize(("size", "fitted"), [((50, 41), (19, 15)), ((21, 90), (8, 37))])
def test_a_top_left_letterbox_is_truncated_and_filled(inputs, noise, filter, opencvs, size, fitted):
    spec = input_spec(filter, fit="letterbox", placement="top_left", fill=(114, 3, 200))
    image, levels = noise(*size, 3), np.full((19, 37, 3), spec.resize.fill, float)
    resized = cv2.resize(image.astype("f4"), fitted[::-1], interpolation=opencvs)
    levels[: fitted[0], : fitted[1]] = resized
    got = inputs(spec, [image], [view_of(spec, image)])[0]
    np.testing.assert_allclose(got, (levels - MEAN) / STD, atol=1e-3)


def test_nearest_picks_pillows_pixels(inputs, noise):
    spec, image = input_spec("nearest", width=224, height=30), noise(64, 640, 3)
    expected = np.asarray(Image.fromarray(image).resize((224, 30), Image.Resampling.NEAREST))
    got = inputs(spec, [image], [view_of(spec, image)])[0]
    np.testing.assert_allclose(got, (expected - MEAN) / STD, atol=1e-4)


@pytest.mark.parametrize("spec", SPECS)
def test_every_orientation_gives_the_upright_pictures_input_exactly(inputs, noise, spec):
    stored, crop = noise(44, 31, 3), Rect(3, 5, 21, 24)
    images, views = [stored], []
    for orientation in range(1, 9):
        tagged = Image.fromarray(stored)
        tagged.getexif()[0x0112] = orientation
        images.append(np.asarray(ImageOps.exif_transpose(tagged)))
        for rect, flips in [(None, (False, False)), (crop, (True, False))]:
            views.append(view_of(spec, stored, orientation, rect, flips))
            views.append(view_of(spec, images[-1], 1, rect, flips, picture=orientation))
    results = inputs(spec, images, views)
    np.testing.assert_array_equal(results[0::2], results[1::2])


@pytest.mark.kernels
@pytest.mark.parametrize("spec", SPECS)
def test_kernels_match_the_cpu(noise, spec):
    images = [noise(*size, 3) for size in [(1, 1), (3, 200), (70, 5), (41, 67), (2, 1500)]]
    views = [
        view_of(spec, image, orientation, picture=index)
        for index, image in enumerate(images)
        for orientation in (1, 6)
    ]
    views.append(view_of(spec, images[3], 7, Rect(9, 2, 17, 60), (False, True), picture=3))
    np.testing.assert_allclose(on_gpu(spec, images, views), on_cpu(spec, images, views), atol=1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("spec", [input_spec(), input_spec("cubic", True)])
@pytest.mark.parametrize("steps", [(1, 1), (2, 1), (2, 2), (1, 2), (4, 1)])
def test_planes_give_the_input_of_their_rgb(noise, spec, steps):
    import cupy

    from ssdserve.gpu.workspace import Workspace
    from ssdserve.preprocess.network_input.rgb import to_rgb

    planes = [cupy.asarray(noise(32, 48)) for _ in range(3)]
    sizes = [(45, 29), (46, 30), (3, 29), (5, 6), (6, 5), (9, 4)]
    pictures = [picture_of(planes, Layout.YCBCR_PLANES, *size, steps) for size in sizes]
    pictures = np.concatenate(pictures)
    views = [
        view_of(spec, np.empty(size[::-1]), orientation, picture=index)
        for index, size in enumerate(sizes)
        for orientation in (1, 3, 8)
    ]
    views.append(view_of(spec, np.empty((29, 45)), 2, Rect(3, 2, 20, 9)))
    views = np.concatenate(views)
    workspace = Workspace(cupy.empty(1 << 16, np.uint8), 1 << 16)
    rgb = to_rgb(pictures, workspace, cupy.cuda.get_current_stream())
    np.testing.assert_array_equal(write(spec, pictures, views), write(spec, rgb, views))


@pytest.mark.kernels
@pytest.mark.parametrize("spec", [input_spec(), input_spec("cubic", True)])
@pytest.mark.parametrize("channels", [3, 4])
def test_half_precision_layouts_leave_the_rest_of_the_buffer_alone(noise, spec, channels):
    import cupy

    image = noise(30, 40, 3)
    views = [view_of(spec, image)]
    buffer = cupy.zeros((2, 21, 39, channels), np.float16)
    on_gpu(spec, [image], views, buffer[:, 1:20, 1:38, :3])
    expected = np.zeros(buffer.shape, np.float16)
    expected[:1, 1:20, 1:38, :3] = on_gpu(spec, [image], views)
    np.testing.assert_array_equal(buffer.get(), expected)


@pytest.mark.kernels
def test_more_views_than_one_launch_takes(noise):
    spec, images = input_spec(width=5, height=70), [noise(9, 4 + i, 3) for i in range(5)]
    views = [view_of(spec, images[i * 3 % 5], 1 + i % 8, picture=i * 3 % 5) for i in range(67)]
    np.testing.assert_allclose(on_gpu(spec, images, views), on_cpu(spec, images, views), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("side", [2048, 2060])
def test_white_does_not_overflow_in_a_large_input(side):
    spec, image = input_spec(width=side, height=side), np.full((7, 9, 3), 255, np.uint8)
    levels = on_gpu(spec, [image], [view_of(spec, image)]) * STD + MEAN
    assert abs(levels - 255).max() < 1e-3


def test_a_bundles_bad_blur_is_a_setup_error(noise):
    spec, image = input_spec(blur=BlurSpec(window=(4, 4))), noise(5, 5, 3)
    with pytest.raises(SetupError, match=r"input\.blur.*odd"):
        host_input(spec, image, view_of(spec, image)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(8000, 16000), (2, 3_000_000)])
@pytest.mark.parametrize("antialias", [False, True])
def test_the_largest_pictures(noise, size, antialias):
    spec = input_spec("linear", antialias, width=300, height=300)
    image = np.resize(noise(1_000_003), (*size, 3))
    views = [view_of(spec, image, 3)]
    np.testing.assert_allclose(
        on_gpu(spec, [image], views), on_cpu(spec, [image], views), atol=1e-3
    )


def sparsely_read(seed, noise):
    """A spec, a frame and views of it, in which many rows are never read."""
    chance = random.Random(seed)
    spec = chance.choice(SPECS[:5])
    image = noise(chance.choice([228, 333, 370, 407]), chance.randint(1, 120), 3)
    orientation, views = chance.randint(1, 8), []
    width, height = upright_size(*image.shape[1::-1], orientation)
    for _ in range(chance.randint(1, 2)):
        x, y = chance.randrange(width), chance.randrange(height)
        part = Rect(x, y, chance.randint(1, width - x), chance.randint(1, height - y))
        flips = chance.random() < 0.5, chance.random() < 0.5
        views.append(view_of(spec, image, orientation, chance.choice([None, part]), flips))
    return spec, image, views, sampled_rows(spec, b"".join(views), len(image), image.strides[0])


def test_the_sampled_rows_alone_give_the_same_input_on_the_cpu(noise):
    for seed in range(200):
        spec, image, views, rows = sparsely_read(seed, noise)
        packed = memoryview(rows.packed(image.tobytes()))
        assert len(packed) == rows.size
        again = np.reshape(
            unpacked(packed, rows.rows_at, len(image), image.strides[0]), image.shape
        )
        assert not np.array_equal(again, image)
        assert np.array_equal(on_cpu(spec, [again], views), on_cpu(spec, [image], views))


@pytest.mark.kernels
def test_the_sampled_rows_alone_give_the_same_input_on_the_gpu(noise):
    import cupy

    for seed in range(60):
        spec, image, views, rows = sparsely_read(seed, noise)
        packed = cupy.asarray(np.frombuffer(rows.packed(image.tobytes()), np.uint8))
        picture = picture_of([], Layout.RGB, *image.shape[1::-1])
        picture["plane"] = packed.data.ptr + rows.rows_at, 0, packed.data.ptr
        picture["pitch"] = image.strides[0]
        sampled = write(spec, picture, np.concatenate(views))
        assert np.array_equal(sampled, on_gpu(spec, [image], views))


def test_a_frame_travels_whole_if_most_rows_are_read(noise):
    image = noise(400, 50, 3)
    for spec, whole in (SPECS[0], False), (SPECS[6], True), (input_spec(height=200), True):
        assert (sampled_rows(spec, view_of(spec, image).tobytes(), 400, 150) is None) == whole
