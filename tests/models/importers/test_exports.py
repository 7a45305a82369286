"""Seeded ONNX files of each family, served and compared with their publishers' own steps."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.importers import agreement
from ssdserve.scripts.accuracy import import_verdict
from tests.models.importers import publishers
from tests.models.importers.harness import (
    DEVICES,
    assert_same_boxes,
    assert_same_keypoints,
    imported,
    pixels_of,
    refused,
    run_import,
    served_rows,
    serving,
    write_labels,
)
from tests.models.importers.publishers import IMAGENET, YOLOX, Steps, listed

pytest.importorskip("torchvision")
from tests.models.importers import seeded_exports as made
from tests.models.importers.seeded_exports import CLASSES, SIZE

THRESHOLD = 0.55
NAMES = "cat", "dog", "o'possum", "bird"
ULTRALYTICS = {"metadata": {"names": str(dict(enumerate(NAMES))), "stride": "32"}}
FACES = "keypoints", "scrfd"
PLAIN = "--mean", 128, "--std", 64
RAW = "--anchors", "priors.npy", "--variances", "0.1,0.2", "--box-order", "xy"
SSD = {"widths": (8, 2 * (CLASSES + 1)), "shifts": (0, 0)}
PICODET = {"widths": (CLASSES, 1, 32), "shifts": (-1.5, -0.5, 0), "levels": 4}


def decode_maps(outputs, _size):
    s1, b2, b0, s0, s2, b1, _ = (made.torch.tensor(each) for each in outputs)
    maps = [(b0, s0), (b1, s1), (b2, s2)]
    boxes = made.from_priors(made.table(maps, 0, 4)[0], made.priors())
    return boxes.numpy(), made.table(maps, 1, CLASSES)[0].numpy()


@dataclass(frozen=True)
class Case:
    ending: object
    steps: Steps
    network: dict
    flags: tuple = ()
    says: str = ""
    cap: int = field(default=1000, kw_only=True)  # of the file's own NMS


def with_nms(ending, decode, network, flags=PLAIN, steps=Steps(None, None, 128, 64)):  # noqa: B008
    return Case(ending, replace(steps, decode=decode), network, flags, "NMS at IoU 0.45", cap=30)


YOLOX_NETWORK = {"widths": (4, 1, CLASSES), "shifts": (0.5, 0, -0.5)}
YOLOV5_SHIFTS = np.tile([0, 0, 1, 1, *[-0.5] * (1 + CLASSES)], 3)  # no box is under a pixel wide
CASES = {
    "yolox": Case(made.yolox, YOLOX, YOLOX_NETWORK, says="YOLOX heads"),
    "early_yolox": Case(
        made.yolox,
        replace(YOLOX, mean=IMAGENET[0], std=IMAGENET[1], bgr=False),
        YOLOX_NETWORK,
        says="early YOLOX heads",
    ),
    "yolox_decoded": Case(
        made.yolox_decoded, replace(YOLOX, decode=publishers.decode_with_objectness), YOLOX_NETWORK
    ),
    "yolov5": Case(
        made.yolov5,
        Steps(publishers.decode_with_objectness, 0.45, 0, 255, fill=114, best_class=True),
        {"widths": (3 * (5 + CLASSES),), "shifts": (YOLOV5_SHIFTS,), **ULTRALYTICS},
        says="2 o'possum",
    ),
    "yolov8": Case(
        made.yolov8,
        Steps(publishers.decode_yolov8, 0.7, 0, 255, fill=114, best_class=True),
        {
            "widths": (64, CLASSES),
            "shifts": (np.tile(np.arange(16) * -0.6, 4), -1.5),
            **ULTRALYTICS,
        },
        says="2 o'possum",
    ),
    "nanodet_plus": Case(
        made.nanodet_plus,
        Steps(publishers.decode_nanodet_plus, 0.6, *IMAGENET, bgr=True),
        {"widths": (CLASSES + 32,), "shifts": (-1.5,), "levels": 4},
        says="NanoDet-Plus heads",
    ),
    "picodet": Case(
        made.picodet,
        Steps(publishers.decode_by_level, 0.6, *IMAGENET),
        PICODET,
        says="PicoDet heads",
    ),
    "picodet_with_nms": with_nms(
        made.picodet_with_nms,
        lambda outputs, _: listed(outputs[0][:, 2:], outputs[0][:, 1], outputs[0][:, 0]),
        {**PICODET, "more": [made.torch.ones(1, 2)]},
        (),
        Steps(None, None, *IMAGENET),
    ),
    "mmdetection": with_nms(
        made.mmdetection,
        lambda outputs, _: listed(outputs[0][0, :, :4], outputs[0][0, :, 4], outputs[1][0]),
        {**SSD, "opset": 11},
    ),
    "model_zoo": with_nms(
        made.model_zoo,
        lambda outputs, size: listed(outputs[0][0] * (size * 2), outputs[2][0], outputs[1][0]),
        SSD,
    ),
    "torchvision": with_nms(made.torchvision_nms, lambda outputs, _: listed(*outputs), SSD),
    "scrfd": Case(
        made.scrfd,
        Steps(publishers.decode_scrfd, 0.4, 127.5, 128, fill=0, top_left=True),
        {"widths": (2, 8, 20), "shifts": (-1, 3, 0)},
        says="SCRFD heads",
    ),
    "by_level": Case(
        made.by_level,
        Steps(decode_maps, 0.5, 128, 64),
        {"widths": (8, 2 * CLASSES), "shifts": (0, -2)},
        (*PLAIN, *RAW),
        "Outputs that are left out",
    ),
    "keypoints": Case(
        made.with_keypoints,
        Steps(
            lambda outputs, _: (outputs[0][0], outputs[1][0] * [0, 1], outputs[2][0]), 0.5, 128, 64
        ),
        {"widths": (8, 4, 20), "shifts": (0, [1, -1, 1, -1], 0)},
        PLAIN,
        "keypoints  5",
    ),
}


def names_of(name):
    return ("face",) if name in FACES else NAMES


def operators(bundle):
    network = onnx.load_model_from_string(load_bundle(bundle).network)
    return {node.op_type for node in network.graph.node}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("exports")
    np.save(folder / "priors.npy", made.priors().numpy())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, case in CASES.items():
            images = np.concatenate([case.steps.fitted(pixels_of(p), SIZE)[0] for p in pictures])
            made.export(name, images, ending=case.ending, **case.network)
            labels = (
                ()
                if "metadata" in case.network
                else ("--labels", write_labels(folder, *names_of(name)))
            )
            report = run_import(
                name, "--out", folder / "bundles" / name, *labels, *case.flags
            ).output
            assert "Checked:" in report and case.says in report, f"{name}: {report}"
    return folder


@pytest.fixture(scope="module", params=DEVICES)
def client(request, folder):
    with serving(folder / "bundles", request.param) as client:
        yield client


@pytest.mark.parametrize("name", CASES)
def test_served_boxes_are_the_publishers(name, folder, client, pictures):
    case = CASES[name]
    run = case.steps.reference(folder / name, SIZE, THRESHOLD)
    expected = [run(pixels_of(path)) for path in pictures]
    found = served_rows(client, pictures, name, min_score=THRESHOLD, max_detections=case.cap)
    assert_same_boxes(expected, found, THRESHOLD, at_least=50)
    if name in FACES:
        assert_same_keypoints(expected, found, at_least=50)


@pytest.mark.parametrize("name", CASES)
def test_no_arithmetic_is_left_after_the_last_convolutions(name, folder):
    assert operators(folder / "bundles" / name) == {
        "Conv",
        "Relu",
        "Transpose",
        "Reshape",
        "Concat",
    }


def quantised(name, form, folder, pictures, tmp_path, **options):
    quantization = pytest.importorskip("onnxruntime.quantization")
    model = onnx.load(folder / name, "protobuf")
    onnx.save(onnx.version_converter.convert_version(model, 13), tmp_path / "float.onnx")
    images = (CASES[name].steps.fitted(pixels_of(path), SIZE)[0] for path in pictures)

    class Images(quantization.CalibrationDataReader):
        def get_next(self):
            return next(({model.graph.input[0].name: image} for image in images), None)

    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "int8.onnx",
        Images(),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        **options,
    )
    return tmp_path / "int8.onnx"


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        ("by_level", "QDQ", {}),
        ("by_level", "QOperator", {}),
        # These decode with rounded constants. YOLOv8's last Concat would round its scores to 0.
        ("keypoints", "QDQ", {}),
        ("yolov8", "QDQ", {"op_types_to_quantize": ["Conv", "Relu"]}),
    ],
)
def test_a_quantised_file_agrees_with_itself_in_integers(
    name, form, options, folder, pictures, tmp_path, monkeypatch
):
    source = quantised(name, form, folder, pictures, tmp_path, **options)
    assert "Relu" not in {node.op_type for node in onnx.load(source).graph.node}
    monkeypatch.chdir(folder)
    flags = "--labels", write_labels(tmp_path, *names_of(name)), *CASES[name].flags
    report = imported(source, tmp_path / "out", *flags, "--photos", pictures[0].parent)
    assert "Quantised ONNX" in report and "Checked:" in report, report
    assert operators(tmp_path / "out") == {"Conv", "Clip", "Transpose", "Reshape", "Concat"}


def test_weights_that_are_quantised_in_blocks(folder, tmp_path):
    model = onnx.version_converter.convert_version(onnx.load(folder / "yolox", "protobuf"), 21)
    tensor = next(each for each in model.graph.initializer if list(each.dims) == [8, 8, 3, 3])
    weights = numpy_helper.to_array(tensor)
    scales = np.abs(weights.reshape(8, 2, 36)).max(axis=2) / 127
    whole = np.rint(weights.reshape(8, 72) / scales.repeat(36, axis=1))
    constants = {"whole": np.int8(whole), "scales": scales, "shape": np.int64(weights.shape)}
    model.graph.node.insert(0, helper.make_node("Reshape", ["flat", "shape"], [tensor.name]))
    model.graph.node.insert(
        0, helper.make_node("DequantizeLinear", ["whole", "scales"], ["flat"], block_size=36)
    )
    model.graph.initializer.remove(tensor)
    model.graph.initializer.extend(
        numpy_helper.from_array(v, name) for name, v in constants.items()
    )
    model.ir_version = 10
    onnx.save(model, tmp_path / "m.onnx")
    labels = "--labels", write_labels(tmp_path, *NAMES)
    assert "Checked:" in imported(tmp_path / "m.onnx", tmp_path / "out", *labels)
    ours = onnx.load_model_from_string(load_bundle(tmp_path / "out").network).graph.initializer
    assert (
        min(np.abs(numpy_helper.to_array(t) - weights).max() for t in ours if t.dims == tensor.dims)
        <= scales.max()
    )


def test_a_files_own_labels_keep_their_columns(folder, tmp_path):
    model = onnx.load(folder / "yolov8", "protobuf")
    helper.set_model_props(
        model, {"names": "{0: '-', 1: '7', 2: '猫', 3: '1 ball'}", "stride": "32"}
    )
    onnx.save(model, tmp_path / "m.onnx")
    imported(tmp_path / "m.onnx", tmp_path / "out", "--no-check", "--precision", "fp16")
    unnamed, *classes = load_bundle(tmp_path / "out").manifest.classes
    assert unnamed is None
    assert [(each.id, each.label) for each in classes] == [(1, "7"), (2, "猫"), (3, "1 ball")]


def test_defaults_are_no_lower_than_100_boxes_and_a_score_of_one_half(folder):
    """The files with NMS inside stop at 30 boxes, and keep scores from 0.05."""
    defaults = [load_bundle(folder / "bundles" / name).manifest.defaults for name in CASES]
    assert min(each.max_detections for each in defaults) == 100
    assert min(each.min_score for each in defaults) == 0.5


def test_the_command_replaces_a_bundle_only_when_asked(folder, tmp_path):
    arguments = folder / "yolov8", tmp_path / "out", "--no-check", "--precision", "fp16"
    imported(*arguments, "--min-score", 0.9)
    imported(*arguments, "--min-score", 0.9)
    assert "--force" in run_import(arguments[0], "--out", *arguments[1:]).stderr
    assert load_bundle(tmp_path / "out").manifest.defaults.min_score == 0.9
    imported(*arguments, "--force")
    assert load_bundle(tmp_path / "out").manifest.defaults.min_score == 0.5


@pytest.mark.parametrize(
    ("matched", "boxes", "verdict"),
    [(1, 1, "Not checked, for want"), (0, 7, "WARNING: only"), (10, 10, "Checked:")],
)
def test_a_few_boxes_do_not_pass_as_a_check(matched, boxes, verdict, folder, tmp_path, monkeypatch):
    counts = agreement.Agreement(6, boxes, matched, agreement.FLOAT)
    monkeypatch.setattr(import_verdict, "check_import", lambda *_: counts)
    assert f"\n{verdict}" in imported(folder / "yolov8", tmp_path / "out", "--precision", "fp16")


@pytest.mark.parametrize("kind", [TensorProto.UINT8, TensorProto.FLOAT])
def test_what_a_graph_does_to_its_pixels_moves_to_the_manifest(kind, folder, tmp_path):
    """Channels last, blue and red swapped, and normalised inside."""
    model = onnx.load(folder / "keypoints", "protobuf")
    constants = {
        "order": np.int64([2, 1, 0]),
        "mean": np.float32([90, 100, 110]),
        "std": np.float32(64),
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(v, name) for name, v in constants.items()
    )
    steps = [
        helper.make_node("Cast", ["photo"], ["a"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["a", "mean"], ["b"]),
        helper.make_node("Gather", ["b", "order"], ["c"], axis=3),
        helper.make_node("Div", ["c", "std"], ["d"]),
        helper.make_node("Transpose", ["d"], [model.graph.input[0].name], perm=[0, 3, 1, 2]),
    ]
    for step in reversed(steps):
        model.graph.node.insert(0, step)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("photo", kind, [1, *SIZE[::-1], 3]))
    onnx.save(model, tmp_path / "m.onnx")
    labels = "--labels", write_labels(tmp_path, "face")
    assert "Checked:" in imported(tmp_path / "m.onnx", tmp_path / "out", *labels, "--bgr")
    bundle, plain = load_bundle(tmp_path / "out"), load_bundle(folder / "bundles/keypoints")
    assert (bundle.manifest.input.mean, bundle.manifest.input.std) == ((110, 100, 90), (64, 64, 64))
    first, same = (onnx.load_model_from_string(each.network).graph for each in (bundle, plain))
    assert [node.op_type for node in first.node] == [node.op_type for node in same.node]
    weights = (
        {t.name: t.raw_data for t in g.initializer}[g.node[0].input[1]] for g in (first, same)
    )
    assert len(set(weights)) == 1


@pytest.mark.parametrize(
    ("ending", "widths", "cause"),
    [
        (lambda maps: maps[-1][0].mean((2, 3)), (9,), "looks like a classifier"),
        (lambda maps: made.yolox(maps[1:2]), (4, 1, CLASSES), "not YOLOX's or YuNet's"),
        (lambda maps: maps[1], (45,), "such as YOLOv2 or CenterNet"),
        (lambda maps: [x for (x,) in maps], (27,), "YOLOv3 to v7 without its box decoder"),
        (
            lambda maps: made.torchvision.ops.roi_align(maps[0][0], made.torch.ones(1, 5) * 0, 2),
            (9,),
            "two-stage detector",
        ),
        (
            lambda maps: made.torchvision_nms([(box.tanh(), kind) for box, kind in maps]),
            SSD["widths"],
            "decodes or scores its boxes in a way that ssdserve does not have",
        ),
    ],
)
def test_another_kind_of_model_is_named(ending, widths, cause, tmp_path):
    images = np.random.default_rng(0).normal(size=(2, 3, *SIZE[::-1])).astype(np.float32)
    made.export(tmp_path / "m.onnx", images, widths, [0] * len(widths), ending)
    assert cause in refused(
        tmp_path / "m.onnx", tmp_path, "--labels", write_labels(tmp_path, *NAMES), *PLAIN
    )
