import tracemalloc

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from ssdserve import preprocess

FILTERS = ["nearest", "linear", "triangular", "cubic", "lanczos3", "gaussian"]
# (source, target): single pixels, enlarging, 50× shrinking, rows longer than a block's piece
SIZES = [
    ((1, 1), (5, 7)),
    ((9, 14), (1, 1)),
    ((1, 40), (3, 9)),
    ((17, 23), (17, 23)),
    ((11, 13), (29, 140)),
    ((37, 64), (16, 21)),
    ((40, 9), (13, 31)),
    ((150, 200), (3, 4)),
    ((5, 2500), (2, 50)),
]
TARGETS = [target for _, target in SIZES]


def by_pillow(image, size, resample):
    planes = [Image.fromarray(plane) for plane in image.astype(np.float32).transpose(2, 0, 1)]
    return np.dstack([plane.resize(size[::-1], resample) for plane in planes])


def by_opencv(image, size, interpolation):
    return cv2.resize(image.astype(np.float32), size[::-1], interpolation=interpolation)


def by_onnxruntime(image, size, mode):
    node = f'Resize<mode="{mode}", coordinate_transformation_mode="asymmetric"'
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[1,3,H,W] x, int64[4] size) '
        f'=> (float[1,3,A,B] y) {{ y = {node}, nearest_mode="floor">(x, , , size) }}'
    )
    feed = {"x": image.transpose(2, 0, 1)[None].astype("f4"), "size": np.array([1, 3, *size])}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, feed)[0][0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("name", "antialias", "centres", "reference", "mode"),
    [
        ("linear", True, "half_pixel", by_pillow, Image.Resampling.BILINEAR),
        ("triangular", True, "half_pixel", by_pillow, Image.Resampling.BILINEAR),
        ("cubic", True, "half_pixel", by_pillow, Image.Resampling.BICUBIC),
        ("lanczos3", True, "half_pixel", by_pillow, Image.Resampling.LANCZOS),
        ("linear", False, "half_pixel", by_opencv, cv2.INTER_LINEAR),
        ("cubic", False, "half_pixel", by_opencv, cv2.INTER_CUBIC),
        ("nearest", False, "legacy", by_opencv, cv2.INTER_NEAREST),
        ("linear", False, "legacy", by_onnxruntime, "linear"),
        ("cubic", False, "legacy", by_onnxruntime, "cubic"),
    ],
)
def test_matches_the_owner_of_each_convention(
    operators, noise, name, antialias, centres, reference, mode
):
    images = [noise(*source, 3) for source, _ in SIZES]
    settings = {"filter": name, "antialias": antialias, "centres": centres}
    floats = operators.resize(images, TARGETS, dtype=np.float32, **settings)
    levels = operators.resize(images, TARGETS, **settings)
    for image, size, exact, rounded in zip(images, TARGETS, floats, levels, strict=True):
        np.testing.assert_allclose(exact, reference(image, size, mode), atol=0.05)
        np.testing.assert_array_equal(rounded, np.rint(exact).clip(0, 255))
        assert rounded.dtype == np.uint8


def test_nearest_matches_pillow(operators, noise):
    # Odd to odd, no centre falls on a pixel's edge, where Pillow's choice is a rounding accident.
    images, sizes = [noise(1, 1, 3), noise(31, 7, 3), noise(151, 251, 3)], [(3, 3), (9, 45), (3, 5)]
    results = operators.resize(images, sizes, filter="nearest")
    for image, size, result in zip(images, sizes, results, strict=True):
        np.testing.assert_array_equal(result, by_pillow(image, size, Image.Resampling.NEAREST))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(
    ("name", "reach", "shape"),
    [
        ("gaussian", 1, lambda t: np.exp(-4 * t * t)),
        ("lanczos3", 3, lambda t: np.sinc(t) * np.sinc(t / 3)),
    ],
)
def test_filters_that_no_library_has_follow_their_formula(
    operators, noise, name, reach, shape, antialias
):
    def matrix(source, target):
        taps = np.arange(-4 * source, 5 * source)
        centres = (np.arange(target)[:, None] + 0.5) * source / target - 0.5
        t = abs(taps - centres) / (max(source / target, 1) if antialias else 1)
        picks = (taps if antialias else taps.clip(0, source - 1))[:, None] == np.arange(source)
        weights = (shape(t) * (t < reach - 1e-9)) @ picks
        return weights / weights.sum(axis=1, keepdims=True)

    image = noise(45, 10, 3)
    (result,) = operators.resize([image], (9, 26), filter=name, antialias=antialias, dtype="f4")
    expected = np.einsum("ay,bx,yxc->abc", matrix(45, 9), matrix(10, 26), image, optimize=True)
    np.testing.assert_allclose(result, expected, atol=0.02)


