"""The default model's COCO mAP, through a real server."""

import json
import subprocess
import sys

import pytest

from tests.support.material import photos, shared

LEAST_MAP = 19.3
PHOTOS = 250  # that figure holds for the whole set only


def ssdserve(*arguments):
    command = [sys.executable, "-m", "ssdserve", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def mean_ap(tmp_path_factory):
    if len(photos()) != PHOTOS:
        pytest.skip(f"needs all {PHOTOS} COCO photos")
    source, model = shared("models/ssd_mobilenet_v1_coco"), tmp_path_factory.mktemp("coco") / "ssd"
    ssdserve(
        "import", source / "detect.tflite", "--labels", source / "labelmap.txt", "--out", model
    )

    def measure(use_gpu):
        data = "--images", shared("coco/images"), "--annotations", shared("coco/instances.json")
        output = ssdserve("evaluate", *data, "--model", model, "--use-gpu", use_gpu, "--json")
        return json.loads(output)["mAP"]

    return measure


@pytest.fixture(scope="module")
def on_the_cpu(mean_ap):
    return mean_ap("no")


def test_on_the_cpu(on_the_cpu):
    assert LEAST_MAP <= on_the_cpu <= 20.6  # a higher score would be a fault in the scoring


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["fused", "onnxruntime"])
def test_the_gpu_in_fp16_is_as_accurate(engine, mean_ap, on_the_cpu, monkeypatch):
    monkeypatch.setenv("SSDSERVE_ENGINE", engine)
    on_the_gpu = mean_ap("yes")
    print(f"mAP {on_the_gpu} in the {engine} engine, {on_the_cpu} on the CPU")
    assert on_the_gpu >= LEAST_MAP
    assert abs(on_the_gpu - on_the_cpu) <= 0.2
