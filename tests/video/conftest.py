import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from ssdserve import Detector
from ssdserve.models.bundle.store import save_bundle
from ssdserve.models.importers import ImportSettings, import_model
from tests.models.importers.harness import imported
from tests.scripts.commands.conftest import run  # noqa: F401
from tests.support.material import shared
from tests.video import clips
from tests.video.live import MjpegCamera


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


@pytest.fixture(scope="session")
def coco_model(tmp_path_factory):
    source, out = shared("models/ssd_mobilenet_v1_coco"), tmp_path_factory.mktemp("coco") / "ssd"
    settings = ImportSettings(labels=source / "labelmap.txt")
    save_bundle(import_model(source / "detect.tflite", settings), out)
    return out


@pytest.fixture(scope="session")
def coco(coco_model):
    with Detector(coco_model, use_gpu="no") as detector:
        yield detector


@pytest.fixture(scope="session")
def yolox_model(tmp_path_factory):
    out = tmp_path_factory.mktemp("yolox") / "yolox_nano"
    flags = "--labels", "coco", "--no-check", "--precision", "fp16"
    imported(shared("models/more/yolox_nano/yolox_nano.onnx"), out, *flags)
    return out


@pytest.fixture(scope="session")
def vtest():
    """PETS 2009's S2.L1: 19 people in a square, at 10 frames a second."""
    path = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")
    if not path.exists():
        pytest.skip("needs vtest.avi of Debian's opencv-doc")
    return path


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def mjpeg(stack):
    still = clips.jpeg(clips.patches())
    return lambda picture=lambda _: still: stack.enter_context(closing(MjpegCamera(picture)))
