"""`decode` and `decode_cpu`, against Pillow and torchvision."""

import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ssdserve import preprocess
from ssdserve.errors import ErrorCode
from ssdserve.limits import Limits
from ssdserve.preprocess import DecodeError, decode_cpu
from tests.support.image_files import picture, saved, turned_jpeg

MEAN, STD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
PLAIN = saved(picture(61, 40))
MIXED = [
    PLAIN,
    saved(picture(33, 50, 1), "PNG"),
    saved(picture(70, 41, 2), progressive=True),
    turned_jpeg(picture(48, 35, 3), 6),
    saved(picture(40, 30, 4).convert("L")),
    saved(picture(30, 40, 5).convert("CMYK")),
    saved(picture(20, 20, 6), progressive=True)[:-2] + b"surplus\xff\xd9",  # the kernels flag it
    saved(picture(50, 31, 7), "WEBP"),
]


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def on_gpu(*arguments, **settings):
    results = preprocess.decode(*arguments, **settings)
    if isinstance(results, list):
        return [None if image is None else image.get() for image in results]
    return results.get()


@pytest.fixture(params=[decode_cpu, pytest.param(on_gpu, marks=pytest.mark.kernels)])
def decode(request):
    return request.param


def test_any_mix_of_formats_and_orientations_gives_pillows_pixels(decode, tmp_path):
    files = MIXED + [turned_jpeg(picture(37, 22), orientation) for orientation in range(1, 9)]
    (tmp_path / "a.jpg").write_bytes(PLAIN)
    others = [tmp_path / "a.jpg", str(tmp_path / "a.jpg"), bytearray(PLAIN), io.BytesIO(PLAIN)]
    for image, data in zip(decode(files + others), files + [PLAIN] * 4, strict=True):
        np.testing.assert_array_equal(image, np.asarray(upright(data)), strict=True)
    assert len(decode(PLAIN)) == 1
    assert decode([]) == []
    assert decode([], 8).shape == (0, 8, 8, 3)


def test_a_batch_is_cropped_resized_and_normalised(decode):
    crops = np.array([(0.1 * (i % 3), 0.2, 0.9, 1 - 0.05 * i) for i in range(len(MIXED))])
    batch = decode(MIXED, (12, 17), crop=crops, mean=MEAN, std=STD, layout="chw", dtype="float16")
    assert (batch.shape, batch.dtype) == ((len(MIXED), 3, 12, 17), np.float16)
    for got, data, crop in zip(batch, MIXED, crops, strict=True):
        image = upright(data)
        part = np.asarray(image.crop(tuple(crop * (image.size * 2))), np.float32)
        expected = (cv2.resize(part, (17, 12)) - MEAN) / STD
        np.testing.assert_allclose(got.transpose(1, 2, 0), expected, atol=2e-3)


@pytest.mark.parametrize("antialias", [False, True])
def test_the_shorter_side_is_torchvisions_resize_and_centre_crop(decode, antialias):
    functional = pytest.importorskip("torchvision.transforms.functional")
    batch = decode(MIXED, (14, 17), shorter_side=19, antialias=antialias)
    assert batch.dtype == np.uint8
    for got, data in zip(batch, MIXED, strict=True):
        levels = functional.pil_to_tensor(upright(data)).float()
        cut = functional.center_crop(functional.resize(levels, 19, antialias=antialias), (14, 17))
        np.testing.assert_allclose(got, cut.permute(1, 2, 0), atol=0.51)


@pytest.mark.parametrize(("size", "shorter_side"), [((60000, 1), 256), ((9, 8), 2100)])
def test_a_resize_of_very_many_pixels_keeps_its_levels(decode, size, shorter_side):
    white = saved(Image.new("L", size, 255), "PNG")
    assert (decode([white], 4, shorter_side=shorter_side) == 255).all()


