import numpy as np
import pytest

from ssdserve import preprocess


class Operators:
    """One back end's operators, from NumPy arrays to NumPy arrays."""

    def __init__(self, on_gpu):
        self.on_gpu = on_gpu

    def __getattr__(self, name):
        if not self.on_gpu:
            return getattr(preprocess, f"{name}_cpu")
        import cupy

        def call(images, *args, **settings):
            results = getattr(preprocess, name)(_map(cupy.asarray, images), *args, **settings)
            return _map(cupy.asnumpy, results)

        return call


def _map(function, images):
    return [function(image) for image in images] if isinstance(images, list) else function(images)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.kernels)])
def operators(request):
    return Operators(request.param == "gpu")


@pytest.fixture
def noise():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.integers(0, 256, shape, np.uint8)
