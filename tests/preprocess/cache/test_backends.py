"""Several passes over a shuffled set give the same bits with the cache off, on, and thrashing."""

import random
from collections import deque
from unittest.mock import patch

import numpy as np
import pytest

from ssdserve.gpu.device import acquire
from ssdserve.limits import MIB, Limits
from ssdserve.models.multibox.descriptors import DETECTION
from ssdserve.options import Options
from ssdserve.preprocess.cache.index import CacheSettings
from ssdserve.server.frontend import intake
from ssdserve.server.frontend.intake import Intake
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.job import FLAGGED
from ssdserve.server.ipc.pool_state import served_models
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.warm_up import batch_of, job_of
from ssdserve.server.worker.open import open_backend
from tests.support.image_files import picture, pillow_pixels, saved
from tests.support.tiny_model import tiny_bundle

PASSES, BATCH = 3, 4
DIGEST = intake._digest
FILES = [
    saved(
        picture(60 + 7 * n, 90 - 5 * n, seed=n).convert("RGB" if n % 5 else "L"), subsampling=n % 3
    )
    for n in range(11)
]
CUT_SHORT = FILES[1][:-300]
BACK_ENDS = ["no", pytest.param("yes", marks=pytest.mark.kernels)]


class Pipeline:
    """A back end with as many batches in flight as a worker would keep."""

    def __init__(self, use_gpu, cache):
        settings = PipelineSettings(
            engine="fused", max_batch=BATCH, gpu_pool_bytes=64 * MIB, cache=cache
        )
        bundles = [tiny_bundle(), tiny_bundle("other", seed=1)]
        self.recorder = MetricsRecorder()
        self.backend = open_backend(acquire(use_gpu), bundles, settings, self.recorder)
        self.intake, self.digest = Intake(settings), None
        models = served_models(bundles, self.backend.engines)
        self.planners = [Planner(model, Limits()) for model in models]

    def launch(self, files, model):
        planner = self.planners[model]
        plan = planner.plan(Options(min_score=0.05))
        with patch.object(intake, "_digest", lambda file: self.digest or DIGEST(file)):
            batch = batch_of(job_of(list(files), planner, plan, self.intake))
        return batch, self.backend.launch(batch)

    def answers(self, batches):
        """Each image's rows as bytes, or None if it was flagged. The models take turns."""
        flights, found = deque(), []
        for number, files in enumerate([*batches, None]):
            if files:
                flights.append(self.launch(files, number % 2))
            while len(flights) >= (2 if files else 1):
                answers = flights.popleft()[1].finish()
                found += [
                    None if count == FLAGGED else rows[: count * DETECTION.size].tobytes()
                    for count, rows in zip(answers.counts, answers.rows, strict=True)
                ]
        return found

    def hits(self):
        return self.recorder.drain().counts["decodes", "cache"]


def shuffled_batches():
    chooser, files = random.Random(0), [*FILES, CUT_SHORT]
    order = [file for _ in range(PASSES) for file in chooser.sample(files, len(files))]
    return [order[first : first + BATCH] for first in range(0, len(order), BATCH)]


@pytest.fixture(scope="module", params=BACK_ENDS)
def uncached(request):
    pipeline = Pipeline(request.param, CacheSettings())
    found = pipeline.answers(shuffled_batches())
    assert pipeline.hits() == 0
    assert found.count(None) == PASSES and all(rows != b"" for rows in found)
    return request.param, found


@pytest.mark.parametrize(
    ("cache", "least_hits"),
    [
        (CacheSettings(MIB), len(FILES) * (PASSES - 1) - BATCH),
        (CacheSettings(MIB, batch_copy=False), len(FILES) * (PASSES - 1) - BATCH),
        (CacheSettings(120_000), 1),
        (CacheSettings(120_000, policy="largest", batch_copy=False), 1),
        (CacheSettings(120_000, policy="threshold"), 1),
    ],
    ids=["batch copy", "one copy each", "small lru", "small largest", "small threshold"],
)
def test_boxes_are_bit_identical(uncached, cache, least_hits):
    use_gpu, expected = uncached
    pipeline = Pipeline(use_gpu, cache)
    assert pipeline.answers(shuffled_batches()) == expected
    assert pipeline.hits() >= least_hits
    pipeline.backend.take_readings()
    assert 0 < pipeline.recorder.drain().gauges["cache_bytes",] <= cache.size_bytes


@pytest.mark.kernels
@pytest.mark.parametrize(
    "cache", [CacheSettings(), CacheSettings(120_000), CacheSettings(120_000, batch_copy=False)]
)
def test_images_are_bit_identical(cache):
    import cupy

    from ssdserve.preprocess.network_input.rgb import to_rgb

    pipeline = Pipeline("yes", cache)
    for files in shuffled_batches():
        _batch, flight = pipeline.launch(files, 0)
        flight.finish()
        workspace, stream = flight.lane.workspace, cupy.cuda.Stream()
        pictures = to_rgb(flight.decoding.pictures, workspace, stream)
        for file, each in zip(files, pictures, strict=True):
            if file is not CUT_SHORT:
                height, width, pitch = (
                    int(each["height"]),
                    int(each["width"]),
                    int(each["pitch"][0]),
                )
                rows = workspace.download(
                    int(each["plane"][0]), height * pitch, np.dtype("u1"), stream
                )
                stream.synchronize()
                pixels = rows.reshape(height, pitch)[:, : 3 * width].reshape(height, width, 3)
                np.testing.assert_array_equal(pixels, pillow_pixels(file))
    assert (pipeline.hits() > 0) == (cache.size_bytes > 0)


@pytest.mark.parametrize("use_gpu", BACK_ENDS)
@pytest.mark.parametrize("place", [30, -3], ids=["quantiser", "last bytes"])
def test_another_file_with_the_same_digest_and_size_never_gets_the_cached_pixels(use_gpu, place):
    first, other = FILES[1], bytearray(FILES[1])
    other[place] ^= 0x10
    pipeline = Pipeline(use_gpu, CacheSettings(MIB))
    pipeline.digest = 7
    assert pipeline.answers([[first]]) == pipeline.answers([[first]])
    assert pipeline.hits() == 1
    (answer,) = pipeline.answers([[bytes(other)]])
    assert pipeline.hits() == 0
    assert answer in (None, *Pipeline(use_gpu, CacheSettings()).answers([[bytes(other)]]))


@pytest.mark.kernels
def test_a_copy_that_finds_no_memory_pins_no_entry(monkeypatch):
    from ssdserve.preprocess.cache.gpu import DeviceCache

    def fail(*_):
        raise MemoryError

    pipeline = Pipeline("yes", CacheSettings(MIB))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(DeviceCache, "_copy", fail)
        pipeline.answers([FILES[:3]])
    pipeline.backend.take_readings()
    assert pipeline.recorder.drain().gauges["cache_bytes",] == 0
    assert pipeline.answers([FILES[:3]]) == pipeline.answers([FILES[:3]])
    assert pipeline.hits() == 3
