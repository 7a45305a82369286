"""Small seeded Caffe, MXNet, OpenVINO and MediaPipe files, against their own runtimes' answers.

The files in recorded/ and the answers beside them are written by the scripts in makers/.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ssdserve.models.bundle.store import load_bundle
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

RECORDED = Path(__file__).with_name("recorded")
VGG_MEAN = "--mean", "123,117,104", "--std", 1
CASES = {
    "caffe_vgg": (".caffemodel", *VGG_MEAN),
    "caffe_mobile": (".caffemodel", *VGG_MEAN),
    "caffe_corner": (".prototxt", *VGG_MEAN),
    "caffe_rare": (".caffemodel", *VGG_MEAN),
    "mxnet_rare": ("-0000.params", "--size", "43x35"),
    "mxnet_deploy": ("-0000.params", "--size", "43x35"),
    "mxnet_training": ("-0000.params", "--size", "40x40"),
    "gluon": ("-0000.params", "--size", "40x32"),
    "gluon_minimal": ("-0000.params", "--size", "40x32"),
    "openvino_caffe": (".xml",),
    "openvino_mxnet": (".bin",),
    "openvino_quantised": (".xml",),
    "openvino_rare": (".xml",),
}


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return "--labels", write_labels(tmp_path_factory.mktemp("labels"), "ant", "bee", "cow")


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, labels):
    folder = tmp_path_factory.mktemp("recorded")
    for name, (ending, *flags) in CASES.items():
        imported(RECORDED / f"{name}{ending}", folder / name, *labels, *flags, "--no-check")
    imported(RECORDED / "model_maker.tflite", folder / "model_maker", "--no-check")
    return folder


@pytest.fixture(scope="module", params=DEVICES)
def client(request, bundles):
    with serving(bundles, request.param) as client:
        yield client


def answers(name):
    rows = json.loads((RECORDED / f"{name}.json").read_text())
    return [np.reshape(each, (-1, 6)) for each in rows.values()]


def copied(folder, pattern):
    return [Path(shutil.copy(path, folder)) for path in sorted(RECORDED.glob(pattern))]


@pytest.mark.parametrize("name", CASES)
def test_served_boxes_are_the_runtimes(name, client, pictures):
    assert_same_boxes(answers(name), served_rows(client, pictures, name), 0.5, at_least=50)


def test_mediapipes_metadata_needs_no_flags(client, bundles, pictures):
    large = [pixels_of(path).repeat(8, 0).repeat(8, 1) for path in pictures]
    assert_same_boxes(answers("model_maker"), served_rows(client, large, "model_maker"), 0.5, 50)
    classes = load_bundle(bundles / "model_maker").manifest.classes
    assert [each.label for each in classes] == ["ant", "bee", "cow"]  # and not the German ones


def test_a_symbol_cut_ahead_of_its_decoder_keeps_its_anchors(labels, bundles, tmp_path):
    weights, graph = copied(tmp_path, "mxnet_deploy-*")
    symbol = json.loads(graph.read_text())
    graph.write_text(json.dumps(symbol | {"heads": symbol["nodes"][-1]["inputs"]}))
    imported(weights, tmp_path / "cut", *labels, *VGG_MEAN, "--size", "43x35")
    cut, whole = load_bundle(tmp_path / "cut"), load_bundle(bundles / "mxnet_deploy")
    np.testing.assert_allclose(cut.anchors, whole.anchors, atol=1e-6)
    for field in ("activation", "coding", "variances"):
        assert getattr(cut.manifest.head, field) == getattr(whole.manifest.head, field)


def test_the_import_checks_against_openvino(labels, tmp_path):
    pytest.importorskip("openvino._pyopenvino")
    assert "Checked:" in imported(RECORDED / "openvino_mxnet.xml", tmp_path / "out", *labels)


@pytest.mark.parametrize(
    ("facts", "order"),
    [
        ('<framework value="caffe"/>', "BGR"),
        ('<framework value="tf"/><reverse_input_channels value="False"/>', "RGB"),
        ('<input_model value="DIR/a.pb"/>', "RGB"),
        ('<input_model value="DIR/a.pb"/><reverse_input_channels value="True"/>', "BGR"),
    ],
)
def test_an_irs_channel_order_follows_its_converters_record(facts, order, labels, tmp_path):
    _, _, graph = copied(tmp_path, "openvino_caffe.*")
    record = f"<meta_data><cli_parameters>{facts}</cli_parameters></meta_data></net>"
    graph.write_text(graph.read_text().replace("</net>", record))
    assert f"43×35 {order}" in imported(graph, tmp_path / "out", *labels, "--no-check")


def test_caffes_graph_is_the_one_beside_it_that_fits(labels, tmp_path):
    (weights,) = copied(tmp_path, "caffe_vgg.caffemodel")
    flags = *labels, *VGG_MEAN
    assert "Put its deploy .prototxt beside it" in refused(weights, tmp_path, *flags)
    copied(tmp_path, "caffe_mobile.prototxt")
    assert "is not the graph of caffe_vgg.caffemodel: the layer 'a'" in refused(
        weights, tmp_path, *flags
    )
    text = (RECORDED / "caffe_vgg.prototxt").read_text()
    (tmp_path / "deploy.prototxt.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert "The graph is deploy.prototxt.txt" in imported(weights, tmp_path / "a", *flags)
    (other,) = copied(tmp_path, "caffe_corner.prototxt")
    assert "choose one with --graph" in refused(weights, tmp_path, *flags)
    assert other.name in imported(weights, tmp_path / "b", *flags, "--graph", other)


def test_caffe_is_asked_for_labels_and_its_mean_at_once(tmp_path):
    error = refused(RECORDED / "caffe_vgg.caffemodel", tmp_path)
    assert "--labels" in error and "as R,G,B" in error


def test_sagemakers_files_tell_the_size(labels, bundles, tmp_path):
    weights, _ = copied(tmp_path, "mxnet_training-*")
    assert "--size" in refused(weights, tmp_path, *labels)
    (tmp_path / "hyperparams.json").write_text('{"image_shape": "40", "num_classes": "3"}')
    imported(weights, tmp_path / "mxnet_training", *labels)
    ours, given = (load_bundle(each / "mxnet_training") for each in (tmp_path, bundles))
    assert ours.version == given.version


@pytest.mark.parametrize(
    ("source", "graph", "cause"),
    [
        ("mxnet_deploy-0000.params", "gluon-symbol.json", "do not belong together"),
        ("mxnet_deploy-0000.params", "caffe_vgg.prototxt", "cannot use the symbol"),
        ("caffe_vgg.caffemodel", "gluon-symbol.json", "is no Caffe .prototxt"),
        ("openvino_caffe.bin", "openvino_mxnet.xml", "is cut short, or is another model's"),
        ("openvino_mxnet.bin", "openvino_caffe.xml", "is cut short, or is another model's"),
        ("gluon-symbol.json", "gluon-symbol.json", "Import its .params file"),
    ],
)
def test_files_that_do_not_go_together(source, graph, cause, labels, tmp_path):
    assert cause in refused(RECORDED / source, tmp_path, *labels, "--graph", RECORDED / graph)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("caffe_vgg", '"ReLU"', '"Python"', "unsupported Caffe operator: Python"),
        ("caffe_vgg", '"ReLU"', '"AnnotatedData"', "it is a training graph"),
        ("caffe_vgg", "share_location: true", "share_location: false", "a box for each class"),
        ("caffe_vgg", "aspect_ratio: 2", "", "do not fit its"),
        ("caffe_vgg", "pad: 2", "pad: 99999", "a tensor of shape"),
        ("gluon", '"Pooling"', '"Custom"', "unsupported MXNet operator: Custom"),
        ("openvino_caffe", 'version="11"', 'version="7"', "OpenVINO IR version 7"),
        ("openvino_caffe", '"HSwish"', '"Proposal"', "unsupported OpenVINO operator: Proposal"),
    ],
)
def test_what_is_not_supported_is_named(name, old, new, cause, labels, tmp_path):
    files = copied(tmp_path, f"{name}[.-]*")
    (graph,) = (each for each in files if each.name.endswith(("txt", "xml", "symbol.json")))
    graph.write_text(graph.read_text().replace(old, new))
    ending, *flags = CASES[name]
    assert cause in refused(tmp_path / f"{name}{ending}", tmp_path, *labels, *flags)
