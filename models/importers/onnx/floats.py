"""Turns a quantised or half-precision graph into the float32 one that it stands for."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ssdserve.errors import SetupError
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.graph import Builder, attribute

# Operators on integers, whose inputs are each followed by a scale and a zero point.
_KINDS = "Conv MatMul Add Mul Sigmoid LeakyRelu Softmax AveragePool GlobalAveragePool Concat"
_ON_INTEGERS = {f"QLinear{kind}": kind for kind in _KINDS.split()}
_KEEP_INTEGERS = structure.MOVES | {"Tile", "Expand", "Pad", "Clip", "MaxPool", "Resize"}
_NO_ZERO = np.uint8(0)
_MAY_HIDE_A_RELU = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization"}


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(n.op_type == "QuantizeLinear" or n.op_type in _ON_INTEGERS for n in model.graph.node)


def input_quantisation(model: onnx.ModelProto) -> tuple[float, int] | None:
    """The scale and zero point by which the graph reads an integer input, if it has them."""
    makers, values = graph.producers(model.graph), _constants(model)
    for node in model.graph.node:
        dequantises = node.op_type == "DequantizeLinear" or node.op_type in _ON_INTEGERS
        if dequantises and structure.origins(makers, node.input[0]) == [model.graph.input[0].name]:
            scale, zero, *_ = *(values[name] for name in node.input[1:3] if name), _NO_ZERO
            if np.ptp(scale) or np.ptp(zero):
                raise SetupError("unsupported: its input is quantised by channel")
            return float(scale.flat[0]), int(zero.flat[0])
    return None


def in_floats(source: onnx.ModelProto) -> onnx.ModelProto:
    """Integer tensors become the real numbers that they stand for.

    So does an integer input that the graph dequantises. Any other stays in its levels.
    """
    if any(node.op_type in ("DynamicQuantizeLinear", "ConvInteger") for node in source.graph.node):
        raise SetupError("dynamically quantised ONNX is not supported: import the float model")
    model = graph.cut(source, source.graph.input, (value.name for value in source.graph.output))
    _widen(model.graph)
    nodes, builder = list(model.graph.node), Builder(model)
    values = _constants(model)
    makers, image = graph.producers(model.graph), model.graph.input[0]
    rectified = _may_be_rectified(makers)

    def real(name: str, scale: str, zero: str = "", *, axis: int = 0, block: int = 0) -> str:
        """A constant's real values. Any other tensor is real once its constants are."""
        if name not in values:
            for node, at in _integer_constants(makers, values, name):
                if values[scale].size > 1:
                    raise SetupError(f"unsupported: {name} is computed, and quantised by channel")
                node.input[at] = real(node.input[at], scale, zero)
            return name
        whole = values[name].astype(np.float64)
        shift = values[zero].astype(np.float32) if zero else np.zeros((), np.float32)
        shift, step = (_spread(each, whole.shape, axis, block) for each in (shift, values[scale]))
        return builder.constant(((whole - shift) * step).astype(np.float32))

    def clamped(name: str, in_file: str, scale: str, zero: str = "") -> str:
        """Quantisers drop a ReLU or ReLU6 that the integers' range implies."""
        start = values[zero] if zero else _NO_ZERO
        levels = np.iinfo(start.dtype)
        if in_file not in rectified or (start != levels.min).any() or start.size > 1:
            return name
        top = np.float32(values[scale].item() * (levels.max - levels.min))
        if graph.opset_of(model) < 11:
            return builder.add("Clip", name, min=0.0, max=float(top))
        return builder.add("Clip", name, np.float32(0), top)

    varying = {image.name}
    for node in nodes:
        if varying.intersection(graph.reads(node)):
            varying.update(node.output)
    for node in nodes:
        inputs = list(node.input)
        if node.op_type == "DequantizeLinear":
            if inputs[0] not in varying and inputs[0] not in values:  # such as transposed weights
                (values[inputs[0]],) = graph.Session(graph.cut(source, [], inputs[:1]))()
            result = real(
                *inputs, axis=attribute(node, "axis", 1), block=attribute(node, "block_size", 0)
            )
        elif node.op_type == "QuantizeLinear" and inputs[0] in values:  # weights, as trained
            values[node.output[0]] = _rounded(node, *(values[name] for name in inputs))
            continue
        elif node.op_type == "QuantizeLinear":
            result = clamped(inputs[0], *inputs)
        elif kind := _ON_INTEGERS.get(node.op_type):
            bias = [inputs.pop()] if kind == "Conv" and len(inputs) == 9 else []
            ranged, factors = (
                (inputs[:2], inputs[2:]) if kind == "Concat" else (inputs[-2:], inputs[:-2])
            )
            operands = [real(*factors[at : at + 3]) for at in range(0, len(factors), 3)]
            for name in bias:
                step = values[factors[1]] * values[factors[4]]
                operands.append(builder.constant((values[name] * step).astype(np.float32)))
            own = {each.name: attribute(node, each.name) for each in node.attribute}
            kept = {
                name: value for name, value in own.items() if name not in ("channels_last", "opset")
            }
            result = clamped(builder.add(kind, *operands, **kept), node.output[0], *ranged)
        else:
            continue
        node.CopyFrom(helper.make_node("Identity", [result], node.output))
    image.type.tensor_type.elem_type = TensorProto.FLOAT
    return graph.cut(model, [image], (value.name for value in model.graph.output))


