import os

import pytest

from ssdserve import Detector
from tests.scripts.commands.conftest import run  # noqa: F401


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """FFmpeg would send requests for loopback to one."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def cpu(tiny_model):
    with Detector(tiny_model, use_gpu="no") as detector:
        yield detector


@pytest.fixture(scope="session")
def gpu(tiny_model):
    with Detector(tiny_model, use_gpu="yes") as detector:
        yield detector


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def detector(request):
    return request.getfixturevalue(request.param)
