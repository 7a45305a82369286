import numpy as np

from ssdserve.models.engines.choice import run_from_host
from ssdserve.models.engines.cpu import CpuRunner


def noise(bundle, count, seed=0):
    spec = bundle.manifest.input
    return (
        np.random.default_rng(seed)
        .uniform(-1, 1, (count, 3, spec.height, spec.width))
        .astype(np.float32)
    )


def assert_agrees(runner, bundle, images, stream, tolerance=0.005):
    """Every value is as ONNX Runtime's on the CPU, to a share of the largest."""
    expected = CpuRunner(bundle, threads=2).run(images)
    for found, wanted in zip(run_from_host(runner, images, stream), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
