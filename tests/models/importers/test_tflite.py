"""Generated TFLite files, served and compared with LiteRT, and the files that must be refused."""

import sys
import zipfile

import numpy as np
import pytest

from ssdserve.errors import SetupError
from ssdserve.models.bundle_store import load_bundle
from ssdserve.models.importers import ImportSettings, import_model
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
from tests.models.importers.tiny_tflite import Writer, tiny_tflite

NORMALISED = "--mean", 127.5, "--std", 127.5
NAMES = "ant", "bee", "cow"


def upsampled(kind, table, **fields):
    def neck(w, fine, coarse):
        larger = w.add(kind, [coarse, np.int32([8, 10])], w.shape(fine), table, **fields)
        return w.add("ADD", [fine, larger], options="Add")

    return neck


def packed(w, fine, coarse):
    """Nearest-neighbour doubling, as the Object Detection API spells it."""
    x = w.add("PACK", [coarse] * 2, [1, 4, 5, 2, 8], "Pack", valuesCount=2, axis=3)
    x = w.add("PACK", [x] * 2, [1, 4, 2, 5, 2, 8], "Pack", valuesCount=2, axis=2)
    x = w.add("RESHAPE", [x, np.int32(w.shape(fine))], w.shape(fine))
    return w.add("CONCATENATION", [fine, x], [1, 8, 10, 16], "Concatenation", axis=-1)


def excited(w, fine, _coarse):
    """MobileNet v3's squeeze-and-excite, and its activation."""
    mean = w.add("MEAN", [fine, np.int32([1, 2])], [1, 1, 1, 8], "Reducer", keepDims=True)
    gate = w.add("RELU6", [w.add("SUB", [mean, np.float32([-1.5])], options="Sub")])
    return w.add("HARD_SWISH", [w.add("MUL", [fine, gate], options="Mul")])


def pooled(w, fine, _coarse):
    x = w.add("PRELU", [fine, np.linspace(0, 1, 8, dtype=np.float32).reshape(1, 1, 8)])
    window = {"strideW": 1, "strideH": 1, "filterWidth": 3, "filterHeight": 2}
    x = w.add("AVERAGE_POOL_2D", [x], options="Pool2D", **window)
    x = w.add("PAD", [x, np.int32([[0, 0], [0, 1], [2, 0], [0, 0]])], [1, 9, 12, 8], "Pad")
    x = w.add("MAX_POOL_2D", [x], [1, 8, 10, 8], "Pool2D", padding=1, **window)
    return w.add("ADD", [fine, w.add("RELU", [x])], options="Add")


MODELS = {
    "plain": {},
    "fp16": {"weights_as": np.float16},
    "regular_nms": {"use_regular_nms": True},
    "softmax": {"softmax": True},
    "no_background": {"background": False},
    "nearest": {"neck": upsampled("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")},
    "nearest_centred": {
        "neck": upsampled("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", halfPixelCenters=True)
    },
    "bilinear": {"neck": upsampled("RESIZE_BILINEAR", "ResizeBilinear", halfPixelCenters=True)},
    "bilinear_aligned": {"neck": upsampled("RESIZE_BILINEAR", "ResizeBilinear", alignCorners=True)},
    "packed": {"neck": packed},
    "excited": {"neck": excited},
    "pooled": {"neck": pooled},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tflite")
    labels = write_labels(folder, *NAMES)
    for name, differences in MODELS.items():
        (folder / name).write_bytes(tiny_tflite(**differences))
        report = imported(folder / name, folder / "bundles" / name, "--labels", labels, *NORMALISED)
        assert "Checked:" in report, report
    return folder


@pytest.fixture(scope="module", params=DEVICES)
def client(request, folder):
    with serving(folder / "bundles", request.param) as client:
        yield client


@pytest.fixture
def labels(tmp_path):
    return "--labels", write_labels(tmp_path, *NAMES)


@pytest.mark.parametrize("name", MODELS)
def test_served_boxes_are_litert_s(name, folder, client, pictures):
    run = references.litert(folder / name, background=name != "no_background")
    expected = [run(pixels_of(path)) for path in pictures]
    assert_same_boxes(expected, served_rows(client, pictures, name), threshold=0.35, at_least=30)


def test_scales_and_nms_options_are_the_files(folder):
    manifest = load_bundle(folder / "bundles/regular_nms").manifest
    defaults, head = manifest.defaults, manifest.head
    assert (defaults.min_score, defaults.iou_threshold, defaults.max_detections) == (0.35, 0.45, 15)
    assert (defaults.nms, head.max_per_class) == ("per_class", 4)
    assert head.variances == (0.1, 0.125, 0.2, 0.25)


def test_labels_packed_into_the_file_are_used(tmp_path):
    (tmp_path / "m.tflite").write_bytes(tiny_tflite())
    with zipfile.ZipFile(tmp_path / "m.tflite", "a") as archive:
        archive.writestr("labelmap.txt", "ant\n???\ncow\n")
    assert "2: 1 ant, 3 cow" in imported(tmp_path / "m.tflite", tmp_path / "out", *NORMALISED)


def test_a_float_file_is_asked_for_labels_and_normalisation_at_once(folder, tmp_path):
    error = refused(folder / "plain", tmp_path)
    assert "--mean 127 --std 128" in error and "--labels" in error


def test_without_litert_the_import_says_that_it_did_not_check(
    folder, tmp_path, labels, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    report = imported(folder / "plain", tmp_path / "out", *labels, *NORMALISED)
    assert "Not checked against the source: that needs LiteRT (ai-edge-litert)" in report


def test_an_unsupported_operator_is_named(tmp_path, labels):
    (tmp_path / "m").write_bytes(tiny_tflite(neck=lambda w, fine, _: w.add("SIN", [fine])))
    error = refused(tmp_path / "m", tmp_path, *labels, *NORMALISED)
    assert "unsupported TFLite operator: SIN" in error


def test_a_classifier_is_not_an_ssd(tmp_path, labels):
    writer = Writer()
    (tmp_path / "m").write_bytes(writer.to_bytes([writer.conv(writer.image, 10, stride=40)]))
    assert "not an SSD" in refused(tmp_path / "m", tmp_path, *labels, *NORMALISED)


def test_a_label_count_that_does_not_fit(folder, tmp_path):
    error = refused(folder / "plain", tmp_path, "--labels", "coco", *NORMALISED)
    assert "has 80 classes, but the model has 3 classes and a background" in error


def test_damage_gives_an_error_or_a_bundle_and_never_a_crash(tmp_path):
    whole, random = tiny_tflite(), np.random.default_rng(0)
    settings = ImportSettings(labels=NAMES, mean=(0, 0, 0), std=(1, 1, 1), precision="fp32")
    errors = 0
    for trial in range(150):
        data = np.frombuffer(whole, np.uint8).copy()
        data[random.integers(8, len(data), 3)] = random.integers(0, 256, 3)
        (tmp_path / "m").write_bytes(data[: None if trial % 5 else random.integers(8, len(data))])
        try:
            import_model(tmp_path / "m", settings)
        except SetupError:
            errors += 1
    assert errors > 50
