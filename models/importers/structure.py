"""Finds the parts of a detector in a graph by how they are joined, never by their names.

A head is a set of last convolutions whose values are only moved about (transposed, reshaped,
joined) until they form one table with a row an anchor.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx

from ssdserve.models.importers import graph
from ssdserve.models.importers.graph import Builder, Shape

ACTIVATIONS = {"Sigmoid": "sigmoid", "Softmax": "softmax"}
_RESHAPES = {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
MOVES = _RESHAPES | {"Concat", "Slice", "Split", "Gather"}
# How many values these give, or which, depends on the picture.
_OF_ANY_LENGTH = {"NonMaxSuppression", "NonZero", "Compress", "Unique", "If", "Loop"}
_SELECTIONS = _OF_ANY_LENGTH | {"TopK"}


def origins(
    makers: dict[str, onnx.NodeProto], tensor: str, through: Collection[str] = MOVES
) -> list[str]:
    """The computed tensors that `tensor` is a rearrangement of."""
    node = makers.get(tensor)
    if node is None or node.op_type not in through:
        return [tensor]
    found = (origin for name in moved(node) for origin in origins(makers, name, through))
    return list(dict.fromkeys(found))


def upstream(makers: dict[str, onnx.NodeProto], *tensors: str) -> Iterator[onnx.NodeProto]:
    """The nodes whose values, not just shapes, reach these tensors."""
    pending, seen = list(tensors), set()
    while pending:
        name = pending.pop()
        if name in makers and name not in seen and makers[name].op_type != "Shape":
            seen.add(name)
            yield makers[name]
            pending.extend(makers[name].input)


def downstream(model: onnx.ModelProto, *tensors: str) -> Iterator[onnx.NodeProto]:
    """The nodes that these tensors' values reach, in running order."""
    reached = set(tensors)
    for node in model.graph.node:
        if node.op_type != "Shape" and reached.intersection(graph.reads(node)):
            reached.update(node.output)
            yield node


def computed(model: onnx.ModelProto) -> set[str]:
    """The tensors whose values depend on the picture."""
    picture = model.graph.input[0].name
    return {picture, *(name for node in downstream(model, picture) for name in node.output)}


def selected(model: onnx.ModelProto, by: Collection[str] = _SELECTIONS) -> set[str]:
    """The tensors that follow a choice among the heads' values."""
    layers = [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    nodes = downstream(model, *layers) if layers else model.graph.node
    found = {name for node in nodes if node.op_type in by for name in node.output}
    for node in model.graph.node:
        if found.intersection(graph.reads(node)):
            found.update(node.output)
    return found


def settle(model: onnx.ModelProto) -> onnx.ModelProto:
    """Folded, with every shape that is the same for all pictures as a constant."""
    model = graph.fold(model)
    varying = selected(model, _OF_ANY_LENGTH)
    measures = [n for n in model.graph.node if n.op_type == "Shape" and n.input[0] not in varying]
    if not measures:
        return model
    names = [node.output[0] for node in measures]
    values = graph.Session(graph.cut(model, model.graph.input, names))(graph.noise_for(model))
    builder = Builder(model)
    for node, value in zip(measures, values, strict=True):
        node.CopyFrom(onnx.helper.make_node("Identity", [builder.constant(value)], node.output))
    return graph.fold(graph.cut(model, model.graph.input, (v.name for v in model.graph.output)))


def joined_heads(model: onnx.ModelProto) -> list[str]:
    """For each head, the first tensor that holds all of it."""
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    inner = upstream(graph.producers(model.graph), *(node.input[0] for node in convolutions))
    last = {node.output[0] for node in convolutions} - {node.output[0] for node in inner}
    fixed = {tensor.name for tensor in model.graph.initializer}
    holds = {name: frozenset([name]) for name in sorted(last)}
    for node in model.graph.node:
        biased = node.op_type == "Add" and node.input[1] in fixed
        if (biased or node.op_type in MOVES) and all(name in holds for name in moved(node)):
            holds[node.output[0]] = frozenset().union(*(holds[name] for name in moved(node)))
    first: dict[frozenset[str], str] = {}
    for name, layers in holds.items():
        if len(layers) > 1:
            first.setdefault(layers, name)
    return [name for layers, name in first.items() if not any(layers < other for other in first)]


def is_classes_first(shape: Shape, anchors: int) -> bool:
    sides = [side for side in shape if side > 1]
    return len(sides) == 2 and sides[0] != anchors == sides[1]


def add_table(builder: Builder, tensor: str, shape: Shape, anchors: int) -> str:
    """A head of any layout as [1, anchors, columns]."""
    if is_classes_first(shape, anchors):
        tensor = builder.add("Reshape", tensor, np.array([1, -1, anchors], np.int64))
        return builder.add("Transpose", tensor, perm=[0, 2, 1])
    return builder.add("Reshape", tensor, np.array([1, anchors, -1], np.int64))


def to_table(value: np.ndarray, anchors: int) -> np.ndarray:
    if is_classes_first(value.shape, anchors):
        return value.reshape(-1, anchors).T
    return value.reshape(anchors, -1)


def moved(node: onnx.NodeProto) -> list[str]:
    return list(node.input if node.op_type == "Concat" else node.input[:1])
