"""Valid progressive files take the kernels and give Pillow's pixels; unfinished ones do not."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.header import RECORDS, parse_header
from ssdserve.preprocess.jpeg.progressive_record import MAX_SCAN_BYTES
from tests.conftest import HAS_GPU
from tests.preprocess.jpeg.harness import assert_exact, kernel_pixels
from tests.preprocess.jpeg.progressive_writer import written_progressive
from tests.preprocess.jpeg.test_exact import SAMPLINGS, SIZES
from tests.support.image_files import picture, saved, segment
from tests.support.material import photos

pytestmark = pytest.mark.kernels

PLAIN = saved(picture(), progressive=True)
SCANS = [found.start() for found in re.finditer(b"\xff\xda", PLAIN)]


@pytest.mark.parametrize("script", ["libjpeg", "libjpeg with restarts", "mozjpeg"])
def test_photos(script):
    def encoded(path):
        if script == "mozjpeg":  # it picks a script for each photo
            return mozjpeg.optimize(path.read_bytes())
        rows = int("restarts" in script)
        with Image.open(path) as photo:
            return saved(photo, progressive=True, quality=90, restart_marker_rows=rows)

    if script == "mozjpeg":
        mozjpeg = pytest.importorskip("mozjpeg_lossless_optimization")
    paths = photos(None if HAS_GPU else 2)
    with ThreadPoolExecutor() as pool:
        files = dict(zip(paths, pool.map(encoded, paths), strict=True))
    assert all(b"\xff\xc2" in data for data in files.values())
    assert_exact(files)
    print(f"{len(files)} photos checked")


def test_random_scripts_samplings_restarts_and_tables():
    rng = random.Random(1)
    samplings = list(SAMPLINGS.values())
    files = {}
    for seed in range(150 if HAS_GPU else 36):
        files[seed] = written_progressive(
            seed,
            rng.choice([rng.choice(SIZES), (rng.randint(1, 150), rng.randint(1, 100))]),
            samplings[seed % len(samplings)],
            restarts=rng.choice([[0], [0], [1], [0, 2, 7, 50]]),
            density=rng.choice([0, 0.003, 0.03, 0.2, 0.6]),
            fill=rng.choice([0, 0, 1, 40]),
        )
    assert_exact(files)


def test_what_pillow_writes():
    noise = Image.frombytes("RGB", (96, 72), random.Random(0).randbytes(20736))
    settings = [
        {"quality": 1},
        {"quality": 100, "subsampling": "4:4:4"},
        {"restart_marker_blocks": 1, "subsampling": "4:2:2"},
        {"keep_rgb": True},
    ]
    sources = {"picture": picture(133, 90), "noise": noise}
    assert_exact(
        {
            f"{name} {setting}": saved(image, progressive=True, **setting)
            for name, image in sources.items()
            for setting in settings
        }
    )


def test_runs_of_the_most_blocks():
    assert_exact({"flat": saved(Image.new("L", (1600, 1400), 77), progressive=True)})


def test_what_lies_between_the_scans_changes_nothing():
    def before_last_scan(extra):
        return PLAIN[: SCANS[-1]] + extra + PLAIN[SCANS[-1] :]

    assert_exact(
        {
            "a quantiser redefined": before_last_scan(segment(0xDB, bytes([0] + [3] * 64))),
            "a comment": before_last_scan(segment(0xFE, b"\xff\xd9")),
            "a second picture": PLAIN + PLAIN,
        }
    )


def test_a_batch_of_very_many():
    count = 1000 if HAS_GPU else 130
    mode = "RGB" if HAS_GPU else "L"
    images = [picture(8 + seed % 9, 8, seed).convert(mode) for seed in range(count)]
    assert_exact({seed: saved(image, progressive=True) for seed, image in enumerate(images)})


def test_unfinished_and_overlong_files_are_left_to_the_host():
    assert len(SCANS) == 10
    unfinished = [PLAIN[:start] + b"\xff\xd9" for start in SCANS]
    overlong = PLAIN[:-2] + bytes(MAX_SCAN_BYTES) + b"\xff\xd9"
    assert kernel_pixels([*unfinished, PLAIN[:-2], overlong]) == [None] * 12
    assert parse_header(PLAIN, Limits(max_jpeg_scans=9), RECORDS) is None
    assert parse_header(PLAIN, Limits(max_jpeg_scans=10), RECORDS)


@pytest.mark.gpu
def test_12_megapixels():
    large = picture(1200, 900).resize((4000, 3000))
    assert_exact({"phone": saved(large, progressive=True, quality=95), "small": PLAIN})
