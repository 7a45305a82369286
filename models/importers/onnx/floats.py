"""Turns a quantised or half-precision graph into the float32 one that it stands for."""

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ssdserve.errors import SetupError
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.graph import Builder, attribute

# Operators on integers, whose inputs are each followed by a scale and a zero point.
_ON_INTEGERS = {
    f"QLinear{kind}": kind
    for kind in [
        "Conv",
        "MatMul",
        "Add",
        "Mul",
        "Sigmoid",
        "LeakyRelu",
        "Softmax",
        "AveragePool",
        "GlobalAveragePool",
        "Concat",
    ]
}
_NO_ZERO = np.uint8(0)
_MAY_HIDE_A_RELU = {"Conv", "Add", "BatchNormalization"}


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(n.op_type == "QuantizeLinear" or n.op_type in _ON_INTEGERS for n in model.graph.node)


def in_floats(source: onnx.ModelProto) -> onnx.ModelProto:
    """Integer tensors become the real numbers that they stand for; an integer input, its levels."""
    if any(node.op_type in ("DynamicQuantizeLinear", "ConvInteger") for node in source.graph.node):
        raise SetupError("dynamically quantised ONNX is not supported: import the float model")
    model = graph.cut(source, source.graph.input, (value.name for value in source.graph.output))
    _widen(model.graph)
    nodes, builder = list(model.graph.node), Builder(model)
    values = graph.constants(model.graph)
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            values[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
    makers, image = graph.producers(model.graph), model.graph.input[0]
    integers = image.type.tensor_type.elem_type in (TensorProto.UINT8, TensorProto.INT8)

    def real(name: str, scale: str, zero: str = "", *, axis: int = 0) -> str:
        """A constant's real values. Any other tensor is real already, except the input."""
        shift = values[zero].astype(np.float32) if zero else np.float32(0)
        if name in values:
            shape = [1] * values[name].ndim
            if values[scale].size > 1:
                shape[axis] = -1
            whole = values[name].astype(np.float64) - shift.reshape(shape if shift.size > 1 else ())
            return builder.constant((whole * values[scale].reshape(shape)).astype(np.float32))
        if integers and structure.origins(makers, name) == [image.name]:
            return builder.add("Mul", builder.add("Sub", name, shift), values[scale])
        return name

    def clamped(name: str, kind: str, scale: str, zero: str = "") -> str:
        """Quantisers drop a ReLU or ReLU6 that the integers' range implies."""
        start = values[zero] if zero else _NO_ZERO
        levels = np.iinfo(start.dtype)
        if kind not in _MAY_HIDE_A_RELU or (start != levels.min).any() or start.size > 1:
            return name
        top = np.float32(values[scale].item() * (levels.max - levels.min))
        if graph.opset_of(model) < 11:
            return builder.add("Clip", name, min=0.0, max=float(top))
        return builder.add("Clip", name, np.float32(0), top)

    for node in nodes:
        inputs = list(node.input)
        if node.op_type == "DequantizeLinear":
            result = real(*inputs, axis=attribute(node, "axis", 1))
        elif node.op_type == "QuantizeLinear" and inputs[0] in values:  # weights, as trained
            values[node.output[0]] = _rounded(node, *(values[name] for name in inputs))
            continue
        elif node.op_type == "QuantizeLinear":
            result = clamped(inputs[0], makers.get(inputs[0], NodeProto()).op_type, *inputs[1:])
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
            result = clamped(builder.add(kind, *operands, **kept), kind, *ranged)
        else:
            continue
        node.CopyFrom(helper.make_node("Identity", [result], node.output))
    image.type.tensor_type.elem_type = TensorProto.FLOAT
    return graph.cut(model, [image], (value.name for value in model.graph.output))


def _rounded(
    node: NodeProto,
    weights: np.ndarray,
    scale: np.ndarray,
    zero: Any = _NO_ZERO,
) -> np.ndarray:
    shape = [1] * weights.ndim
    if scale.size > 1:
        shape[attribute(node, "axis", 1)] = -1
    levels = np.iinfo(zero.dtype)
    return (np.rint(weights / scale.reshape(shape)) + zero.reshape(shape)).clip(
        levels.min, levels.max
    )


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
