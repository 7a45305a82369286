"""Decides where kernels run, and holds the fixtures that several folders share."""

import ctypes
import os
import re
import signal

import pytest

from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.local_server import local_server
from tests import emulator
from tests.support.tiny_model import tiny_bundle

# No library that a test starts may report usage, or ask a cloud's metadata address.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    NO_GCE_CHECK="true",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    YOLO_OFFLINE="1",
)


def _has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


HAS_GPU = _has_gpu()
# In parallel runs a file's tests stay together, and those that load a server take turns.
UNDER_LOAD = re.compile(r"loadtest|test_(soak|backlog|uploads|limits|connections|reload|ray)")


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if HAS_GPU:
        return
    if os.environ.get("SSDSERVE_TEST_REQUIRE_GPU") == "1":
        raise pytest.UsageError("SSDSERVE_TEST_REQUIRE_GPU=1, but CUDA finds no GPU")
    emulator.install()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("load" if UNDER_LOAD.search(file) else file))
    if HAS_GPU:
        return
    obstacle = emulator.obstacle()
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
        elif item.get_closest_marker("long") and os.environ.get("SSDSERVE_TEST_LONG") != "1":
            item.add_marker(pytest.mark.skip(reason="needs a GPU or SSDSERVE_TEST_LONG=1"))
        elif obstacle and item.get_closest_marker("kernels"):
            item.add_marker(pytest.mark.skip(reason=f"no GPU, and {obstacle}"))


@pytest.fixture(scope="session")
def kernel_environment():
    """The environment for a child process that runs kernels, on the GPU or in the emulator."""
    return dict(os.environ) if HAS_GPU else emulator.environment()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a generated bundle named "tiny"."""
    path = tmp_path_factory.mktemp("models") / "tiny"
    save_bundle(tiny_bundle(), path)
    return path


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """The address of a CPU server of `tiny_model`, which tests share and must leave running."""
    with local_server("--model", tiny_model, "--use-gpu", "no", "--workers", "1") as server:
        yield server.address
