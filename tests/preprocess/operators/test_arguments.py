import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ssdserve import preprocess

IMAGE = np.zeros((4, 4, 3), np.uint8)
PAIR = [IMAGE, IMAGE]


@pytest.mark.parametrize(
    ("name", "images", "settings", "message"),
    [
        ("flip", IMAGE, {}, r"one \[N, H, W, C\] array or a list"),
        ("flip", [IMAGE, IMAGE[0]], {}, r"images\[1\] must be \[H, W, C\]"),
        ("flip", [IMAGE, IMAGE[..., :1]], {}, r"images\[1\] has 1 channels"),
        ("flip", [IMAGE.astype("f8")], {}, "uint8 or float32, not float64"),
        ("flip", np.zeros((1, 3, 8, 8), "u1"), {}, "1 to 4 channels, last"),
        ("flip", [IMAGE[:0]], {}, "at least 1×1"),
        ("flip", PAIR, {"vertical": [True]}, "lists 1 values for 2 images"),
        ("flip", PAIR, {"vertical": [True, "no"]}, r"vertical\[1\] must be True or False"),
        ("gaussian_blur", PAIR, {}, "needs a sigma or a window"),
        ("gaussian_blur", PAIR, {"sigma": -1}, "0 or more"),
        ("gaussian_blur", PAIR, {"sigma": float("nan")}, "finite"),
        ("gaussian_blur", PAIR, {"sigma": 1e308}, "at most 8191"),
        ("gaussian_blur", PAIR, {"sigma": (1, 2, 3)}, r"\(vertical, horizontal\) pair"),
        ("gaussian_blur", PAIR, {"window": 4}, "odd"),
        ("gaussian_blur", PAIR, {"window": 3.5}, "whole number"),
        ("resize", PAIR, {"size": (0, 3)}, "at least 1×1"),
        ("resize", PAIR, {"size": None}, "size must be a whole number"),
        ("resize", PAIR, {"size": (10**6, 10**6)}, "under 2 GiB"),
        ("resize", PAIR, {"size": 3, "filter": "area"}, "one of nearest, linear"),
        ("resize", PAIR, {"size": 3, "dtype": "f2"}, "not float16"),
    ],
)
def test_bad_arguments_are_named(operators, name, images, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(operators, name)(images, **settings)


@pytest.mark.parametrize("images", [[], IMAGE[None][:0]])
def test_an_empty_batch_gives_an_empty_list(operators, images):
    assert operators.flip(images, horizontal=[]) == []
    assert operators.gaussian_blur(images, 1.0) == []
    assert operators.resize(images, 5) == []


def test_the_cpu_twins_need_no_cupy():
    code = (
        "import sys; sys.modules['cupy'] = None; import ssdserve.preprocess.network_input.cpu; "
        "from ssdserve.preprocess import flip_cpu, gaussian_blur_cpu, resize_cpu"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Foreign:
    """Another library's tensor."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = lambda: (2, 0)


@pytest.mark.kernels
def test_dlpack_strided_images_and_out(noise):
    import cupy

    planar = noise(2, 3, 6, 8)
    images, out = cupy.asarray(planar).transpose(0, 2, 3, 1), cupy.empty((2, 6, 8, 3), "u1")
    expected = planar.transpose(0, 2, 3, 1)[:, :, ::-1]
    for given in (Foreign(images), images, images, (images[0], Foreign(images[1]))):
        out.fill(0)
        preprocess.flip(given, out=Foreign(out))
        np.testing.assert_array_equal(out.get(), expected)
        np.testing.assert_array_equal(preprocess.flip(given)[1].get(), expected[1])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("flip", {}),
        ("gaussian_blur", {"sigma": 1}),
        ("resize", {"size": (5, 8), "centres": "legacy"}),
    ],
)
def test_a_repeated_call_is_as_right_and_as_strict_as_the_first(noise, name, settings):
    import cupy

    operator, twin = getattr(preprocess, name), getattr(preprocess, f"{name}_cpu")
    stream = cupy.cuda.Stream()
    memory = cupy.empty(2000, "u1")
    for offset in (0, 400, 401):
        host = noise(2, 5, 8, 3)
        images, out = cupy.asarray(host), memory[offset : offset + host.size].reshape(host.shape)
        assert operator(images, out=out, stream=stream, **settings) is out
        for result in (out, operator(images, stream=stream, **settings)):
            np.testing.assert_allclose(result.get(stream), twin(host, **settings) * 1.0, atol=1)

    for out, message in [
        (images, "in place"),
        ([cupy.empty_like(images[0]), images[0]], "in place"),
        (cupy.empty((3, 5, 8, 3), "u1"), "room for 3 images"),
        (cupy.empty((2, 8, 5, 3), "u1"), r"out\[0\] has shape \(8, 5, 3\)"),
        (cupy.empty((2, 5, 8, 3), "f4"), "out is float32"),
        (cupy.empty((2, 5, 8, 4), "u1")[..., :3], "contiguous"),
        (host, "host memory"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            operator(images, out=out, **settings)
    with pytest.raises(TypeError, match="host memory"):
        operator(host, **settings)
    with pytest.raises(TypeError, match="stream must be"):
        operator(images, stream=7, **settings)


@pytest.mark.kernels
def test_a_loop_over_the_same_arrays_follows_their_contents_and_settings(noise):
    import cupy

    images, out = cupy.empty((2, 4, 8, 3), "u1"), cupy.empty((2, 4, 8, 3), "u1")
    flags = np.array([False, True])
    for vertical in (False, False, False, True, True, flags, [True, False], True):
        images.set(host := noise(*images.shape))
        preprocess.flip(images, vertical=vertical, out=out)
        np.testing.assert_array_equal(out.get(), preprocess.flip_cpu(host, vertical=vertical))
    assert preprocess.flip(images, vertical=True) is not out

    watched = weakref.ref(images)
    del images
    assert watched() is None


@pytest.mark.kernels
def test_a_thread_that_has_not_used_the_gpu(noise):
    import cupy

    host = noise(2, 4, 8, 3)
    images, out = cupy.asarray(host), cupy.empty(host.shape, "u1")
    for _ in range(3):
        out.fill(0)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(preprocess.flip, images, out=out).result()
        np.testing.assert_array_equal(out.get(), host[:, :, ::-1])


@pytest.mark.gpu
def test_work_is_ordered_on_the_callers_stream(noise):
    import cupy

    host = noise(4, 64, 64, 3)
    source, stream = cupy.asarray(host), cupy.cuda.Stream(non_blocking=True)
    calls = [
        lambda images: preprocess.flip(images, stream=stream),
        lambda images: preprocess.flip(images, horizontal=[True] * 4, stream=stream),
        lambda images: preprocess.gaussian_blur(images, 1.0, stream=stream),
        lambda images: preprocess.resize(images, 20, stream=stream),
    ]
    delay = cupy.empty(1 << 30, "u1")
    for call in calls * 2:
        expected = call(source).get(stream)
        images = cupy.zeros_like(source)
        cupy.cuda.Device().synchronize()
        with stream:
            delay.fill(1)
            images[...] = source
        np.testing.assert_array_equal(call(images).get(stream), expected)


@pytest.mark.gpu
def test_torch_tensors_on_a_torch_stream(noise):
    torch = pytest.importorskip("torch")
    host, stream = noise(2, 9, 12, 3), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        images = torch.from_numpy(host).cuda()
        result = torch.from_dlpack(preprocess.flip(images, stream=stream))
        assert torch.equal(result, images.flip(2))


@pytest.mark.gpu
def test_nothing_allocated_is_managed_memory(noise):
    import cupy
    from cupy.cuda import runtime

    from ssdserve.preprocess.operators.resample import device_tables

    kinds = []

    def recording(size):
        pointer = cupy.get_default_memory_pool().malloc(size)
        kinds.append(runtime.pointerGetAttributes(pointer.ptr).type)
        return pointer

    images = [cupy.asarray(noise(9, side, 3)) for side in (8, 11)]
    device_tables.cache_clear()
    with cupy.cuda.using_allocator(recording):
        tables = device_tables(runtime.getDevice())
        assert not kinds, "the tables bypass a caller's allocator, which may give managed memory"
        small = preprocess.resize(images, [(5, 5), (6, 6)])
        results = preprocess.flip(preprocess.gaussian_blur(small, 1.0))
    assert device_tables(runtime.getDevice()) is tables
    assert len(kinds) >= 10  # results, descriptors and windows
    kinds += [runtime.pointerGetAttributes(array.data.ptr).type for array in (tables, *results)]
    assert set(kinds) == {runtime.memoryTypeDevice}
