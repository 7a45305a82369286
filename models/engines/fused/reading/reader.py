"""Reads an ONNX graph, node by node."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ssdserve.models.bundle import BOXES, INPUT, SCORES
from ssdserve.models.engines.fused.convolution.layers import Window
from ssdserve.models.engines.fused.formulas import (
    MAXIMUM,
    MINIMUM,
    PRODUCT,
    SIGMOID,
    SUM,
    Call,
    Constant,
    Formula,
)
from ssdserve.models.engines.fused.layers.l2_norm import L2Norm
from ssdserve.models.engines.fused.layers.pool import GlobalPool
from ssdserve.models.engines.fused.network import Network
from ssdserve.models.engines.fused.reading import movement, windows
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.views import Value, View, Views, shape_of
from ssdserve.models.engines.fused.tensors import NotCovered, Operand, Tensor

# An operator's formula, and its attributes with their defaults, which follow its inputs in that.
_FORMULAS: dict[str, tuple[str, dict[str, float]]] = {
    "Add": (SUM, {}),
    "Sub": ("({0} - {1})", {}),
    "Mul": (PRODUCT, {}),
    "Div": ("__fdividef({0}, {1})", {}),
    "Max": (MAXIMUM, {}),
    "Min": (MINIMUM, {}),
    "Pow": ("powf({0}, {1})", {}),
    "Neg": ("(-{0})", {}),
    "Abs": ("fabsf({0})", {}),
    "Sqrt": ("sqrtf({0})", {}),
    "Reciprocal": ("__fdividef(1.0f, {0})", {}),
    "Exp": ("__expf({0})", {}),
    "Erf": ("erff({0})", {}),
    "Tanh": ("tanhf({0})", {}),
    "Sigmoid": (SIGMOID, {}),
    "Softplus": ("softplus({0})", {}),
    "Relu": (MAXIMUM, {"floor": 0}),
    "PRelu": ("leaky({0}, {1})", {}),
    "LeakyRelu": ("leaky({0}, {1})", {"alpha": 0.01}),
    "Elu": ("elu({0}, {1})", {"alpha": 1}),
    "HardSigmoid": ("__saturatef({0} * {1} + {2})", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hard_swish({0})", {}),
}
_MIX = "mix({0}, {1}, {2})"
_ON_SIZES = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def read_network(network: bytes, height: int, width: int) -> Network:
    graph = onnx.load_model_from_string(network).graph
    images = Tensor(height, width, 3)
    reader = _Reader(images)
    values: dict[str, Value] = {"": np.zeros(0), INPUT: images}
    values |= {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    for each in graph.node:
        attributes = {one.name: helper.get_attribute_value(one) for one in each.attribute}
        inputs, given = [values[name] for name in each.input], list(map(bool, each.input))
        node = Node(each.op_type, inputs, given, attributes, len(each.output))
        try:
            results = reader.read(node) if each.domain in ("", "ai.onnx") else None
        except NotCovered as reason:
            raise NotCovered(f"{node.kind} {each.output[0]!r} is not covered: {reason}") from reason
        if results is None:
            raise NotCovered(f"it has no kernel for {node.kind}")
        values |= zip(each.output, results, strict=False)
    views = reader.views
    return Network(images, views.layers, views.levels(values[BOXES]), views.levels(values[SCORES]))


class _Reader:
    def __init__(self, images: Tensor) -> None:
        self.views = Views(images)
        self._roots: dict[Value, Value] = {}  # of the values that are squares

    def read(self, node: Node) -> list[Value] | None:
        """The node's outputs, or None for an unknown operator."""
        if node.kind == "Shape":
            return [np.array(node.shape[node.get("start") : node.get("end")], np.int64)]
        if node.kind == "Constant":
            (value,) = node.attributes.values()
            return [numpy_helper.to_array(value) if node.get("value") else np.array(value)]
        if all(isinstance(value, np.ndarray) for value in node.inputs):
            return _fold(node)
        if node.kind == "Split":
            return list(map(View, movement.split(node, self.views.numbers(node.inputs[0]))))
        result = self._compute(node)
        return None if result is None else [result]

    def _compute(self, node: Node) -> Value | None:
        views, x = self.views, node.inputs[0]
        match node.kind:
            case "Identity" | "Dropout":
                return x
            case "Cast" if node.get("to") == onnx.TensorProto.FLOAT:
                return x
            case "Conv":
                return windows.read_conv(views, node)
            case "Gemm" | "MatMul":
                return self._dense(node)
            case "MaxPool" | "AveragePool":
                return windows.read_pool(views, node)
            case "GlobalAveragePool" | "GlobalMaxPool" | "ReduceMean" | "ReduceMax":
                return self._global_pool(node)
            case "ReduceL2":
                return self._norm(x, node.get("axes", (), 1), node.get("keepdims", 1))
            case "ReduceSum" if x in self._roots:  # squares overflow half precision; norms do not
                norm = self._norm(self._roots[x], node.get("axes", (), 1), node.get("keepdims", 1))
                return self._call(PRODUCT, norm, norm)
            case "LpNormalization" if node.get("p", 2) == 2:
                norm = self._norm(x, [node.get("axis", -1)], keep=True)
                return self._call("__fdividef({0}, fmaxf({1}, 1e-12f))", x, norm)
            case "Resize" if node.get("mode", "nearest") != "nearest":
                return self._bilinear(node)
            case "Concat":
                return View(np.concatenate(list(map(views.numbers, node.inputs)), node.get("axis")))
            case kind if kind in movement.MOVES:
                return View(movement.MOVES[kind](node, views.numbers(x)))
        return self._elementwise(node)

    def _call(self, code: str, *values: Value | float) -> Value:
        arguments = [np.array(each) if isinstance(each, int | float) else each for each in values]
        return self.views.elementwise(lambda *terms: Call(code, terms), arguments)

    def _elementwise(self, node: Node) -> Value | None:
        x = node.inputs[0]
        match node.kind:
            case "Clip":
                low, high = node.get("min", -np.inf, 1), node.get("max", np.inf, 2)
                return self._call(MINIMUM, self._call(MAXIMUM, x, low), high)
            case "Sum" | "Max" | "Min":
                return reduce(partial(self._call, _FORMULAS.get(node.kind, [SUM])[0]), node.inputs)
            case "BatchNormalization":
                scale, bias, mean, variance = (
                    node.get(name, index=index).reshape(-1, *[1] * (len(node.shape) - 2))
                    for index, name in enumerate(("scale", "B", "mean", "var"), 1)
                )
                scale = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
                return self._call("({0} * {1} + {2})", x, scale, bias - mean * scale)
            case "Mul" | "Pow" if _is_square(node):
                square = self._call(PRODUCT, x, x)
                self._roots[square] = x
                return square
            case kind if kind in _FORMULAS:
                code, settings = _FORMULAS[kind]
                return self._call(code, *node.inputs, *map(node.get, settings, settings.values()))
        return None

    def _dense(self, node: Node) -> Value:
        """A fully connected layer on a pooled map, as in squeeze-and-excite."""
        weights = node.get("B", index=1) * node.get("alpha", 1.0)
        if weights.ndim != 2 or node.get("transA") or np.prod(node.shape[:-1]) != 1:
            raise NotCovered("it is not a fully connected layer")
        weights = weights if node.get("transB") else weights.T
        bias = np.resize(node.get("C", 0, 2) * node.get("beta", 1.0), len(weights))
        source = View(self.views.numbers(node.inputs[0]).reshape(1, -1, 1, 1))
        y = windows.convolve(self.views, source, Window(), weights[..., None, None], bias, (1, 1))
        return View(self.views.numbers(y).reshape(*node.shape[:-1], -1))

    def _global_pool(self, node: Node) -> Value:
        axes = (2, 3) if node.kind.startswith("Global") else node.get("axes", (), 1)
        axes = tuple(sorted(int(axis) % 4 for axis in axes))
        if len(node.shape) != 4 or axes not in ((1, 2), (2, 3)):
            raise NotCovered("it is not over the pixels of a feature map")
        source = self._planar(node.inputs[0], 1 if axes == (2, 3) else 3)
        target = Tensor(1, 1, source.channels)
        self.views.add(GlobalPool(target, source, "max" if "Max" in node.kind else "mean"))
        return self._reduced(target, node.shape, axes, node.get("keepdims", 1))

    def _norm(self, x: Value, axes: list[int], keep: bool) -> Value:
        if len(shape_of(x)) != 4 or len(axes) != 1 or (axis := int(axes[0]) % 4) not in (1, 3):
            raise NotCovered("it is not over the channels of a feature map")
        source = self._planar(x, axis)
        target = self.views.add(L2Norm(Tensor(source.height, source.width, 1), source))
        return self._reduced(target, shape_of(x), (axis,), keep)

    def _planar(self, x: Value, channel_axis: int) -> Tensor:
        if channel_axis != 1:
            x = View(np.moveaxis(self.views.numbers(x), channel_axis, 1))
        return self.views.tensor(x)

    def _reduced(
        self, result: Tensor, before: tuple[int, ...], axes: tuple[int, ...], keep: bool
    ) -> Value:
        shape = [1 if axis in axes else size for axis, size in enumerate(before)]
        numbers = self.views.numbers(result).reshape(shape)
        if keep and numbers.shape == shape_of(result):
            return result
        return View(numbers if keep else numbers.squeeze(axes))

    def _bilinear(self, node: Node) -> Value:
        """The weighted sum of four nearest-neighbour copies."""
        positions = movement.resize_positions(node)
        if node.get("mode") != "linear" or tuple(map(len, positions[:2])) != node.shape[:-2]:
            raise NotCovered("it is neither nearest nor bilinear over a feature map")
        source, corners = self.views.tensor(node.inputs[0]), []
        for places, size in zip(positions[2:], source.shape[1:], strict=True):
            share, low = np.modf(places.clip(0, size - 1))
            corners.append((low.astype(int), np.minimum(low + 1, size - 1).astype(int), share))
        (top, bottom, down), (left, right, across) = corners
        at: Callable[..., Operand] = partial(Operand, source, np.arange(source.channels))
        shares = Constant(across[None, None])
        rows: list[Formula] = [
            Call(_MIX, (at(y, left), at(y, right), shares)) for y in (top, bottom)
        ]
        formula = Call(_MIX, (*rows, Constant(down[None, :, None])))
        return self.views.map(formula, (source.channels, len(top), len(left)))


def _is_square(node: Node) -> bool:
    x, y = node.inputs
    if node.kind == "Mul":
        return x is y
    return isinstance(y, np.ndarray) and y.ravel().tolist() == [2]


def _fold(node: Node) -> list[Value] | None:
    """Arithmetic on sizes, which exporters leave in front of Reshape and Resize."""
    inputs = [value for value in node.inputs if isinstance(value, np.ndarray)]
    if node.kind == "Identity":
        return [inputs[0]]
    if node.kind == "Cast":
        return [inputs[0].astype(helper.tensor_dtype_to_np_dtype(node.get("to")))]
    if node.kind == "Concat":
        return [np.concatenate(inputs, node.get("axis"))]
    if node.kind in _ON_SIZES:
        return [np.asarray(_ON_SIZES[node.kind](*inputs)).astype(inputs[0].dtype)]
    if node.kind in movement.MOVES and node.kind != "Pad":
        return [np.asarray(movement.MOVES[node.kind](node, inputs[0]))]
    return None
