"""Decides where kernels run, and holds the fixtures that several folders share."""

import ctypes
import os

import pytest

from tests import emulator


def _has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


HAS_GPU = _has_gpu()


def pytest_configure():
    if HAS_GPU:
        return
    if os.environ.get("SSDSERVE_TEST_REQUIRE_GPU") == "1":
        raise pytest.UsageError("SSDSERVE_TEST_REQUIRE_GPU=1, but CUDA finds no GPU")
    emulator.install()


def pytest_collection_modifyitems(items):
    if HAS_GPU:
        return
    obstacle = emulator.obstacle()
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
        elif obstacle and item.get_closest_marker("kernels"):
            item.add_marker(pytest.mark.skip(reason=f"no GPU, and {obstacle}"))


@pytest.fixture(scope="session")
def kernel_environment():
    """The environment for a child process that runs kernels, on the GPU or in the emulator."""
    return dict(os.environ) if HAS_GPU else emulator.environment()
