"""Checkpoints of torchvision's two SSDs, served and compared with torchvision."""

import argparse
import os
import subprocess
import sys

import pytest

from ssdserve.models.bundle.store import load_bundle
from tests.models.importers import references
from tests.models.importers.harness import (
    DEVICES,
    assert_same_boxes,
    imported,
    pixels_of,
    refused,
    served_rows,
    serving,
    write_labels,
)
from tests.support import material

torch = pytest.importorskip("torch")
detection = pytest.importorskip("torchvision.models.detection")

from tests.models.importers.seeded_torchvision import CLASSES, seeded_model  # noqa: E402

VGG, LITE = "ssd300_vgg16", "ssdlite320_mobilenet_v3_large"
PHOTOS = {VGG: 5, LITE: 4}


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_labels(tmp_path_factory.mktemp("labels"), "ant", "bee", "cow", "doe")


@pytest.fixture(scope="module")
def lite():
    return detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)


@pytest.fixture(scope="module", params=[pytest.param(VGG, marks=pytest.mark.long), LITE])
def case(request, tmp_path_factory, labels):
    name, folder = request.param, tmp_path_factory.mktemp("torchvision")
    photos = material.photos(PHOTOS[name])
    model = seeded_model(name, [pixels_of(path) for path in photos])
    torch.save(model.state_dict(), folder / "model.pth")
    flags = "--labels", labels, "--num-classes", CLASSES, "--photos", photos[0]
    report = imported(folder / "model.pth", folder / name, *flags)
    expected = list(map(references.torchvision(model), map(pixels_of, photos)))
    return folder / name, report, photos, expected


@pytest.mark.parametrize("use_gpu", DEVICES)
def test_served_boxes_are_torchvisions(case, use_gpu):
    bundle, report, photos, expected = case
    assert "Checked:" in report and "agree with torchvision" in report
    with serving(bundle, use_gpu) as client:
        found = served_rows(client, photos, bundle.name, min_score=0.3)
    assert_same_boxes(expected, found, threshold=0.3, at_least=50)


@pytest.mark.gpu
def test_the_load_keeps_the_engine_and_precision_that_the_import_names(case):
    from cupy.cuda import Stream

    from ssdserve.models.engines.choice import open_runner

    bundle, report, _, _ = case
    assert "fp16 on the GPU" in report and "engine     fused" in report
    assert open_runner(load_bundle(bundle), "auto", Stream(non_blocking=True), 1).engine == "fused"


def test_serving_never_loads_torch(case):
    bundle, _, photos, _ = case
    program = (
        "import sys, ssdserve\n"
        "with ssdserve.Detector(sys.argv[1], use_gpu='no') as detector:\n"
        "    assert detector.detect([sys.argv[2]])[0].detections\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", program, bundle, photos[0]], check=True)


def test_a_training_scripts_checkpoint_with_the_users_own_settings(tmp_path, labels):
    """Nested, prefixed by DistributedDataParallel, and on the backbone ImageNet weights need."""
    with pytest.MonkeyPatch.context() as patch:
        build = detection.ssdlite.mobilenet_v3_large
        patch.setattr(
            detection.ssdlite,
            "mobilenet_v3_large",
            lambda **given: build(**given | {"weights": None}),
        )
        model = detection.ssdlite320_mobilenet_v3_large(num_classes=CLASSES)
    weights = {f"module.{name}": value for name, value in model.state_dict().items()}
    torch.save({"model": weights, "epoch": 3, "args": argparse.Namespace(lr=0.1)}, tmp_path / "m")
    flags = "--mean", "120,110,100", "--std", "60", "--size", "256x192", "--no-check"
    flags += "--precision", "fp16"
    imported(tmp_path / "m", tmp_path / "out", "--labels", labels, *flags)
    bundle = load_bundle(tmp_path / "out")
    spec = bundle.manifest.input
    assert (spec.width, spec.height, spec.mean, spec.std) == (256, 192, (120, 110, 100), (60,) * 3)
    assert len(bundle.anchors) == 6 * (16 * 12 + 8 * 6 + 4 * 3 + 2 * 2 + 1 + 1)


def test_a_class_count_that_does_not_fit(tmp_path, labels, lite):
    torch.save(lite.state_dict(), tmp_path / "m.pth")
    error = refused(tmp_path / "m.pth", tmp_path, "--labels", labels, "--num-classes", 4)
    assert "the checkpoint has 5 classes, counting the background" in error


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_never_runs_code(tmp_path, labels, lite):
    torch.save({"model": lite.state_dict(), "x": MakesAFolder(tmp_path / "ran")}, tmp_path / "m")
    assert "could run code" in refused(tmp_path / "m", tmp_path, "--labels", labels)
    assert not (tmp_path / "ran").exists()


def test_a_pickled_model_and_another_architecture_are_refused(tmp_path, labels, lite):
    torch.save(lite, tmp_path / "whole.pt")
    torch.save(torch.nn.Conv2d(3, 8, 3).state_dict(), tmp_path / "other.pt")
    assert "model.state_dict()" in refused(tmp_path / "whole.pt", tmp_path, "--labels", labels)
    assert "not a detector" in refused(tmp_path / "other.pt", tmp_path, "--labels", labels)
