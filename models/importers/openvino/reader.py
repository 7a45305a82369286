"""Reads OpenVINO SSDs: those that end in DetectionOutput, and those that end at their heads."""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.labels.files import label_rows
from ssdserve.models.importers.openvino.files import Graph, extent, read_constant, read_graph
from ssdserve.models.importers.openvino.operators import OPERATORS
from ssdserve.models.importers.settings import ImportSettings, ask_for
from ssdserve.models.importers.source import (
    Found,
    Network,
    Reference,
    RunSource,
    Source,
    not_a_detector,
)
from ssdserve.models.importers.translation import priors
from ssdserve.models.importers.translation.handover import to_source
from ssdserve.models.importers.translation.nodes import (
    Translation,
    explained,
    read_companion,
    upstream,
)
from ssdserve.models.importers.translation.tracer import Tracer
from ssdserve.schema.model_spec import Defaults

_GRAPH = re.compile(rb"[^<]{0,8}(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<net\s")


def recognises(path: Path, data: bytes) -> bool:
    return bool(_GRAPH.match(data)) or (
        path.suffix == ".bin" and path.with_suffix(".xml").is_file()
    )


def read(path: Path, data: bytes, settings: ImportSettings) -> Source:
    if _GRAPH.match(data):
        settings.refuse("it is the graph itself", "graph")
        xml, path, weights = path, path.with_suffix(".bin"), None
    else:
        xml, weights = settings.graph or path.with_suffix(".xml"), data
    with explained(f"{xml} is damaged or cut short"):
        graph = read_graph(read_companion(xml))
        weights = read_companion(path) if weights is None else weights
        # Nothing in the .bin tells whose it is, but its length.
        if not 0 <= len(weights) - extent(graph) < 64:
            raise SetupError(
                f"{path} is cut short, or is another model's: "
                f"it has {len(weights)} bytes, and {xml.name} needs {extent(graph)}"
            )
        network = _network(graph, weights, settings, partial(_start_openvino, xml, path))
    return to_source(network, settings)


def _network(graph: Graph, weights: bytes, settings: ImportSettings, start: Any) -> Network:
    t = Tracer(_input_shape(graph.shape, settings.size))
    constants = {"Const": lambda _t, node: read_constant(node, weights)}
    translation = Translation("OpenVINO", t, graph.nodes, OPERATORS | constants)
    detectors = {
        graph.nodes[key]: at
        for at, port in enumerate(graph.outputs)
        for key in upstream(graph.nodes, [port])
        if graph.nodes[key].kind == "DetectionOutput"
    }
    arrange: Callable[[list[np.ndarray]], Any] = list
    if len(detectors) > 1:
        raise not_a_detector(f"it has {len(detectors)} DetectionOutput layers, not one")
    if detectors:
        ((last, output),) = detectors.items()
        fields = priors.detection_output(t, last, translation.values(last.inputs))
        arrange = partial(_detections, output, int(last.flag("decrease_label_id")))
        bgr = _takes_blue_first(graph.facts)
        note = (
            "Priors and NMS options are its own. Unless flags say otherwise, it takes "
            f"{'BGR' if bgr else 'RGB'} in 0 to 255 and normalises inside."
        )
        fields |= {"bgr": bgr, "mean": (0.0,) * 3, "std": (1.0,) * 3, "notes": (note,)}
    else:
        values = translation.values(graph.outputs)
        fields = {"model": t.model({f"output {at}": x for at, x in enumerate(values)})}
    if names := graph.facts.get("labels", "").split():
        fields["labels"] = label_rows(names, "the labels inside the model")
    quantised = any(node.kind == "FakeQuantize" for node in graph.nodes.values())
    start = partial(start, t.image.shape, arrange)
    reference = Reference("OpenVINO", start, fields.get("defaults", Defaults()), quantised)
    return Network("OpenVINO SSD" + ", quantised" * quantised, reference=reference, **fields)


def _takes_blue_first(facts: dict[str, str]) -> bool:
    """A converter keeps the source's channel order, unless it is told to reverse it."""
    if facts.get("reverse_input_channels", "").lower() == "true":
        return True
    return not (
        facts.get("framework") in ("tf", "mxnet")
        or facts.get("input_model", "").endswith((".pb", ".tflite", ".params"))
        or facts.get("saved_model_dir")
        or facts.get("tensorflow_object_detection_api_pipeline_config")
    )


def _input_shape(shape: list[int], size: tuple[int, int] | None) -> list[int]:
    if len(shape) != 4:
        return shape
    sides = slice(2, 4) if shape[1] == 3 else slice(1, 3)
    if all(shape[sides]):
        if size not in (None, tuple(shape[sides][::-1])):
            raise SetupError(
                "--size does not fit: the model takes only {1}x{0}".format(*shape[sides])
            )
        return shape
    if not size:
        raise ask_for("--size WIDTHxHEIGHT: the input size that it was trained at")
    return [1, 3, *size[::-1]] if shape[1] == 3 else [1, *size[::-1], shape[3]]


def _detections(output: int, first_label: int, outputs: list[np.ndarray]) -> Found:
    return priors.detections(outputs[output], first_label)


def _start_openvino(
    xml: Path, weights: Path, shape: tuple[int, ...], arrange: Callable
) -> RunSource:
    # Importing OpenVINO reports to Intel, unless its telemetry package seems to be missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    problem = "OpenVINO cannot run the files (--no-check skips it)"
    with explained(problem):
        model = core.read_model(xml, weights)
        if model.inputs[0].partial_shape.compatible(openvino.PartialShape(shape)) is False:
            model.reshape(list(shape))
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(_photo: np.ndarray, image: np.ndarray) -> Found | list[np.ndarray]:
        if compiled.inputs[0].element_type.is_integral():
            image = np.rint(image)
        with explained(problem):
            results = compiled((image if shape[1] == 3 else image.transpose(1, 2, 0))[None])
        return arrange([value.astype(np.float32) for value in results.values()])

    return run
