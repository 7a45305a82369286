"""Files as they really come, through a server, on both back ends."""

import random

import numpy as np
import pytest

from ssdserve import RawPixels
from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.server.rig import JPEG, wait_until
from tests.support import image_files as files
from tests.support.material import shared

PICTURE = files.picture()


def damaged_jpegs(count):
    chance = random.Random(0)
    sources = [JPEG, files.saved(PICTURE, restart_marker_blocks=2, subsampling=0)]
    for _ in range(count):
        data = bytearray(chance.choice(sources))
        at = chance.randrange(2, len(data))
        data[at : at + chance.choice((1, 1, 3, len(data)))] = chance.randbytes(1)
        yield bytes(data)


def assert_same_verdicts(cpu, gpu, contents, **options):
    options |= EVERY_BOX
    ours, theirs = gpu.client.detect(contents, **options), cpu.client.detect(contents, **options)
    for one, other in zip(ours, theirs, strict=True):
        if other.error or one.error:
            assert one.to_dict() == other.to_dict()
        else:
            assert (one.width, one.height, one.partial) == (
                other.width,
                other.height,
                other.partial,
            )
            slack = 0.01 * max(one.width, one.height)
            assert_same(rows(one.detections), rows(other.detections), slack, 0.03, at_least=0)
    return sum(result.error is None for result in ours)


def test_awkward_files_give_the_clean_files_boxes(server):
    pairs = files.awkward_files(PICTURE)
    results = server.client.detect([data for data, _ in pairs.values()], **EVERY_BOX)
    for (name, (_, clean)), result in zip(pairs.items(), results, strict=True):
        (expected,) = server.client.detect(files.pillow_pixels(clean), **EVERY_BOX)
        assert (result.error, result.partial) == (None, False), name
        assert_same(rows(result.detections), rows(expected.detections), 0.1, 0.005, at_least=1)


@pytest.mark.parametrize("format", ["AVIF", "HEIF"])
def test_avif_and_heic(server, format):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    data = files.saved(PICTURE, format)
    result, expected = server.client.detect([data, files.pillow_pixels(data)], **EVERY_BOX)
    assert_same(rows(result.detections), rows(expected.detections))


def test_the_name_says_nothing_of_the_format(server, tmp_path):
    (tmp_path / "png.jpg").write_bytes(files.saved(PICTURE, "PNG"))
    (tmp_path / "webp.jpg").write_bytes(files.saved(PICTURE, "WEBP", lossless=True))
    *named, expected = server.client.detect([*tmp_path.iterdir(), PICTURE])
    assert [result.detections for result in named] == [expected.detections] * 2


def test_bad_files_are_named_and_their_neighbours_answered(server):
    bad = files.bad_files(PICTURE)
    mixed = [data for content, _, _ in bad.values() for data in (content, JPEG)]
    results = server.client.detect(mixed, **EVERY_BOX)
    for (name, (_, code, words)), result in zip(bad.items(), results[::2], strict=True):
        assert (result.error.code, words in result.error.message) == (code, True), name
    (expected,) = server.client.detect(JPEG, **EVERY_BOX)
    for result in results[1::2]:
        assert_same(rows(result.detections), rows(expected.detections))


def test_a_cut_file_passes_only_when_allowed_and_says_so(server):
    cut = JPEG[: len(JPEG) * 3 // 4]
    assert server.client.detect(cut)[0].error.code == "truncated_image"
    results = server.client.detect([cut, JPEG, JPEG[:-2]], allow_partial=True, **EVERY_BOX)
    assert [result.partial for result in results] == [True, False, False]
    # libjpeg leaves grey what it has no data for.
    (expected,) = server.client.detect(files.pillow_pixels(cut + b"\xff\xd9"), **EVERY_BOX)
    assert_same(rows(results[0].detections), rows(expected.detections))


def test_a_flagged_image_keeps_its_options_and_orientation(server):
    data = files.turned_jpeg(PICTURE, 6)
    options = {"flip_vertical": True, "regions": {"a": (0, 0.25, 0.75, 1)}, **EVERY_BOX}
    whole, unfinished = server.client.detect([data, data[:-2]], **options)
    assert_same(rows(unfinished.detections), rows(whole.detections))


@pytest.mark.kernels
@pytest.mark.parametrize("allow_partial", [False, True])
def test_cpu_and_gpu_agree_on_damaged_jpegs(cpu, gpu, allow_partial):
    before = gpu.metric("flagged_images_total")
    answered = assert_same_verdicts(cpu, gpu, list(damaged_jpegs(150)), allow_partial=allow_partial)
    assert 50 < answered < 150
    wait_until(lambda: gpu.metric("flagged_images_total") > before + 20)


@pytest.mark.kernels
def test_cpu_and_gpu_agree_on_the_jpeg_suite(cpu, gpu):
    paths = [path for path in sorted(shared("jpeg").rglob("*.jp*g")) if path.stat().st_size < 1e5]
    assert assert_same_verdicts(cpu, gpu, paths) > 100


def test_raw_layouts_give_the_boxes_of_their_rgb(server):
    cv2 = pytest.importorskip("cv2")
    rgb, grey = np.asarray(PICTURE), np.asarray(PICTURE.convert("L"))
    nv12 = np.vstack([grey, grey[::2, ::-1]])
    for format, pixels, meaning in (
        ("bgr", rgb[..., ::-1], rgb),
        ("grey", grey, np.dstack([grey] * 3)),
        ("nv12", nv12, cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)),
    ):
        raw = RawPixels(pixels.tobytes(), *PICTURE.size, format)
        ours, expected = server.client.detect([raw, meaning], **EVERY_BOX)
        assert_same(rows(ours.detections), rows(expected.detections), at_least=1)
