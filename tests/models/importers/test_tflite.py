"""Generated TFLite files, served and compared with LiteRT, and the files that must be refused."""

import sys
import zipfile

import numpy as np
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


def sized_at_run_time(w, fine, coarse):
    """Doubling by Keras with a free batch: shapes are operators, and the file's are wrong."""
    first = [np.int32([0]), np.int32([1]), np.int32([1])]
    sides = w.add("SHAPE", [coarse], [4], "Shape", whole=True, outType=2)
    batch = w.add("STRIDED_SLICE", [sides, *first], (), "StridedSlice", True, shrinkAxisMask=1)
    parts = [batch, *(np.array(side, np.int32) for side in (4, 1, 5, 1, -1))]
    shape = w.add("PACK", parts, [6], "Pack", whole=True, valuesCount=6)
    x = w.add("RESHAPE", [coarse, shape], [1] * 6)
    x = w.add("TILE", [x, np.int32([1, 1, 2, 1, 2, 1])], [1] * 6)
    return w.add(
        "ADD", [fine, w.add("RESHAPE", [x, np.int32(w.shape(fine))], w.shape(fine))], options="Add"
    )


def shuffled(w, fine, coarse):
    x = w.add("DEPTH_TO_SPACE", [w.conv(coarse, 32)], w.shape(fine), "DepthToSpace", blockSize=2)
    half = [1, 8, 10, 4]
    ends = np.int32([0, 0, 0, -1]), np.int32([0, 0, 0, 0]), np.int32([1, 1, 1, -2])
    odd = w.add("STRIDED_SLICE", [x, *ends], half, "StridedSlice", beginMask=7, endMask=15)
    late = w.add("SLICE", [fine, np.int32([0, 0, 0, 4]), np.int32([-1] * 4)], half)
    x = w.add("CONCATENATION", [late, odd], w.shape(fine), "Concatenation", axis=3)
    top = w.add("REDUCE_MAX", [x, np.int32([3])], [1, 8, 10, 1], "Reducer", keepDims=True)
    x = w.add("LEAKY_RELU", [x], options="LeakyRelu", alpha=0.3)
    return w.add("MINIMUM", [x, w.add("TANH", [top])])


def transposed(w, fine, coarse):
    weights = np.float32(np.random.default_rng(1).normal(0, 0.2, (8, 3, 3, 8)))
    inputs = [np.int32(w.shape(fine)), weights, coarse]
    return w.add("TRANSPOSE_CONV", inputs, w.shape(fine), "TransposeConv", strideW=2, strideH=2)


def rare(w, fine, _coarse):
    pads = np.int32([[0, 0], [1, 1], [1, 1], [0, 0]])
    x = w.add(
        "MIRROR_PAD",
        [w.add("L2_NORMALIZATION", [fine], options="L2Norm"), pads],
        [1, 10, 12, 8],
        "MirrorPad",
    )
    x = w.add("SLICE", [x, np.int32([0] * 4), np.int32(w.shape(fine))], w.shape(fine))
    gap = w.add("SQUARED_DIFFERENCE", [x, w.add("SQUARE", [x])])
    gain = w.add("RSQRT", [w.add("ADD", [gap, np.float32([0.5])], options="Add")])
    x = w.add(
        "MUL", [w.add("ELU", [fine]), w.add("REVERSE_V2", [gain, np.int32([3])])], options="Mul"
    )
    mix = np.float32(np.random.default_rng(1).normal(0, 0.3, (8, 8)))
    return w.add("BATCH_MATMUL", [x, mix], options="BatchMatMul", adjY=True)


def mediapipes_own(w, fine, coarse):
    random = np.random.default_rng(1)
    inputs = [coarse, *(np.float32(random.normal(0, 0.3, shape)) for shape in ((8, 2, 2, 8), 8))]
    return w.custom(
        "Convolution2DTransposeBias", inputs, [w.shape(fine)], np.int32([1, 2, 2]).tobytes()
    )[0]


MODELS = {
    "rare": {"neck": rare},
    "mediapipes_own": {"neck": mediapipes_own},
    "sized_at_run_time": {"neck": sized_at_run_time},
    "shuffled": {"neck": shuffled},
    "transposed": {"neck": transposed},
    "softmax_in_steps": {"softmax": "in steps"},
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
        flags = "--labels", labels, *NORMALISED, *["--no-check"] * ("neck" in differences)
        report = imported(folder / name, folder / "bundles" / name, *flags)
        assert "neck" in differences or "Checked:" in report, report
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
    found = served_rows(client, pictures, name, min_score=0.35, max_detections=15)
    assert_same_boxes(expected, found, threshold=0.35, at_least=30)


def test_scales_and_nms_options_are_the_files(folder):
    manifest = load_bundle(folder / "bundles/regular_nms").manifest
    defaults, head = manifest.defaults, manifest.head
    assert (defaults.min_score, defaults.iou_threshold, defaults.max_detections) == (0.5, 0.45, 100)
    assert (defaults.nms, head.max_per_class) == ("per_class", 4)
    assert head.variances == (0.1, 0.125, 0.2, 0.25)


def test_a_softmax_in_steps_is_left_to_the_multibox_kernel(folder):
    assert load_bundle(folder / "bundles/softmax_in_steps").manifest.head.activation == "softmax"


def test_raw_heads_without_metadata_ask_for_anchors(tmp_path, labels):
    (tmp_path / "m").write_bytes(tiny_tflite(raw=True, background=False))
    error = refused(tmp_path / "m", tmp_path, *labels, *NORMALISED)
    assert "--anchors FILE: a table of its 100 anchors" in error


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


def test_a_transformer_with_unrolled_sampling_is_told_the_export_that_works(tmp_path, labels):
    def sampled(w, fine, _):
        corners = w.add("GATHER_ND", [fine, w.add("FLOOR", [fine])])
        return w.add("BATCH_MATMUL", [corners, fine])

    (tmp_path / "m").write_bytes(tiny_tflite(neck=sampled))
    assert "export it to ONNX" in refused(tmp_path / "m", tmp_path, *labels, *NORMALISED)


def test_a_file_compiled_for_a_chip_is_named(tmp_path, labels):
    w = Writer()
    (tmp_path / "m").write_bytes(w.to_bytes(w.custom("edgetpu-custom-op", [w.image], [[1]], b"0")))
    assert "compiled for the Edge TPU" in refused(tmp_path / "m", tmp_path, *labels)


def test_an_input_with_channels_first_passes_the_check(tmp_path, labels):
    (tmp_path / "m").write_bytes(tiny_tflite(planar=True))
    assert "Checked:" in imported(tmp_path / "m", tmp_path / "out", *labels, *NORMALISED)


def test_a_classifier_is_not_a_detector(tmp_path, labels):
    writer = Writer()
    (tmp_path / "m").write_bytes(writer.to_bytes([writer.conv(writer.image, 10, stride=40)]))
    assert "not a detector" in refused(tmp_path / "m", tmp_path, *labels, *NORMALISED)


def test_a_label_count_that_does_not_fit(folder, tmp_path):
    error = refused(folder / "plain", tmp_path, "--labels", "coco", *NORMALISED)
    assert "has 80 classes, but the model has 3 classes and a background" in error
