"""Generated ONNX files in each layout, served and compared with the file in ONNX Runtime."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.engines.large_values import large_values_of
from ssdserve.models.importers.onnx import reader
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
from tests.models.importers.tiny_onnx import (
    ANCHORS,
    MEAN,
    NAMES,
    STD,
    Export,
    detection_api_export,
    without_names,
)
from tests.support.tiny_model import SIDE

NORMALISED = "--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))
RAW = "--anchors", "anchors.csv", "--variances", "0.1,0.2", "--box-order", "xy"


def decoded(e):
    return (e.add("Sigmoid", "scores"), e.decoded()), ()


def in_pixels(e):
    return (e.decoded(ANCHORS * SIDE), e.add("Sigmoid", "scores")), ()


def raw(_e):
    return ("boxes", "scores"), (*RAW, "--activation", "sigmoid")


def one_table(e):
    return [e.add("Concat", "boxes", e.add("Sigmoid", "scores"), axis=2)], RAW


def classes_first(e):
    outputs = [e.add("Transpose", x, perm=[0, 2, 1]) for x in ("boxes", e.add("Sigmoid", "scores"))]
    return outputs, RAW


def channels_last(e):
    e.input = helper.make_tensor_value_info("photo", TensorProto.FLOAT, [1, SIDE, SIDE, 3])
    e.add("Transpose", "photo", perm=[0, 3, 1, 2], output="images")
    return decoded(e)


def any_size(e):
    e.input = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["n", 3, "h", "w"])
    return decoded(e)[0], ("--size", SIDE)


def blue_first(e):
    stem = next(each for each in e.graph.initializer if list(each.dims) == [8, 3, 3, 3])
    stem.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stem)[:, ::-1], stem.name))
    return decoded(e)[0], ("--bgr",)


def unknown_decoder(e):
    """It clamps, so it is not the usual one, and stays in the network."""
    boxes = e.add("Clip", e.decoded(), np.float32(-0.2), np.float32(1.05))
    return (boxes, e.add("Sigmoid", "scores")), ("--boxes", "corners", "--box-order", "xy")


def overflowing(e):
    """The same function, by way of values that half precision cannot hold."""
    convolutions = [node for node in e.graph.node if node.op_type == "Conv"]
    x = convolutions[1].input[0]
    for kind in ("Mul", "Mul", "Div", "Div"):
        x = e.add("Abs", e.add(kind, x, np.float32(250)))
    convolutions[1].input[0] = x
    return decoded(e)


def cancelling(e):
    """The same function again, as the small difference of two large terms."""
    last = [node for node in e.graph.node if node.op_type == "Conv"][-1]
    tensor = next(each for each in e.graph.initializer if each.name == last.input[1])
    weights = numpy_helper.to_array(tensor)
    both = np.concatenate([weights + 500, np.full_like(weights, -500)], axis=1)
    tensor.CopyFrom(numpy_helper.from_array(both, tensor.name))
    last.input[0] = e.add("Concat", last.input[0], last.input[0], axis=1)
    return decoded(e)


LAYOUTS = [
    *(decoded, in_pixels, raw, classes_first, channels_last, any_size, blue_first),
    *(one_table, unknown_decoder, overflowing, cancelling),
]


def export(layout, path):
    e = Export()
    outputs, flags = layout(e)
    e.save(path, *outputs)
    return flags


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    labels = "--labels", write_labels(folder, *NAMES)
    np.savetxt(folder / "anchors.csv", ANCHORS, delimiter=",")
    imports = {
        each.__name__: (*NORMALISED, *export(each, folder / each.__name__)) for each in LAYOUTS
    }
    for centres in ("asymmetric", "half_pixel"):
        without_names(detection_api_export(folder / f"{centres}.onnx", centres), folder / centres)
        imports[centres] = ()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, flags in imports.items():
            assert "Checked:" in imported(name, folder / "bundles" / name, *labels, *flags)
    return folder


@pytest.fixture(scope="module", params=DEVICES)
def client(request, folder):
    with serving(folder / "bundles", request.param) as client:
        yield client


@pytest.fixture
def labels(tmp_path):
    return "--labels", write_labels(tmp_path, *NAMES)


def named(rows):
    return rows[rows[:, 5] != NAMES.index("???")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_one_network_gives_its_boxes(layout, folder, client, pictures):
    model, expected = references.session(folder / "decoded"), []
    for path in pictures:
        image = (references.resized(np.float32(pixels_of(path)), SIDE, SIDE) - MEAN) / STD
        scores, boxes = model.run(None, {"images": np.float32(image).transpose(2, 0, 1)[None]})
        expected.append(named(references.per_class_nms(boxes[0], scores[0], 0.3, 0.5)))
    found = served_rows(client, pictures, layout.__name__, min_score=0.3)
    assert_same_boxes(expected, found, threshold=0.3, at_least=50)


@pytest.mark.parametrize("centres", ["asymmetric", "half_pixel"])
def test_a_detection_api_export_is_cut_by_its_structure(centres, folder, client, pictures):
    run = references.uncut_export(folder / f"{centres}.onnx")
    # The file's 20 places go to its placeholder class too, so ask for no more than it has left.
    expected = [named(run(pixels_of(path))) for path in pictures]
    found = served_rows(client, pictures, centres, min_score=0.3)
    found = [ours[: len(theirs)] for ours, theirs in zip(found, expected, strict=True)]
    assert_same_boxes(expected, found, threshold=0.3, at_least=50)


def test_a_detection_api_export_gives_up_its_settings(folder):
    bundle = load_bundle(folder / "bundles/asymmetric")
    spec, head, defaults = bundle.manifest.input, bundle.manifest.head, bundle.manifest.defaults
    assert (spec.mean, spec.std, spec.resize.centres) == (MEAN, STD, "legacy")
    assert (head.order, head.variances) == ("yx", (0.125, 0.125, 0.25, 0.25))
    assert (head.activation, head.clip_before_nms, head.max_per_class) == ("sigmoid", True, 6)
    assert (defaults.iou_threshold, defaults.max_detections) == (0.4, 100)
    np.testing.assert_allclose(bundle.anchors, ANCHORS, atol=1e-6)


def test_only_networks_that_fp16_would_spoil_run_in_fp32(folder):
    precisions = {
        each.name: load_bundle(each).manifest.precision for each in folder.glob("bundles/*")
    }
    assert {name for name, each in precisions.items() if each == "fp32"} == {
        "overflowing",
        "cancelling",
    }
    assert large_values_of(load_bundle(folder / "bundles/overflowing"))  # only those need it
    assert not large_values_of(load_bundle(folder / "bundles/cancelling"))


def test_raw_heads_are_asked_for_everything_at_once(folder, tmp_path):
    error = refused(folder / "raw", tmp_path)
    for flag in "labels", "mean 127 --std 128", "anchors", "variances", "box-order", "activation":
        assert f"--{flag}" in error


def test_a_free_input_size_is_asked_for(folder, tmp_path, labels):
    assert "--size" in refused(folder / "any_size", tmp_path, *labels, *NORMALISED)


def test_an_unknown_decoder_is_asked_about(folder, tmp_path, labels):
    assert "--boxes corners" in refused(folder / "unknown_decoder", tmp_path, *labels, *NORMALISED)


def test_a_flag_that_would_do_nothing_is_an_error(folder, tmp_path, labels):
    error = refused(folder / "asymmetric", tmp_path, *labels, *NORMALISED)
    assert "--mean does not apply to this model" in error


def test_the_wrong_number_of_anchors(folder, tmp_path, labels):
    (tmp_path / "a.json").write_text(json.dumps({"layers": [{"step": 8, "min_sizes": [9]}]}))
    flags = *labels, *NORMALISED, *RAW[2:], "--anchors", tmp_path / "a.json"
    error = refused(folder / "classes_first", tmp_path, *flags)
    assert "gives 36 anchors, but the model has 90" in error


@pytest.mark.parametrize("scale", [[0.4, 0.4], [1, 0.5], [1.9, 1.9]])
def test_anchors_that_do_not_cover_the_input(scale, folder, tmp_path, labels):
    np.save(tmp_path / "a.npy", ANCHORS * np.tile(scale, 2))
    flags = *labels, *NORMALISED, *RAW[2:], "--anchors", tmp_path / "a.npy"
    assert "do not cover the model's input" in refused(folder / "classes_first", tmp_path, *flags)


def with_quantised_anchors(path, reach):
    """`reach` takes the table of whole numbers to the tensor that is dequantised."""
    e = Export()
    corners = np.hstack([ANCHORS[:, :2] - ANCHORS[:, 2:] / 2, ANCHORS[:, :2] + ANCHORS[:, 2:] / 2])
    whole = np.int8(np.rint(corners[None] * 100) - 50)
    anchors = e.add("DequantizeLinear", reach(e, whole), np.float32(0.01), np.int8(-50))
    e.save(path, "boxes", e.add("Sigmoid", "scores"), anchors)
    return path


def tiled(e, whole):
    batch = e.slice(e.add("Shape", "images"), 0, 1, 0)
    return e.add("Tile", whole, e.add("Concat", batch, np.int64([1, 1]), axis=0))


def joined(e, whole):
    return e.add("Concat", whole[:, :7], tiled(e, whole[:, 7:]), axis=1)


def turned(e, whole):
    return e.add("Transpose", whole.transpose(0, 2, 1).copy(), perm=[0, 2, 1])


@pytest.mark.parametrize("reach", [tiled, joined, turned])
def test_quantised_constants_are_real_wherever_they_are_dequantised(reach, tmp_path, labels):
    source = with_quantised_anchors(tmp_path / "m.onnx", reach)
    assert "Checked:" in imported(source, tmp_path / "out", *labels, *NORMALISED)
    np.testing.assert_allclose(load_bundle(tmp_path / "out").anchors, ANCHORS, atol=0.011)


def test_the_check_takes_anchors_from_the_file_itself(tmp_path, labels, monkeypatch):
    read = reader.in_floats

    def misread(model):
        model = read(model)
        for tensor in (each for each in model.graph.initializer if each.dims[-1:] == [4]):
            if len(tensor.dims) == 3:
                wrong = numpy_helper.to_array(tensor) * np.float32(0.95)
                tensor.CopyFrom(numpy_helper.from_array(wrong, tensor.name))
        return model

    source = with_quantised_anchors(tmp_path / "m.onnx", tiled)
    monkeypatch.setattr(reader, "in_floats", misread)
    assert "own runtime gives other values" in refused(source, tmp_path, *labels, *NORMALISED)


def normalising(path, kind):
    e = Export()
    e.input = helper.make_tensor_value_info("photo", kind, [1, 3, SIDE, SIDE])
    if kind == TensorProto.FLOAT:
        e.add("Div", e.add("Sub", "photo", np.float32(127)), np.float32(127.5), output="images")
    else:
        zero = np.uint8(127) if kind == TensorProto.UINT8 else np.int8(-1)
        real = e.add("DequantizeLinear", "photo", np.float32(1 / 127.5), zero)
        whole = e.add("QuantizeLinear", real, np.float32(1 / 127.5), np.int8(-1))
        e.add("DequantizeLinear", whole, np.float32(1 / 127.5), np.int8(-1), output="images")
    return e.save(path, *decoded(e)[0])


@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.UINT8, TensorProto.INT8])
@pytest.mark.parametrize("flags", [(), ("--mean", 127, "--std", 127.5)])
def test_pixels_are_normalised_once(kind, flags, tmp_path, labels):
    report = imported(normalising(tmp_path / "m.onnx", kind), tmp_path / "out", *labels, *flags)
    assert "mean 127, std 127.5" in report and "Checked:" in report


def test_a_normalisation_that_leaves_nothing_of_the_photo(folder, tmp_path, labels):
    source = normalising(tmp_path / "m.onnx", TensorProto.FLOAT)
    assert "normalises inside" in refused(source, tmp_path, *labels, "--mean", 0, "--std", 255)
    error = refused(folder / "decoded", tmp_path, *labels, "--mean", 1270, "--std", 128)
    assert "Check --mean and --std" in error


def test_flags_set_the_letterbox(folder, tmp_path, labels):
    flags = *labels, *NORMALISED, "--fill", "1,2,3", "--placement", "top_left"
    assert "--fit letterbox" in refused(folder / "decoded", tmp_path, *flags)
    report = imported(folder / "decoded", tmp_path / "out", *flags, "--fit", "letterbox")
    assert "letterbox (top_left, fill 1,2,3)" in report
    resize = load_bundle(tmp_path / "out").manifest.input.resize
    assert (resize.fit, resize.fill, resize.placement) == ("letterbox", (1, 2, 3), "top_left")


def test_a_resize_that_the_server_cannot_copy_is_refused(tmp_path, labels):
    source = detection_api_export(tmp_path / "m.onnx", mode="cubic")
    assert "unsupported preprocessing" in refused(source, tmp_path, *labels)


@pytest.mark.parametrize(("domain", "named_as"), [("", "Mystery"), ("acme", "acme.Mystery")])
def test_an_unsupported_operator_is_named(tmp_path, labels, domain, named_as):
    e = Export()
    source = e.save(tmp_path / "m.onnx", "boxes", e.add("Mystery", "scores", domain=domain))
    assert f"unsupported operator {named_as}" in refused(source, tmp_path, *labels, *NORMALISED)


def test_weights_that_do_not_fill_their_shape(folder, tmp_path, labels):
    model = onnx.load(folder / "decoded", "protobuf")
    next(each for each in model.graph.initializer if len(each.dims) == 4).dims[0] += 1
    onnx.save(model, tmp_path / "m.onnx")
    assert "m.onnx is damaged" in refused(tmp_path / "m.onnx", tmp_path, *labels, *NORMALISED)


def test_weights_beside_the_file_are_taken_in(folder, tmp_path, labels):
    beside = {"save_as_external_data": True, "location": "m.data", "size_threshold": 100}
    onnx.save(onnx.load(folder / "decoded", "protobuf"), tmp_path / "m.onnx", **beside)
    assert "Checked:" in imported(tmp_path / "m.onnx", tmp_path / "out", *labels, *NORMALISED)
    (tmp_path / "m.data").unlink()
    assert load_bundle(tmp_path / "out").network == load_bundle(folder / "bundles/decoded").network
    assert "keeps beside it" in refused(tmp_path / "m.onnx", tmp_path, *labels, *NORMALISED)


@pytest.fixture
def stored(folder, tmp_path):
    """A model and its weights, in a folder of their own."""
    (tmp_path / "blobs").mkdir(), (tmp_path / "snapshot").mkdir()
    beside = {"save_as_external_data": True, "location": "m.data", "size_threshold": 100}
    onnx.save(onnx.load(folder / "decoded", "protobuf"), tmp_path / "blobs/m.onnx", **beside)
    return tmp_path / "blobs/m.onnx", tmp_path / "blobs/m.data"


@pytest.mark.parametrize(
    ("for_model", "for_weights"),
    [(os.symlink, os.symlink), (shutil.copy, os.symlink), (os.link, os.link), (os.symlink, None)],
)
def test_weights_may_be_links(for_model, for_weights, stored, folder, tmp_path, labels):
    for_model(stored[0], tmp_path / "snapshot/m.onnx")
    if for_weights:
        for_weights(stored[1].rename(tmp_path / "blobs/3fa9"), tmp_path / "snapshot/m.data")
    imported(tmp_path / "snapshot/m.onnx", tmp_path / "out", *labels, *NORMALISED, "--no-check")
    assert load_bundle(tmp_path / "out").network == load_bundle(folder / "bundles/decoded").network


def test_a_model_cannot_take_in_some_other_file(stored, tmp_path, labels):
    source = tmp_path / "snapshot/m.onnx"
    (tmp_path / "diary").write_bytes(stored[1].read_bytes() + b"and more")
    (tmp_path / "snapshot/m.data").symlink_to(tmp_path / "diary")
    shutil.copy(stored[0], source)
    assert "not as long as its weights" in refused(source, tmp_path, *labels, *NORMALISED)
    source.write_bytes(stored[0].read_bytes().replace(b"m.data", b"../abc"))
    assert "outside its folder" in refused(source, tmp_path, *labels, *NORMALISED)
    stored[1].write_bytes(stored[1].read_bytes()[:-9])
    assert "cut short" in refused(stored[0], tmp_path, *labels, *NORMALISED)
