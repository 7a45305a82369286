"""Reads an ONNX graph as convolutions, each with the clamp and the addition that follow it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ssdserve.models.bundle import BOXES, INPUT, SCORES

HALF_MAX = 65504.0  # as a bound of a clamp, no bound


class NotCovered(Exception):
    """The fused engine cannot run this network on this card. The message says why."""


@dataclass(frozen=True)
class Tensor:
    name: str
    height: int
    width: int
    channels: int

    @property
    def chunks(self) -> int:
        """A pixel's channels are stored in whole chunks of 8."""
        return -(-self.channels // 8)


@dataclass(frozen=True, eq=False)
class Layer:
    """target = clamp(convolution(source) + bias) + residual"""

    source: Tensor
    target: Tensor
    weights: np.ndarray  # [target channels, source channels or 1 if depthwise, height, width]
    bias: np.ndarray
    strides: tuple[int, int]
    pads: tuple[int, int]  # top and left; the target's size implies the others
    depthwise: bool = False
    clamp: tuple[float, float] = (-HALF_MAX, HALF_MAX)
    residual: Tensor | None = None


@dataclass(frozen=True)
class Network:
    input: Tensor
    layers: tuple[Layer, ...]  # each after those it reads
    # Each output is these tensors, channels last, one after another.
    boxes: tuple[Tensor, ...]
    scores: tuple[Tensor, ...]


def read_network(network: bytes, height: int, width: int) -> Network:
    graph = onnx.load_model_from_string(network).graph
    reader = _Reader(graph, Tensor(INPUT, height, width, 3))
    for node in graph.node:
        reader.read(node)
    if BOXES not in reader.heads or SCORES not in reader.heads:
        raise NotCovered("its outputs are not the outputs of convolutions, joined")
    layers = tuple(reader.layers.values())
    return Network(reader.tensors[INPUT], layers, reader.heads[BOXES], reader.heads[SCORES])


class _Reader:
    """Sorts each ONNX value, by its name, into one of a few kinds."""

    def __init__(self, graph: onnx.GraphProto, images: Tensor) -> None:
        self.uses = Counter(name for node in graph.node for name in node.input)
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.shapes: set[str] = set()  # arithmetic on sizes, which only a Reshape reads
        self.tensors = {INPUT: images}
        self.padded: dict[str, tuple[Tensor, list[int]]] = {}  # zeros that a Conv will supply
        self.heads: dict[str, tuple[Tensor, ...]] = {}
        self.layers: dict[Tensor, Layer] = {}  # by target

    def read(self, node: onnx.NodeProto) -> None:
        kind, inputs, output = node.op_type, list(node.input), node.output[0]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        known = self.constants.keys() | self.shapes
        if kind == "Constant" and "value" in attributes:
            self.constants[output] = numpy_helper.to_array(attributes["value"])
        elif kind == "Shape" or all(name in known for name in inputs if name):
            self.shapes.update(node.output)
        elif inputs[0] in self.heads:
            self.heads[output] = self._rearranged(kind, inputs, attributes)
        elif kind == "Transpose" and attributes.get("perm") == [0, 2, 3, 1]:
            self.heads[output] = (self._tensor(inputs[0]),)
        elif kind == "Conv":
            self.tensors[output] = self._conv(inputs, output, attributes)
        elif kind == "Pad":
            self.padded[output] = self._tensor(inputs[0]), self._zero_pads(inputs, attributes)
        elif kind == "Relu":
            self.tensors[output] = self._clamp(inputs[0], 0, HALF_MAX)
        elif kind == "Clip":
            low = self._constant(inputs, 1, attributes.get("min", -HALF_MAX))
            high = self._constant(inputs, 2, attributes.get("max", HALF_MAX))
            self.tensors[output] = self._clamp(inputs[0], low.item(), high.item())
        elif kind == "Add":
            self.tensors[output] = self._add(inputs)
        else:
            raise NotCovered(f"it has no kernel for {kind}")

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise NotCovered(f"{name!r} is used as a feature map, and no convolution makes it")
        return self.tensors[name]

    def _constant(self, inputs: list[str], index: int, default: Any = None) -> np.ndarray:
        if index >= len(inputs) or not inputs[index]:
            return np.asarray(default)
        if inputs[index] not in self.constants:
            raise NotCovered(f"{inputs[index]!r} is computed, where it needs a constant")
        return self.constants[inputs[index]]

    def _rearranged(self, kind: str, inputs: list[str], attributes: dict) -> tuple[Tensor, ...]:
        if kind in ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"):
            return self.heads[inputs[0]]
        if kind == "Concat" and attributes["axis"] == 1 and self.heads.keys() >= set(inputs):
            return tuple(part for name in inputs for part in self.heads[name])
        raise NotCovered(f"it has no kernel for {kind} after the heads")

    def _zero_pads(self, inputs: list[str], attributes: dict) -> list[int]:
        pads = self._constant(inputs, 1, attributes.get("pads"))
        value = self._constant(inputs, 2, attributes.get("value", 0))
        zeros = attributes.get("mode", b"constant") == b"constant" and not value.any()
        if not zeros or pads.shape != (8,) or pads[[0, 1, 4, 5]].any() or pads.min() < 0:
            raise NotCovered("it has no kernel for Pad, other than of zeros round the picture")
        return pads[[2, 3, 6, 7]].tolist()

    def _conv(self, inputs: list[str], output: str, attributes: dict) -> Tensor:
        source, pads = self.padded.get(inputs[0]) or (self._tensor(inputs[0]), [0, 0, 0, 0])
        weights = self._constant(inputs, 1)
        channels, _, height, width = weights.shape
        stride_y, stride_x = attributes.get("strides", (1, 1))
        depthwise = attributes.get("group", 1) > 1
        if max(attributes.get("dilations", [1])) > 1:
            raise NotCovered("it has no kernel for a dilated convolution")
        if attributes.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
            raise NotCovered("a convolution's padding is not explicit")
        if depthwise and (weights.shape != (source.channels, 1, 3, 3) or stride_y != stride_x):
            raise NotCovered("of grouped convolutions, it has a kernel only for 3×3 depthwise ones")
        top, left, bottom, right = np.add(pads, attributes.get("pads", 0)).tolist()
        target = Tensor(
            output,
            (source.height + top + bottom - height) // stride_y + 1,
            (source.width + left + right - width) // stride_x + 1,
            channels,
        )
        bias = self._constant(inputs, 2, np.zeros(channels, np.float32))
        self.layers[target] = Layer(
            source, target, weights, bias, (stride_y, stride_x), (top, left), depthwise
        )
        return target

    def _open_layer(self, name: str) -> Layer | None:
        """The layer that makes `name`, if it may still change: nothing else reads its result."""
        layer = self.layers.get(self._tensor(name))
        return layer if layer and self.uses[name] == 1 and layer.residual is None else None

    def _clamp(self, name: str, low: float, high: float) -> Tensor:
        layer = self._open_layer(name)
        if layer is None:
            raise NotCovered("an activation does not directly follow a convolution")
        low, high = np.clip(layer.clamp, low, high).tolist()
        self.layers[layer.target] = replace(layer, clamp=(low, high))
        return layer.target

    def _add(self, inputs: list[str]) -> Tensor:
        """The later of the two layers does the adding."""
        order = [self.tensors[INPUT], *self.layers]
        earlier, later = sorted(inputs, key=lambda name: order.index(self._tensor(name)))
        layer, residual = self._open_layer(later), self.tensors[earlier]
        if (
            layer is None
            or layer.depthwise
            or replace(residual, name=layer.target.name) != layer.target
        ):
            raise NotCovered("an Add is not a residual connection onto a convolution")
        self.layers[layer.target] = replace(layer, residual=residual)
        return layer.target
