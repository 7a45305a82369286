"""Full-size Caffe, MXNet, OpenVINO and TFLite models, against their own runtimes on photos."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.models.importers import references
from tests.models.importers.harness import (
    DEVICES,
    assert_same_boxes,
    count_matches,
    imported,
    made,
    pixels_of,
    served_rows,
    serving,
    write_labels,
)
from tests.support import material

ULTRAFACE = "--mean", 127, "--std", 128, "--variances", "0.1,0.2", "--box-order", "xy"
# The file, its class count and flags. MobileNet-SSD and GluonCV's have seeded weights.
CASES = {
    "res10": ("res10.caffemodel", 1, "--mean", "123,177,104", "--std", 1, "--min-score", 0.15),
    "mobilenet_ssd": ("mobilenet_ssd.caffemodel", 20, "--mean", 127.5, "--std", 127.5),
    "ultraface_caffe": (
        "ultraface_caffe/RFB-320.caffemodel",
        1,
        *ULTRAFACE,
        "--iou-threshold",
        0.3,
    ),
    "gluon_mobilenet": ("gluon_mobilenet-0000.params", 20, "--size", "512x512"),
    "openvino_person": ("openvino_person/person-detection-retail-0013.xml", 1),
}

on_each_device = pytest.mark.parametrize("use_gpu", DEVICES)


def more(name):
    return material.shared(f"models/more/{name}")


def recorded(name):
    """The photos, and the rows that the model's own runtime gives for each."""
    answers = json.loads(made(f"{name}.json").read_text())
    photos = [path for path in material.photos() if path.name in answers]
    width = max(len(row) for rows in answers.values() for row in rows)
    return photos, [np.reshape(answers[path.name], (-1, width)) for path in photos]


@pytest.mark.parametrize("name", CASES)
@on_each_device
def test_served_boxes_are_the_runtimes(name, use_gpu, tmp_path):
    (photos, expected), (file, classes, *flags) = recorded(name), CASES[name]
    if name == "ultraface_caffe":
        flags += "--anchors", more("ultraface_caffe/priors.json")
    flags += "--labels", write_labels(tmp_path, *(f"class {at}" for at in range(classes)))
    imported(more(file) if "/" in file else made(file), tmp_path / name, *flags, "--no-check")
    with serving(tmp_path / name, use_gpu) as client:
        found = served_rows(client, photos, name)
    assert_same_boxes(expected, found, 0.15 if name == "res10" else 0.5, at_least=15)


@pytest.mark.parametrize("name", ["blazeface", "face_full", "palm", "pose"])
@on_each_device
def test_mediapipes_detectors_give_its_boxes_and_keypoints(name, use_gpu, tmp_path):
    assert "letterbox" in imported(made(f"{name}.tflite"), tmp_path / name)
    side = {"blazeface": 128, "pose": 224}.get(name, 192)
    threshold = 0.6 if name == "face_full" else 0.5
    (photos, on_photos), (_, on_squares) = recorded(name), recorded(f"{name}_fitted")
    pictures = [Image.fromarray(pixels_of(path)) for path in photos]
    squares = [np.asarray(ImageOps.fit(picture, (side, side))) for picture in pictures]
    with serving(tmp_path / name, use_gpu) as client:
        found, fitted = (served_rows(client, each, name) for each in (photos, squares))
        results = client.detect(squares)
    assert_same_boxes(on_squares, fitted, threshold, at_least=30)
    for theirs, ours in zip(on_squares, results, strict=True):
        if len(theirs) and theirs[0, 4] > threshold + 0.05:
            same = np.abs(ours.boxes / side - theirs[0, :4]).sum(1).argmin()  # scores may tie
            points = np.ravel(ours.detections[same].keypoints) / side
            np.testing.assert_allclose(points, theirs[0, 6:], atol=0.01)

    # MediaPipe resizes with coarser arithmetic, which can move a weak box in or out of a weighted
    # mean. Its bars need not be whole pixels either, as ours are.
    sizes = [picture.size for picture in pictures]
    whole = [at for at, size in enumerate(sizes) if side // 2 * min(size) % max(size) == 0]
    aligned = [[rows[at] for at in whole] for rows in (on_photos, found)]
    matched, total = count_matches(*aligned, threshold)
    print(f"{matched} of {total} where the bars are whole; of all, at IoU 0.6 and 0.2 in score:")
    print(count_matches(on_photos, found, threshold, iou=0.6, score=0.2))
    assert matched >= 0.9 * total > 0


@on_each_device
def test_a_coarsely_quantised_blazeface_finds_the_float_ones_faces(use_gpu, tmp_path):
    photos, expected = recorded("blazeface")
    imported(more("st_blazeface/blazeface_128x128_quant.tflite"), tmp_path / "m", "--no-check")
    with serving(tmp_path / "m", use_gpu) as client:
        found = served_rows(client, photos, "m")
    matched, total = count_matches(expected, found, threshold=0.5, iou=0.6, score=0.2)
    print(f"{matched} of {total} clear faces matched loosely")
    assert matched >= 0.8 * total > 0


# The flags of each TFLite file of the material, and something that its import must say.
TFLITE = {
    "calibrated": ((), "Scores are calibrated"),
    "st_fpnlite": (("--labels", "coco"), "Anchors are one of its outputs"),
    "st_blazeface": ((), "runs the file in floats"),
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


def litert_efficientdet(path, anchors):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path))
    serve = interpreter.get_signature_runner()

    def run(pixels):
        image = (references.resized(np.float32(pixels), 320, 320) - 127) / 128
        outputs = serve(**dict.fromkeys(serve.get_input_details(), image[None])).values()
        (scores,), (offsets,) = sorted(outputs, key=np.shape)
        centres = anchors[:, :2] + offsets[:, [1, 0]] * anchors[:, 2:]
        halves = np.exp(offsets[:, [3, 2]]) * anchors[:, 2:] / 2
        boxes = np.hstack([centres - halves, centres + halves])
        rows = references.per_class_nms(boxes, np.pad(scores, [(0, 0), (1, 0)]), 0.3, 0.5)
        return rows - [0, 0, 0, 0, 0, 1]  # it has no background

    return run


@pytest.mark.parametrize("number_format", ["float", "int8"])
@on_each_device
def test_efficientdet_lite_with_a_table_of_anchors(number_format, use_gpu, tmp_path):
    """Its weights are seeded, and so int8 is compared with the float file, loosely."""
    photos, anchors = material.photos(6), made("efficientdet_anchors.csv")
    flags = "--anchors", anchors, "--variances", "1,1", "--box-order", "yx", "--mean", 127
    flags += "--std", 128, "--labels", write_labels(tmp_path, "ant", "bee", "cow")
    report = imported(
        made(f"efficientdet_{number_format}.tflite"), tmp_path / "m", *flags, "--no-check"
    )
    assert "anchors    19206" in report
    run = litert_efficientdet(made("efficientdet_float.tflite"), np.loadtxt(anchors, delimiter=","))
    with serving(tmp_path / "m", use_gpu) as client:
        found = served_rows(client, photos, "m", max_detections=1000, min_score=0.3)
    expected = [run(pixels_of(path)) for path in photos]
    if number_format == "float":
        assert_same_boxes(expected, found, 0.3, at_least=30)
    else:
        matched, total = count_matches(expected, found, threshold=0.3, iou=0.6, score=0.15)
        print(f"{matched} of {total} boxes matched loosely")
        assert matched >= 0.8 * total > 0