def test_a_bad_file_is_reported_by_index_and_cause(decode, tmp_path):
    files = [PLAIN, PLAIN[:-200] + b"\xff\xd9", b"text", tmp_path / "absent.jpg", MIXED[2]]
    with pytest.raises(DecodeError, match=r"files\[1\]: the JPEG is truncated") as caught:
        decode(files)
    assert pickle.loads(pickle.dumps(caught.value)).index == 1

    errors = []
    images = decode(files, on_error=errors.append)
    assert [image is None for image in images] == [False, True, True, True, False]
    codes = ErrorCode.TRUNCATED_IMAGE, ErrorCode.NOT_AN_IMAGE, ErrorCode.UNREADABLE_FILE
    assert [(error.index, error.code) for error in errors] == list(enumerate(codes, 1))
    assert "absent.jpg" in errors[2].message

    batch = decode(files, 8, mean=128, on_error=errors.append)
    assert not batch[1:4].any()
    np.testing.assert_array_equal(batch[::4], decode(files[::4], 8, mean=128))
    assert decode(files[:2], allow_partial=True)[1].shape == (40, 61, 3)


def test_the_limit_on_a_files_size_holds_for_bytes_too(decode):
    with pytest.raises(DecodeError, match="larger than the limit"):
        decode([PLAIN + bytes(Limits().max_image_bytes)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean": MEAN}, "mean needs a size"),
        ({"size": (8, 0)}, "each side of size"),
        ({"size": 8, "shorter_side": 7}, "shorter_side must be"),
        ({"size": 8, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}, "by 255"),
        ({"size": 8, "mean": MEAN, "dtype": "uint8"}, "dtype must be"),
        ({"size": 8, "crop": (0, 0, 32, 32)}, "crop is in 0 to 1"),
        ({"size": 8, "crop": [(0, 0, 1, 1)] * 2}, "each of the 1 files"),
        ({"size": 8, "layout": "NCHW"}, "layout must be"),
        ({"on_error": "skip"}, "on_error must be"),
    ],
)
def test_bad_arguments_name_themselves(decode, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decode([PLAIN], **settings)


@pytest.mark.kernels
def test_many_files_go_in_rounds_and_parts(monkeypatch):
    from ssdserve.preprocess.decoding import gpu

    monkeypatch.setattr(gpu, "_ROUND_FILES", 80)
    images = [picture(8 + i % 7, 8, i).convert("L") for i in range(90)]
    files = [saved(image, progressive=i % 9 == 4) for i, image in enumerate(images)]
    np.testing.assert_allclose(on_gpu(files, 5, std=1), decode_cpu(files, 5, std=1), atol=1e-3)


@pytest.mark.parametrize("without_cupy", [False, True])
def test_without_a_gpu_the_operators_name_their_twins(without_cupy, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = f"""if True:
        import sys
        if {without_cupy}:
            sys.modules["cupy"] = None
        from ssdserve import SetupError
        from ssdserve.preprocess import decode, flip, gaussian_blur, resize
        for operator, arguments in (decode, ()), (flip, ()), (gaussian_blur, (1,)), (resize, (8,)):
            try:
                operator([], *arguments)
            except SetupError as error:
                print(error)"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    for name, line in zip(["decode", "flip", "gaussian_blur", "resize"], lines, strict=True):
        assert f"{name} needs an NVIDIA GPU" in line
        assert f"{name}_cpu" in line


@pytest.mark.kernels
def test_a_forked_process_is_told_why_it_has_no_gpu(kernel_environment):
    script = """if True:
        import os
        from ssdserve import SetupError
        from ssdserve.preprocess import decode
        decode([])
        if os.fork():
            os.wait()
        else:
            try:
                decode([])
            except SetupError as error:
                print(error)"""
    said = subprocess.check_output([sys.executable, "-c", script], env=kernel_environment)
    assert b"forked" in said


@pytest.mark.gpu
def test_torch_takes_the_results_without_a_copy():
    torch = pytest.importorskip("torch")
    batch = preprocess.decode(MIXED, 16, mean=MEAN, layout="chw", stream=torch.cuda.Stream())
    for array in batch, *preprocess.decode(MIXED)[:2]:
        tensor = torch.from_dlpack(array)
        assert tensor.data_ptr() == array.data.ptr
        np.testing.assert_array_equal(tensor.cpu(), array.get())


@pytest.mark.gpu
def test_threads_decode_side_by_side():
    large = [turned_jpeg(picture(300, 200).resize((2600, 1700)), 8), *MIXED * 12]
    expected = decode_cpu(large)
    with ThreadPoolExecutor(4) as threads:
        for images in threads.map(on_gpu, [large] * 12):
            assert all(map(np.array_equal, images, expected))
