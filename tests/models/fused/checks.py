import numpy as np

from ssdserve.models.engines.choice import run_from_host
from ssdserve.models.engines.cpu import CpuRunner
from ssdserve.models.quantisation.quantise import quantise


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


def assert_same_bits(runner, images, counts, stream):
    together = run_from_host(runner, images, stream)
    for count in counts:
        for whole, last in zip(
            together, run_from_host(runner, images[-count:], stream), strict=True
        ):
            np.testing.assert_array_equal(whole[-count:], last)


def in_int8(bundle, images=None):
    """The bundle with all that can be in int8, and a float bundle that simulates that."""
    result = quantise(bundle, noise(bundle, 2) if images is None else images, every_layer=True)
    return result.bundle, result.simulated


def error(found, expected):
    """Between two pairs of boxes and scores, as a share of the second's size."""
    found, expected = (np.concatenate([e.ravel() for e in each]) for each in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
