"""Damaged files in batches with good ones: the kernels flag them or give Pillow's pixels."""

import random

import numpy as np
import pytest

from ssdserve.errors import DetectError
from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.header import RECORDS, parse_header
from ssdserve.preprocess.pillow.decode import decode_on_host
from tests.preprocess.jpeg.harness import kernel_pixels
from tests.preprocess.jpeg.mutation import mutated, originals, progressive_originals
from tests.support.image_files import picture, pillow_pixels, saved
from tests.support.material import shared

pytestmark = pytest.mark.kernels

LIMITS = Limits(max_pixels=300_000)  # a damaged size can ask for gigabytes


def mutants_that_reach_the_kernels(rng, good):
    while True:
        data = mutated(rng, rng.choice(good))
        try:
            if data not in good and parse_header(data, LIMITS, RECORDS):
                yield data
        except DetectError:
            continue


def fuzz(seed, batches, count, good):
    """The workspace holds other random bytes for each batch, so a pixel that no kernel wrote
    cannot equal Pillow's."""
    rng = random.Random(seed)
    expected = {data: pillow_pixels(data) for data in good}
    mutants = mutants_that_reach_the_kernels(rng, good)
    unflagged = 0
    for batch in range(batches):
        files = [next(mutants) for _ in range(count)] + good * (count // 100)
        rng.shuffle(files)
        results = kernel_pixels(files, dirt=rng.randbytes(4099))
        for index, (data, pixels) in enumerate(zip(files, results, strict=True)):
            where = f"seed {seed}, batch {batch}, file {index}"
            if data in expected:
                assert np.array_equal(pixels, expected[data]), where
            elif pixels is not None:
                unflagged += 1
                on_host = decode_on_host(data, LIMITS, allow_partial=False)
                assert np.array_equal(pixels, on_host.pixels), where
    total = batches * count
    print(f"{total} mutants, of which {unflagged} were not flagged and equal Pillow")
    assert total / 20 < unflagged < total * 0.9


both_kinds = pytest.mark.parametrize(
    "kind", [originals, progressive_originals], ids=["sequential", "progressive"]
)


@both_kinds
def test_a_sample_of_mutants(kind):
    fuzz("sample", 2, 250, kind())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
@both_kinds
def test_25_000_mutants(kind, seed):
    fuzz(seed, 25, 1000, kind())


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("restarts", [0, 5])
def test_data_missing_before_the_end_marker_is_flagged(progressive, restarts):
    whole = saved(picture(64, 48), progressive=progressive, restart_marker_blocks=restarts)
    start = whole.index(b"\xff\xda")
    ends = [*range(start, len(whole) - 12, 17), *range(len(whole) - 12, len(whole) - 2)]
    assert kernel_pixels([whole[:end] + b"\xff\xd9" for end in ends]) == [None] * len(ends)


def test_a_cameras_short_frame_and_lost_packet_are_flagged():
    names = "cut_with_end_marker.jpg", "lost_packet.jpg"
    assert kernel_pixels([shared(f"odd-files/{name}").read_bytes() for name in names]) == [None] * 2
