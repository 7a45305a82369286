"""Reads OpenVINO detectors, which end in DetectionOutput, a choice of boxes, or their heads."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ssdserve.errors import SetupError
from ssdserve.models.importers.labels.files import label_rows
from ssdserve.models.importers.openvino.files import Graph, extent, read_constant, read_graph
from ssdserve.models.importers.openvino.operators import OPERATORS
from ssdserve.models.importers.settings import ImportSettings, ask_for
from ssdserve.models.importers.source import (
    Found,
    Reference,
    RunSource,
    Source,
    SourceNetwork,
    not_a_detector,
)
from ssdserve.models.importers.translation import priors
from ssdserve.models.importers.translation.ending import after_last_layers, find_choice, listed_rows
from ssdserve.models.importers.translation.handover import to_source
from ssdserve.models.importers.translation.nodes import (
    SourceNode,
    Translation,
    explained,
    read_companion,
    upstream,
)
from ssdserve.models.importers.translation.tracer import GraphTracer, Operand, Value
from ssdserve.models.importers.ultralytics import ExportFacts
from ssdserve.schema.model_spec import Defaults

_GRAPH = re.compile(rb"[^<]{0,8}(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<net\s")


@dataclass(frozen=True)
class _Quantisers:
    """The names of the FakeQuantize layers on activations, by what the bundle makes of them."""

    left_out: set[str] = field(default_factory=set)
    unrounded: set[str] = field(default_factory=set)  # it only clamps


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
        facts = _export_facts(xml, graph)
        shape = _input_shape(graph.shape, settings.size, facts.size)
        network = _network(graph, weights, GraphTracer(shape), partial(_start_openvino, xml, path))
    return to_source(facts.added_to(network), settings)


def _export_facts(xml: Path, graph: Graph) -> ExportFacts:
    """Ultralytics leaves them beside the graph. In it are only the names, with _ for a space."""
    names, beside = graph.facts.get("labels", "").split(), xml.with_name("metadata.yaml")
    if not graph.facts.get("model_type", "").lower().startswith("yolo"):
        return ExportFacts({})
    if beside.is_file():
        try:
            facts = yaml.safe_load(read_companion(beside))
        except yaml.YAMLError as error:
            raise SetupError(f"cannot read {beside}: {error}") from error
        stated = facts.get("names") if isinstance(facts, dict) else None
        # One that is another model's has other names.
        if (
            isinstance(stated, dict)
            and [str(x).replace(" ", "_") for x in stated.values()] == names
        ):
            return ExportFacts(facts)
    if graph.facts.get("resize_type") != "fit_to_window_letterbox":
        return ExportFacts({})
    return ExportFacts({"names": names, "stride": None, "task": "detect"})


def _network(graph: Graph, weights: bytes, t: GraphTracer, start: Any) -> SourceNetwork:
    steps, quantisers = graph.steps(), _Quantisers()
    ending = after_last_layers(list(steps.values()))
    last_nodes = {graph.nodes[key] for key, step in steps.items() if step in ending}

    def quantiser(t: GraphTracer, node: SourceNode, x: Operand, *ranges: Any) -> Any:
        """Its range is the widest that a few photos gave, and would only cap scores or shares."""
        of_scores = (node in last_nodes and not detectors) or _is_attention(x)
        if of_scores and all(map(np.array_equal, ranges, ranges[2:])):
            quantisers.left_out.add(node.name)
            return x
        if isinstance(x, Value):
            quantisers.unrounded.add(node.name)
        return OPERATORS[node.kind](t, node, x, *ranges)

    own: dict[str, Any] = {
        "Const": lambda _t, node: read_constant(node, weights),
        "FakeQuantize": quantiser,
    }
    translation = Translation("OpenVINO", t, graph.nodes, OPERATORS | own)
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
    elif choice := find_choice(list(steps.values()), graph.image):
        defaults = choice.defaults(translation.value, graph.output_shapes)
        fields = {"model": t.model_of(choice.outputs(translation.value)), "defaults": defaults}
        arrange = listed_rows
    else:
        fields = {"model": t.model_of(translation.values(graph.outputs))}
    if names := graph.facts.get("labels", "").split():
        fields["labels"] = label_rows(names, "the labels inside the model")
    quantised = any(node.kind == "FakeQuantize" for node in graph.nodes.values())
    start = partial(start, t.image.shape, arrange)
    in_floats = partial(start, quantisers) if quantised else None
    defaults = fields.get("defaults", Defaults())
    reference = Reference("OpenVINO", partial(start, _Quantisers()), defaults, quantised, in_floats)
    kind = "OpenVINO" + " SSD" * len(detectors) + ", quantised" * quantised
    return SourceNetwork(kind, reference=reference, **fields)


def _is_attention(x: Operand) -> bool:
    """Whether it is the shares of an attention, or the products that they are made of."""
    while isinstance(x, Value) and x.kind in ("Transpose", "Reshape"):
        x = x.inputs[0]
    if not isinstance(x, Value):
        return False
    of_activations = x.kind == "MatMul" and all(isinstance(each, Value) for each in x.inputs)
    return x.kind == "Softmax" or of_activations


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


def _input_shape(
    shape: list[int], size: tuple[int, int] | None, stated: tuple[int, int] | None
) -> list[int]:
    if len(shape) != 4:
        return shape
    sides = slice(2, 4) if shape[1] == 3 else slice(1, 3)
    if all(shape[sides]):
        if size not in (None, tuple(shape[sides][::-1])):
            raise SetupError(
                "--size does not fit: the model takes only {1}x{0}".format(*shape[sides])
            )
        return shape
    if not (size := size or stated):
        raise ask_for("--size WIDTHxHEIGHT: the input size that it was trained at")
    return [1, 3, *size[::-1]] if shape[1] == 3 else [1, *size[::-1], shape[3]]


def _detections(output: int, first_label: int, outputs: list[np.ndarray]) -> Found:
    return priors.detections(outputs[output], first_label)


def _start_openvino(
    xml: Path, weights: Path, shape: tuple[int, ...], arrange: Callable, quantisers: _Quantisers
) -> RunSource:
    # Importing OpenVINO reports to Intel, unless its telemetry package seems to be missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    problem = "OpenVINO cannot run the files (--no-check skips it)"
    with explained(problem):
        model = core.read_model(xml, weights)
        for node in model.get_ops():
            if node.get_friendly_name() in quantisers.left_out:
                node.output(0).replace(node.input_value(0))
            elif node.get_friendly_name() in quantisers.unrounded:
                node.set_attribute("levels", 2**22)
        if model.inputs[0].partial_shape != openvino.PartialShape(shape):
            model.reshape(list(shape))
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(_photo: np.ndarray, image: np.ndarray) -> Any:
        if compiled.inputs[0].element_type.is_integral():
            image = np.rint(image)
        with explained(problem):
            results = compiled((image if shape[1] == 3 else image.transpose(1, 2, 0))[None])
        return arrange([value.astype(np.float32) for value in results.values()])

    return run
