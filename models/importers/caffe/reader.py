"""Reads Caffe SSDs: those that end in DetectionOutput, and those that end at raw heads."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.caffe.files import Prototxt, Weights, read_prototxt, read_weights
from ssdserve.models.importers.caffe.operators import Mismatch, operators
from ssdserve.models.importers.settings import ASK_LABELS, ImportSettings, ask_for
from ssdserve.models.importers.source import Found, Reference, RunSource, Source, SourceNetwork
from ssdserve.models.importers.translation import priors
from ssdserve.models.importers.translation.handover import to_source
from ssdserve.models.importers.translation.nodes import Translation, explained, read_companion
from ssdserve.models.importers.translation.tracer import GraphTracer
from ssdserve.schema.model_spec import Defaults

_LAYER = b"\xa2\x06"  # the tag of a net's field 100
_GRAPH = re.compile(rb"^\s*layers?\s*:?\s*\{\s*(#.*\s*)*(name|type|bottom|top)\s*:", re.MULTILINE)
_ASK_NORMALISATION = (
    "--mean and --std, as R,G,B, though Caffe lists blue first. The original SSD: "
    "--mean 123,117,104 --std 1. MobileNet-SSD: --mean 127.5 --std 127.5"
)


def recognises(path: Path, data: bytes) -> bool:
    after_name = data[2 + data[1] :][:2] if data[:1] == b"\n" and len(data) > 2 else data[:2]
    binary = b"\0" in data[:65536]
    return after_name == _LAYER or (binary and path.suffix == ".caffemodel") or _is_graph(data)


def read(path: Path, data: bytes, settings: ImportSettings) -> Source:
    if _is_graph(data):
        if not path.with_suffix(".caffemodel").is_file():
            raise SetupError(
                f"{path} is a Caffe graph, without weights. "
                f"Import the .caffemodel, with --graph {path} if it is not beside it."
            )
        path, graphs = path.with_suffix(".caffemodel"), [path]
        data = read_companion(path)
    else:
        graphs = [settings.graph] if settings.graph else _graphs_beside(path)
    with explained(f"{path} is damaged or cut short"):
        weights = read_weights(data)

    fitting, failures = {}, []
    for graph in graphs:
        try:
            fitting[graph] = _network(path, weights, graph, settings)
        except SetupError as error:
            failures.append(str(error))
    if not fitting:
        raise SetupError("\n".join(failures))
    if len(fitting) > 1:
        names = " and ".join(graph.name for graph in fitting)
        raise SetupError(f"{names} all fit {path.name}: choose one with --graph")
    (network,) = fitting.values()
    if network.anchors is not None and not (network.mean or settings.mean):
        raise ask_for(*[ASK_LABELS] * (not settings.labels), _ASK_NORMALISATION)
    return to_source(network, settings)


def _is_graph(data: bytes) -> bool:
    return b"\0" not in data[:65536] and bool(_GRAPH.search(data[:65536]))


def _graphs_beside(path: Path) -> list[Path]:
    """The one of the same name, or else all."""
    graphs = sorted([*path.parent.glob("*.prototxt"), *path.parent.glob("*.prototxt.txt")])
    if not graphs:
        raise SetupError(
            f"{path} holds a Caffe model's weights. "
            "Put its deploy .prototxt beside it, or name that with --graph."
        )
    return [each for each in graphs if each.name.startswith(f"{path.stem}.prototxt")][:1] or graphs


def _network(path: Path, weights: Weights, graph: Path, settings: ImportSettings) -> SourceNetwork:
    text = read_companion(graph)
    try:
        with explained(f"cannot use the graph {graph}"):
            if not _is_graph(text):
                raise ValueError("it is no Caffe .prototxt in UTF-8")
            prototxt = read_prototxt(text.decode("utf-8-sig", errors="replace"))
            shape = [1, 3, *settings.size[::-1]] if settings.size else prototxt.shape
            fields, ends = _translate(prototxt, GraphTracer(shape), weights)
    except Mismatch as error:
        raise SetupError(f"{graph} is not the graph of {path.name}: {error}") from error
    notes = [f"The graph is {graph.name}."]
    if "anchors" in fields:
        # Raw heads come from converters, and keep the channel order of wherever they were trained.
        fields["bgr"] = True
        notes.append("Priors and NMS options are its own. Caffe takes blue first (or give --rgb).")
    if weights.normalisation:  # it was trained in Caffe
        fields["bgr"] = True
    if weights.normalisation and not settings.mean:
        mean, scale = weights.normalisation
        fields["mean"] = tuple(map(priors.tidy, np.broadcast_to(mean, 3)[::-1]))
        fields["std"] = (priors.tidy(1 / (scale or 1)),) * 3
        notes.append("Mean and std are those of its training, which the weights' file records.")
    start = partial(_start_opencv, graph, path, ends, "anchors" in fields)
    reference = Reference("OpenCV 4", start, fields.get("defaults", Defaults()))
    return SourceNetwork("Caffe SSD", reference=reference, notes=tuple(notes), **fields)


def _translate(
    prototxt: Prototxt, t: GraphTracer, weights: Weights
) -> tuple[dict[str, Any], list[str]]:
    """A SourceNetwork's fields, and the names of the last layers."""
    translation = Translation("Caffe", t, prototxt.nodes, operators(weights.blobs))
    for node in prototxt.nodes.values():
        if node.kind == "DetectionOutput":
            return priors.detection_output(t, node, translation.values(node.inputs)), [node.name]
    ports = list(prototxt.outputs.values())
    names = [f"{name}/output" for name in prototxt.outputs]
    model = t.model(dict(zip(names, translation.values(ports), strict=True)))
    return {"model": model}, [prototxt.nodes[key].name for key, _ in ports]  # type: ignore[index]


def _start_opencv(graph: Path, weights: Path, ends: list[str], detects: bool) -> RunSource:
    import cv2

    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        raise ModuleNotFoundError("OpenCV 5 cannot read Caffe")
    problem = "OpenCV cannot run the files (--no-check skips it)"
    try:
        net = cv2.dnn.readNetFromCaffe(str(graph), str(weights))
    except cv2.error as error:
        raise SetupError(f"{problem}: {error}") from error

    def run(_photo: np.ndarray, image: np.ndarray) -> Found | list[np.ndarray]:
        net.setInput(np.ascontiguousarray(image[None]))
        try:
            outputs = list(net.forward(ends))
        except cv2.error as error:
            raise SetupError(f"{problem}: {error}") from error
        return priors.detections(outputs[0]) if detects else outputs

    return run
