"""Trained Caffe, OpenVINO, TFLite and quantised ONNX models, against references on photos."""

import numpy as np
import pytest

from ssdserve import Detector
from tests.models.importers import references
from tests.models.importers.harness import (
    assert_same_boxes,
    imported,
    pixels_of,
    served_rows,
    serving,
    write_labels,
)
from tests.support import material

ULTRAFACE = "--mean", 127, "--std", 128, "--variances", "0.1,0.2", "--box-order", "xy"


def more(name):
    return material.shared(f"models/more/{name}")


def test_a_caffe_ultraface_gives_the_boxes_of_its_onnx_twin(tmp_path):
    flags = *ULTRAFACE, "--anchors", more("ultraface_caffe/priors.json"), "--iou-threshold", 0.3
    flags += "--labels", write_labels(tmp_path, "face"), "--rgb", "--no-check"
    imported(more("ultraface_caffe/RFB-320.caffemodel"), tmp_path / "m", *flags)
    photos = material.photos(20)
    run = references.ultraface(material.shared("models/ultraface/version-RFB-320.onnx"))
    with serving(tmp_path / "m", "no") as client:
        found = served_rows(client, photos, "m", min_score=0.7)
    assert_same_boxes([run(pixels_of(path)) for path in photos], found, 0.7, at_least=15)


def test_intels_person_detector_passes_the_check(tmp_path):
    pytest.importorskip("openvino._pyopenvino")
    flags = "--labels", write_labels(tmp_path, "person"), "--precision", "fp16"
    assert "Checked:" in imported(more("openvino_person"), tmp_path / "m", *flags)


def test_quantised_anchors_that_are_tiled_to_the_batch_are_those_of_the_tflite_twin(tmp_path):
    source = next(material.shared("models/current/st_fpnlite_onnx").glob("*.onnx"))
    flags = "--labels", "coco", "--precision", "fp16"
    report = imported(source, tmp_path / "m", *flags, "--mean", 127, "--std", 127.5)
    assert "Checked:" in report and "mean 127, std 127.5" in report
    with Detector(model=str(tmp_path / "m"), use_gpu="no") as detector:
        (result,) = detector.detect([material.shared("coco/images/000000004395.jpg")])
    best = result.detections[0]
    assert best.label == "person"
    np.testing.assert_allclose(result.boxes[0], [8, 0, 425, 615], atol=25)


# The flags of each TFLite file of the material, and something that its import must say.
TFLITE = {
    "calibrated": ((), "Scores are calibrated"),
    "st_fpnlite": (("--labels", "coco"), "Anchors are one of its outputs"),
    "st_blazeface": ((), "The bundle computes in floats"),
    "ultraface_tflite": (ULTRAFACE, "anchors    4420"),
}


def import_tflite(name, folder, *more_flags):
    flags = *TFLITE[name][0], *more_flags
    if name == "ultraface_tflite":
        flags += "--anchors", more("ultraface_caffe/priors.json")
        flags += "--labels", write_labels(folder, "face")
    return imported(next(more(name).glob("*.tflite")), folder / name, *flags)


@pytest.mark.parametrize("name", TFLITE)
def test_tflite_files_pass_the_check(name, tmp_path):
    pytest.importorskip("ai_edge_litert")
    photos = material.photos(0 if name == "st_blazeface" else 12)  # few have a face near enough
    report = import_tflite(
        name, tmp_path, *(part for path in photos for part in ("--photos", path))
    )
    assert TFLITE[name][1] in report and "Checked:" in report, report


@pytest.mark.gpu
@pytest.mark.parametrize("name", TFLITE)
def test_tflite_files_give_the_same_boxes_on_the_gpu(name, tmp_path):
    import_tflite(name, tmp_path, "--no-check")
    answers = []
    for use_gpu in ("no", "yes"):
        with serving(tmp_path / name, use_gpu) as client:
            answers.append(served_rows(client, material.photos(96), name))
    assert_same_boxes(*answers, threshold=0.5, at_least=5)
