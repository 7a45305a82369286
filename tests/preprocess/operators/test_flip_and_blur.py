import itertools
import math

import cv2
import numpy as np
import pytest

from ssdserve import preprocess

FLIPS = list(itertools.product([False, True], repeat=2))


def flipped(image, horizontal, vertical):
    if not horizontal and not vertical:
        return image
    return cv2.flip(image, -1 if horizontal and vertical else int(horizontal)).reshape(image.shape)


def blurred(image, sigma, window):
    return cv2.GaussianBlur(
        image.astype(np.float32),
        window[::-1],
        sigmaX=sigma[1],
        sigmaY=sigma[0],
        borderType=cv2.BORDER_REFLECT_101,
    ).reshape(image.shape)


def assert_rounds(result, exact):
    assert result.dtype == np.uint8
    np.testing.assert_allclose(result, exact, atol=0.52)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_flip_of_mixed_sizes(operators, noise, channels, dtype):
    sizes = [(1, 1), (1, 37), (29, 1), (5, 6), (7, 19), (16, 32), (53, 61)]
    cases = list(itertools.product(sizes, FLIPS))
    images = [noise(*size, channels).astype(dtype) for size, _ in cases]
    horizontal, vertical = np.array([flips for _, flips in cases]).T
    results = operators.flip(images, horizontal=horizontal, vertical=vertical)
    for image, (_, flips), result in zip(images, cases, results, strict=True):
        np.testing.assert_array_equal(result, flipped(image, *flips), strict=True)


@pytest.mark.parametrize(("horizontal", "vertical"), FLIPS)
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_flip_of_a_stack_at_every_alignment(operators, noise, channels, horizontal, vertical):
    images = noise(17, 7, 23, channels)
    results = operators.flip(images, horizontal=horizontal, vertical=vertical)
    expected = np.stack([flipped(image, horizontal, vertical) for image in images])
    np.testing.assert_array_equal(results, expected, strict=True)


@pytest.mark.parametrize(
    "shape", [(3, 4, 4), (2, 9, 8), (2, 23, 124), (5, 5, 5), (3, 11, 6), (3, 30, 131), (2, 3, 8)]
)
def test_blur_of_a_stack(operators, noise, shape):
    images = noise(*shape, 3)
    images[0, :4, :4] = 255
    for image, result in zip(images, operators.gaussian_blur(images, 1.0), strict=True):
        assert_rounds(result, blurred(image, (1, 1), (7, 7)))


@pytest.mark.kernels
@pytest.mark.parametrize("width", [12, 13])
def test_blur_of_strips_taller_than_the_window(noise, monkeypatch, width):
    import cupy

    monkeypatch.setattr("ssdserve.preprocess.operators.blur._GROUPS_WANTED", 1)
    image = noise(131, width, 3)
    (result,) = preprocess.gaussian_blur([cupy.asarray(image)], 1.0)
    assert_rounds(result.get(), blurred(image, (1, 1), (7, 7)))


@pytest.mark.parametrize(("largest_sigma", "smallest_side"), [(1, 4), (6, 1)])
def test_blur_with_a_sigma_for_each_image_and_axis(operators, noise, largest_sigma, smallest_side):
    generator = np.random.default_rng(1)
    sizes = [(smallest_side, smallest_side), *generator.integers(smallest_side, 30, (11, 2))]
    images = [noise(*size, 3) for size in sizes]
    sigmas = generator.uniform(0.1, largest_sigma, (len(images), 2))
    for image, sigma, result in zip(
        images, sigmas, operators.gaussian_blur(images, sigmas), strict=True
    ):
        window = tuple(2 * math.ceil(3 * axis) + 1 for axis in sigma)
        assert_rounds(result, blurred(image, sigma, window))


@pytest.mark.parametrize(
    ("given", "sigma", "window"),
    [
        ({"window": 5}, (1.1, 1.1), (5, 5)),
        ({"window": (1, 11)}, (1, 2.0), (1, 11)),
        ({"sigma": 3.0, "window": 3}, (3, 3), (3, 3)),
        ({"sigma": (0.5, 0), "window": (0, 3)}, (0.5, 0.8), (5, 3)),
        ({"sigma": 1e-30}, (1, 1), (1, 1)),
    ],
)
def test_sigma_and_window_follow_each_other(operators, noise, given, sigma, window):
    image = noise(12, 16, 3)
    assert_rounds(operators.gaussian_blur([image], **given)[0], blurred(image, sigma, window))


@pytest.mark.parametrize("channels", [1, 4])
def test_blur_of_floats(operators, noise, channels):
    image = noise(14, 3, channels) / np.float32(255)
    (result,) = operators.gaussian_blur([image], 1.5)
    np.testing.assert_allclose(result, blurred(image, (1.5, 1.5), (11, 11)), atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(40, 1000, 1000), (3, 1081, 1923)])
def test_full_size(noise, shape):
    import cupy

    images = noise(*shape, 3)
    on_device = cupy.asarray(images)
    for horizontal, vertical in FLIPS:
        result = preprocess.flip(on_device, horizontal=horizontal, vertical=vertical)[-1]
        np.testing.assert_array_equal(result.get(), flipped(images[-1], horizontal, vertical))
    result = preprocess.gaussian_blur(on_device, 1.0)[-1]
    assert_rounds(result.get(), blurred(images[-1], (1, 1), (7, 7)))