@pytest.mark.parametrize("shape", [(2, 100_000), (100_000, 2)])
@pytest.mark.parametrize(
    ("name", "antialias"), [("linear", False), ("linear", True), ("cubic", False)]
)
def test_a_long_thin_image_takes_memory_in_proportion(noise, shape, name, antialias):
    image = noise(*shape, 3)
    tracemalloc.start()
    try:
        preprocess.resize_cpu([image], 300, filter=name, antialias=antialias)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * image.nbytes


def test_letterbox_is_centred_and_black(operators, noise):
    images = [noise(20, 80, 3), noise(30, 10, 3), noise(1, 500, 3)]
    boxed = operators.resize(images, (15, 40), fit="letterbox")
    stretched = operators.resize(images, [(10, 40), (15, 5), (1, 40)])
    expected = np.zeros((3, 15, 40, 3), np.uint8)
    expected[0, 2:12], expected[1, :, 17:22], expected[2, 7:8] = stretched
    np.testing.assert_array_equal(boxed, expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_kernels_match_their_twin_when_every_image_differs(noise, channels, dtype):
    import cupy

    generator, count = np.random.default_rng(channels), 24
    shapes = generator.integers(1, 50, (count, 2))
    images = [noise(*shape, channels).astype(dtype) for shape in shapes]
    settings = {
        "size": generator.integers(1, (12, 300), (count, 2)),
        "filter": FILTERS * (count // len(FILTERS)),
        "antialias": generator.random(count) < 0.5,
        "centres": generator.choice(["half_pixel", "legacy"], count),
        "fit": generator.choice(["stretch", "letterbox"], count),
        "dtype": np.float32,
    }
    results = preprocess.resize([cupy.asarray(image) for image in images], **settings)
    for result, expected in zip(results, preprocess.resize_cpu(images, **settings), strict=True):
        np.testing.assert_allclose(result.get(), expected, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "size"), [((1080, 1920), (300, 300)), ((5000, 3001), (100, 60))]
)
def test_full_size(noise, source, size):
    import cupy

    images = noise(2, *source, 3)
    results = preprocess.resize(cupy.asarray(images), size, filter="lanczos3", dtype="f4").get()
    for image, result in zip(images, results, strict=True):
        expected = by_pillow(image, size, Image.Resampling.LANCZOS)
        np.testing.assert_allclose(result, expected, atol=0.05)


@pytest.mark.parametrize("target", [224, 300, 98, 1000])
def test_nearest_breaks_ties_as_pillow_and_opencv_do(operators, target):
    ramps = [np.arange(n, dtype="f4").reshape(1, n, 1) for n in (2, 360, 480, 640, 1080, 1920)]
    pillows = [Image.fromarray(ramp[..., 0]).resize((target, 1), 0) for ramp in ramps]
    opencvs = [cv2.resize(ramp, (target, 1), interpolation=cv2.INTER_NEAREST) for ramp in ramps]
    for centres, expected in ("half_pixel", pillows), ("legacy", opencvs):
        got = operators.resize(ramps, (1, target), filter="nearest", centres=centres)
        np.testing.assert_array_equal(got[..., 0], np.array(expected))


def test_two_numbers_for_two_images_are_refused(operators, noise):
    images = [noise(4, 4, 3)] * 2
    for size in [224, 320], np.array([224, 320]):
        with pytest.raises(ValueError, match=r"two meanings: write \(224, 320\)"):
            operators.resize(images, size)
    with pytest.raises(ValueError, match=r"sigma=\[1, 2\] for two images"):
        operators.gaussian_blur(images, [1, 2])
