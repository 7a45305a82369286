"""Tells detection transformers apart by their layers, for what their files do not state."""

from dataclasses import dataclass

import onnx

from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.settings import IMAGENET_LEVELS, UNIT_LEVELS, Triple

_LEAST_PATCH = 8  # pixels; a convolutional backbone starts with a smaller stride


@dataclass(frozen=True)
class QueryFamily:
    name: str
    normalisation: tuple[Triple, Triple]
    size: tuple[int, int] | None  # for a file that takes any


def has_queries(model: onnx.ModelProto) -> bool:
    """Whether attention is followed by a dense layer, and that by attention again.

    The attention blocks in convolutional detectors such as YOLO11 are joined by convolutions.
    """
    computed = structure.computed(model)
    softmaxes = [node.output[0] for node in model.graph.node if node.op_type == "Softmax"]
    dense = [
        node.output[0]
        for node in structure.downstream(model, *softmaxes)
        if node.op_type in ("MatMul", "Gemm") and node.input[1] not in computed
    ]
    return any(node.op_type == "Softmax" for node in structure.downstream(model, *dense))


def query_family(model: onnx.ModelProto) -> QueryFamily:
    nodes = model.graph.node
    strides = (graph.attribute(node, "strides", [1]) for node in nodes if node.op_type == "Conv")
    if any(min(each) >= _LEAST_PATCH for each in strides):
        return QueryFamily("a DETR on a vision transformer", IMAGENET_LEVELS, None)
    choices = [name for node in nodes if node.op_type == "TopK" for name in node.output]
    decoder = {node.output[0]: node.op_type for node in structure.downstream(model, *choices)}
    if any(node.op_type == "GridSample" and node.output[0] not in decoder for node in nodes):
        return QueryFamily("Deformable DETR", IMAGENET_LEVELS, (800, 800))
    if "Softmax" in decoder.values():
        return QueryFamily("RT-DETR, D-FINE or DEIM", UNIT_LEVELS, (640, 640))
    return QueryFamily("DETR", IMAGENET_LEVELS, (800, 800))


def activation_of(model: onnx.ModelProto, boxes: str) -> str:
    """The first DETR has a softmax over its classes, and regresses each box from nothing.

    Those that refine a reference point, from Deformable and Conditional DETR on, have a sigmoid.
    """
    makers, constants = graph.producers(model.graph), graph.constants(model.graph)

    def maker(name: str) -> onnx.NodeProto:
        return makers.get(structure.origins(makers, name)[0], onnx.NodeProto())

    if (node := maker(boxes)).op_type != "Sigmoid":
        return "sigmoid"
    node = maker(node.input[0])
    biases = [name for name in node.input if name in constants and constants[name].size == 4]
    if node.op_type == "Add" and biases:
        node = maker(next(name for name in node.input if name not in biases))
    from_nothing = node.op_type in ("MatMul", "Gemm") and all(
        name in constants and constants[name].size == 4 for name in node.input[2:]
    )
    return "softmax" if from_nothing else "sigmoid"