def _constants(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    values = graph.constants(model.graph)
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            values[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
    return values


def _integer_constants(
    makers: dict[str, NodeProto], values: dict[str, np.ndarray], tensor: str
) -> Iterator[tuple[NodeProto, int]]:
    """The constants that reach an integer tensor unchanged, each as a node and an input's place.

    Converters tile and join quantised anchors, and pad with a quantised 0.
    """
    if (node := makers.get(tensor)) is None or node.op_type not in _KEEP_INTEGERS:
        return
    for at, name in enumerate(node.input):
        if name not in values:
            yield from _integer_constants(makers, values, name)
        elif values[name].dtype.kind in "iu" and values[name].itemsize <= 2:
            yield node, at


def _may_be_rectified(makers: dict[str, NodeProto]) -> set[str]:
    """The tensors that a ReLU could have followed. A box decoder has none."""

    def kind(name: str) -> str:
        return makers.get(name, NodeProto()).op_type.removeprefix("QLinear")

    def is_layer(name: str) -> bool:
        """A convolution of a softmax only takes the mean of a distribution over distances."""
        through = structure.MOVES | {"QuantizeLinear", "DequantizeLinear"}
        return kind(structure.origins(makers, makers[name].input[0], through)[0]) != "Softmax"

    layers = [name for name in makers if kind(name) == "Conv" and is_layer(name)]
    names = (node.output[0] for node in structure.upstream(makers, *layers))
    return {name for name in names if kind(name) in _MAY_HIDE_A_RELU}


def _spread(value: np.ndarray, shape: graph.Shape, axis: int, block: int) -> np.ndarray:
    """A scale or a zero point, laid against weights: one for all, for a channel or for a block."""
    if block and value.size > 1:
        return value.take(np.arange(shape[axis]) // block, axis)
    sides = [1] * len(shape)
    if value.size > 1:
        sides[axis] = -1
    return value.reshape(sides)


def _rounded(
    node: NodeProto, weights: np.ndarray, scale: np.ndarray, zero: Any = _NO_ZERO
) -> np.ndarray:
    layout = weights.shape, attribute(node, "axis", 1), attribute(node, "block_size", 0)
    levels = np.iinfo(zero.dtype)
    whole = np.rint(weights / _spread(scale, *layout)) + _spread(zero, *layout)
    return whole.clip(levels.min, levels.max)


def _widen(body: onnx.GraphProto) -> None:
    """From half precision."""
    tensors = list(body.initializer)
    for node in body.node:
        for each in node.attribute:
            tensors.append(each.t)
            if node.op_type == "Cast" and each.name == "to" and each.i == TensorProto.FLOAT16:
                each.i = TensorProto.FLOAT
        for inner in graph.subgraphs(node):
            _widen(inner)
    for tensor in tensors:
        if tensor.data_type == TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
