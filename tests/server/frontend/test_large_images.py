"""The largest photos that people bring, under the default limits and the default GPU memory."""

import numpy as np
import pytest
from PIL import Image

from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.server.rig import GPU, JPEG, running
from tests.support import image_files as files


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def real(request):
    """Emulating a hundred million pixels would take minutes."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("settings", [{}, {"progressive": True}], ids=["baseline", "progressive"])
def test_a_108_megapixel_photo(real, settings):
    # Blocks so large that the network's 48 x 48 samples all fall well inside one.
    small = files.picture(48, 48)
    stored = files.as_stored(small, 6).resize((12000, 9000), Image.Resampling.NEAREST)
    data = files.saved(stored, quality=98, **settings)
    del stored
    data = files.with_segments(data, files.segment(0xE1, files.exif(6)))
    before, result, after = real.client.detect([JPEG, data, JPEG], **EVERY_BOX)
    assert (result.width, result.height) == (9000, 12000)
    assert_same(rows(before.detections), rows(after.detections))
    expected = rows(real.client.detect(small, **EVERY_BOX)[0].detections)
    ours = rows(result.detections) / [1, 1, *[9000 / 48, 12000 / 48] * 2]
    assert_same(ours, expected, pixels=1.5, score=0.04)


@pytest.mark.gpu
def test_a_dense_108_megapixel_photo_with_full_colour_and_tiles(cpu, gpu):
    patch = np.asarray(files.picture(1000, 1000))
    data = files.saved(Image.fromarray(np.tile(patch, (9, 12, 1))), quality=95, subsampling=0)
    assert len(data) > 30_000_000
    ours, theirs = (rig.client.detect(data, **EVERY_BOX)[0] for rig in (gpu, cpu))
    assert_same(rows(ours.detections), rows(theirs.detections), pixels=100, score=0.03)
    assert gpu.client.detect(data, tiles=(8, 8))[0].detections


def test_more_raw_frames_than_the_shared_ring_holds(server):
    small = files.picture(48, 48)
    frame = np.asarray(small.resize((2880, 1920), Image.Resampling.NEAREST))
    (expected,) = server.client.detect(small, **EVERY_BOX)
    for result in server.client.detect([frame] * 6, **EVERY_BOX):
        assert_same(rows(result.detections) / [1, 1, 60, 40, 60, 40], rows(expected.detections))


@pytest.mark.kernels
def test_an_image_that_cannot_fit_the_pool_fails_alone(tmp_path, tiny_model, kernel_environment):
    flags = "--model", tiny_model, *GPU, "--gpu-pool-mib", 64
    with running(tmp_path, *flags, env=kernel_environment) as rig:
        whole_pool = np.zeros((3000, 4000, 3), np.uint8)  # more than either half
        too_much = files.with_frame_header(JPEG, size=(11000, 11000))
        small, large, refused = rig.client.detect([JPEG, whole_pool, too_much])
    assert small.detections
    assert (large.error, large.width) == (None, 4000)
    assert (refused.error.code, "--gpu-pool-mib" in refused.error.message) == ("too_large", True)
