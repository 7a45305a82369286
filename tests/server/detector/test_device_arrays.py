"""Pixels that are on the GPU already, against the same pixels sent from the host."""

import numpy as np
import pytest

from ssdserve import Detector, Image, Options
from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.support import image_files as files

PIXELS = np.array(files.picture(120, 90))


@pytest.fixture(scope="module")
def on_gpu(tiny_model):
    with Detector(tiny_model, use_gpu="yes", engine="fused") as detector:
        yield detector


@pytest.fixture(params=["cupy", "torch"])
def upload(request):
    library = pytest.importorskip(request.param)
    if request.param == "cupy":
        return library.asarray
    if not library.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return lambda array: library.from_numpy(np.ascontiguousarray(array)).cuda()


def assert_as_from_the_host(detector, results, arrays, **options):
    expected = detector.detect(arrays, **options, **EVERY_BOX)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.error, ours.width, ours.height) == (None, theirs.width, theirs.height)
        assert_same(rows(ours.detections), rows(theirs.detections), 0.1, 0.005)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["detect", "stream"])
def test_any_view_of_an_array(on_gpu, upload, method):
    views = [np.s_[:], np.s_[7:, 5:100], np.s_[::2], np.s_[:, ::2]]
    planes = upload(np.ascontiguousarray(PIXELS.transpose(2, 0, 1)))
    given = [*(upload(PIXELS)[view] for view in views), planes.swapaxes(0, 1).swapaxes(1, 2)]
    results = getattr(on_gpu, method)(given, tiles=(1, 2), **EVERY_BOX)
    arrays = [*(PIXELS[view] for view in views), PIXELS]
    assert_as_from_the_host(on_gpu, results, arrays, tiles=(1, 2))


@pytest.mark.gpu
def test_one_array_a_stack_and_a_mixed_list(on_gpu, upload):
    stack = np.stack([PIXELS, PIXELS[::-1], 255 - PIXELS])
    assert_as_from_the_host(on_gpu, on_gpu.detect(upload(PIXELS), **EVERY_BOX), PIXELS)
    assert_as_from_the_host(on_gpu, on_gpu.detect(upload(stack), **EVERY_BOX), stack)
    flipped, jpeg = Options(flip_vertical=True), files.saved(files.picture())
    results = on_gpu.detect([jpeg, Image(upload(PIXELS), "door", flipped), PIXELS], **EVERY_BOX)
    assert [result.id for result in results] == ["0", "door", "2"]
    assert_as_from_the_host(on_gpu, results, [jpeg, Image(PIXELS, options=flipped), PIXELS])


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["detect_iter", "stream"])
def test_a_decoder_may_reuse_its_array(on_gpu, upload, method):
    arrays = [np.roll(PIXELS, 9 * step, axis=1) for step in range(12)]

    def frames():
        surface = upload(PIXELS)
        for array in arrays:
            surface[...] = upload(array)
            yield surface

    assert_as_from_the_host(on_gpu, list(getattr(on_gpu, method)(frames(), **EVERY_BOX)), arrays)


@pytest.mark.gpu
def test_it_waits_for_the_stream_that_writes_the_array(on_gpu):
    torch = pytest.importorskip("torch")
    source = torch.from_numpy(PIXELS).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        target = torch.zeros_like(source)
        torch.cuda._sleep(500_000_000)
        target.copy_(source)
        results = on_gpu.detect(target, **EVERY_BOX)
    assert_as_from_the_host(on_gpu, results, PIXELS)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [list, iter])
def test_it_waits_for_every_array_of_many(on_gpu, form):
    import cupy

    spin = "for (long long start = clock64(); clock64() - start < 50000000;); y = x;"
    late_copy = cupy.ElementwiseKernel("uint8 x", "uint8 y", spin)
    arrays = [np.roll(PIXELS, 9 * step, axis=1) for step in range(3)]
    pairs = [(cupy.asarray(array), cupy.zeros_like(cupy.asarray(array))) for array in arrays]
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True):
        results = on_gpu.detect(form(late_copy(*pair) for pair in pairs), **EVERY_BOX)
    assert_as_from_the_host(on_gpu, results, arrays)


@pytest.mark.gpu
def test_later_arrays_of_a_list_keep_their_ids_options_and_faults(on_gpu, upload):
    array, flipped = upload(PIXELS), Options(flip_vertical=True)
    given = [array, Image(array, "door", flipped), array, Image(array, "", Options(min_score=2))]
    *results, bad, flat = on_gpu.detect([*given, upload(PIXELS[..., 0])], **EVERY_BOX)
    assert [result.id for result in results] == ["0", "door", "2"]
    assert_as_from_the_host(on_gpu, results, [PIXELS, Image(PIXELS, options=flipped), PIXELS])
    assert "min_score is 2" in bad.error.message
    assert "(height, width, 3)" in flat.error.message


@pytest.mark.gpu
def test_what_is_no_image_fails_alone(on_gpu, upload):
    wrong = [PIXELS.astype("float32"), PIXELS.transpose(2, 0, 1), PIXELS[:0], PIXELS[0, 0]]
    *failed, good = on_gpu.detect([*map(upload, wrong), upload(PIXELS)])
    assert all("(height, width, 3)" in result.error.message for result in failed)
    assert good.detections


class Foreign:
    """An array of some library, on the device that DLPack numbers `kind`."""

    def __init__(self, kind):
        self.__dlpack_device__ = lambda: (kind, 0)

    def __dlpack__(self, **_):
        raise BufferError("it requires a gradient")


def test_an_array_that_cannot_be_used_fails_alone(detector):
    on_cuda, on_metal, good = detector.detect([Foreign(2), Foreign(8), PIXELS])
    assert on_cuda.error.code == on_metal.error.code == "invalid_argument"
    assert good.detections
