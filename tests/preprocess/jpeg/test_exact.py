"""Valid files take the kernels and give Pillow's pixels."""

import csv
import io
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ssdserve.errors import DetectError
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow.decode import decode_on_host
from tests.conftest import HAS_GPU
from tests.preprocess.jpeg.harness import assert_exact, kernel_pixels, without_huffman_tables
from tests.preprocess.jpeg.writer import written
from tests.support.image_files import picture, pillow_pixels, saved, segment, with_segments
from tests.support.material import photos, shared

pytestmark = pytest.mark.kernels

ONE = (1, 1)
SAMPLINGS = {
    "grey": [ONE],
    "grey declared 2x2": [(2, 2)],
    "4:4:4": [ONE, ONE, ONE],
    "4:2:2": [(2, 1), ONE, ONE],
    "4:2:0": [(2, 2), ONE, ONE],
    "4:4:0": [(1, 2), ONE, ONE],
    "4:1:1": [(4, 1), ONE, ONE],
    "4:1:0": [(4, 2), ONE, ONE],
    "thirds": [(3, 1), ONE, ONE],
    "4:2:2 in tall MCUs": [(2, 2), (1, 2), (1, 2)],
    "unlike chroma": [(2, 2), (2, 1), (1, 2)],
    "halved luma": [ONE, (2, 2), (2, 2)],
}
UNFINISHED = ("partial_progressive.jpg", "progressive-missing-ac.jpg", "progressive-missing-dc.jpg")
SIZES = [(1, 1), (2, 3), (4, 4), (5, 2), (8, 8), (15, 17), (16, 16), (33, 31), (67, 45), (130, 9)]


def test_the_public_test_files():
    with shared("jpeg/manifest.tsv").open() as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    ours, others = {}, {}
    for row in rows:
        huffman = row["process"] in ("baseline", "extended", "progressive")
        taken = huffman and row["components"] in "13" and Path(row["path"]).name not in UNFINISHED
        group = ours if taken and row["pillow_decodes"] == "yes" else others
        group[row["path"]] = shared(f"jpeg/{row['path']}").read_bytes()
    assert len(ours) > 140
    assert_exact(ours)

    assert all(pixels is None for pixels in kernel_pixels(list(others.values())))
    del others["pillow/truncated_jpeg.jpg"]  # whole but for half its end marker
    for data in others.values():
        try:
            expected = pillow_pixels(data)
        except OSError:
            with pytest.raises(DetectError, match="JPEG"):
                decode_on_host(data, Limits(), allow_partial=False)
        else:
            assert np.array_equal(decode_on_host(data, Limits(), True).pixels, expected)
    print(f"{len(ours)} files took the kernels, {len(others)} did not")


@pytest.mark.parametrize("subsampling", [None, "4:2:0", "4:2:2"], ids=str)
def test_photos(subsampling):
    files = {path.name: path.read_bytes() for path in photos(None if HAS_GPU else 4)}
    if subsampling:
        for name, data in files.items():
            photo = Image.open(io.BytesIO(data)).convert("RGB")
            files[name] = saved(photo, quality=90, subsampling=subsampling)
    assert_exact(files)
    print(f"{len(files)} photos checked")


def test_every_sampling_at_sizes_around_the_mcu():
    assert_exact(
        {
            (name, size): written(f"{name}{size}", size, factors)
            for name, factors in SAMPLINGS.items()
            for size in SIZES
        }
    )


def test_scans_restarts_fill_bytes_and_odd_tables():
    rng = random.Random(1)
    files = {}
    for seed in range(400 if HAS_GPU else 60):
        factors = rng.choice(list(SAMPLINGS.values()))
        splits = [None, None, [[0], [1], [2]], [[2], [0], [1]], [[0], [1, 2]], [[0, 2], [1]]]
        files[seed] = written(
            seed,
            (rng.randint(1, 200), rng.randint(1, 120)),
            factors,
            scans=rng.choice(splits) if len(factors) > 1 else None,
            restart=rng.choice([0, 0, 1, 2, 7, 50]),
            density=rng.choice([0, 0.02, 0.2, 0.6, 1]),
            fill=rng.choice([0, 0, 1, 40]),
        )
    assert_exact(files)


def test_what_pillow_writes():
    image = picture(333, 222)
    noise = Image.frombytes("RGB", (160, 120), random.Random(0).randbytes(57600))
    settings = [
        {"quality": 1},
        {"quality": 100, "subsampling": "4:4:4"},
        {"quality": 100, "optimize": True},
        {"restart_marker_blocks": 1},
        {"restart_marker_rows": 1, "subsampling": "4:2:2"},
        {"keep_rgb": True},
        {"keep_rgb": True, "optimize": True},
    ]
    sources = {
        "picture": image,
        "noise": noise,
        "black and white": noise.convert("1").convert("RGB"),
    }
    files = {f"{name} {s}": saved(each, **s) for name, each in sources.items() for s in settings}
    assert_exact(files | {"grey": saved(image.convert("L"))})


@pytest.mark.parametrize("sampling", ["411", "440"])
def test_what_opencv_writes(sampling):
    cv2 = pytest.importorskip("cv2")
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    _, data = cv2.imencode(
        ".jpg", np.asarray(picture(203, 101)), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor]
    )
    assert_exact({sampling: data.tobytes()})


def test_what_surrounds_the_picture_changes_nothing():
    plain, other = saved(picture()), saved(picture(40, 24, seed=1))
    assert_exact(
        {
            "Motion-JPEG": without_huffman_tables(plain),
            "thumbnail": with_segments(plain, segment(0xE1, b"Exif\0\0" + other)),
            "metadata": with_segments(plain, *[segment(0xE2, b"\xff\xd9" * 30000)] * 20),
            "junk between segments": plain.replace(b"\xff\xdb", b"junk\xff\x00\xff\xff\xdb"),
            "a second picture": plain + other,
            "a long tail": plain + b"\xff\xd0\xff\x00" * 20000,
        }
    )


def test_the_longest_sides():
    sizes = [(65500, 3), (3, 65500)]
    assert_exact({size: saved(picture(300, 300).resize(size)) for size in sizes})


@pytest.mark.parametrize("count", [1, 2, 4, 5])
def test_small_batches_which_are_described_another_way(count):
    for factors in ([ONE], SAMPLINGS["4:2:0"]):
        scans = [[component] for component in range(len(factors))]
        assert_exact({n: written(n, (99, 70 + n), factors, scans, restart=9) for n in range(count)})


def test_a_batch_of_very_many():
    assert_exact(
        {seed: saved(picture(8 + seed % 9, 8, seed)) for seed in range(1000 if HAS_GPU else 100)}
    )


@pytest.mark.gpu
def test_108_megapixels():
    assert_exact({"phone": saved(picture(1200, 900).resize((12000, 9000)), quality=95)})
