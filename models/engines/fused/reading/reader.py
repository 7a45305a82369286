"""Reads an ONNX graph, node by node."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ssdserve.models.bundle import BOXES, INPUT, SCORES
from ssdserve.models.engines.fused.network import Network
from ssdserve.models.engines.fused.reading.arithmetic import (
    ELEMENTWISE,
    read_batch_norm,
    read_bilinear,
)
from ssdserve.models.engines.fused.reading.attention import (
    AttentionScores,
    follow_scores,
    read_attention,
    start_scores,
)
from ssdserve.models.engines.fused.reading.constants import fold
from ssdserve.models.engines.fused.reading.hoisting import Hoister
from ssdserve.models.engines.fused.reading.layouts import by_rows
from ssdserve.models.engines.fused.reading.movement import MOVES, split
from ssdserve.models.engines.fused.reading.nodes import Node, Operator
from ssdserve.models.engines.fused.reading.origins import find_origins
from ssdserve.models.engines.fused.reading.outputs import read_levels
from ssdserve.models.engines.fused.reading.products import read_gemm, read_matmul
from ssdserve.models.engines.fused.reading.reductions import REDUCTIONS
from ssdserve.models.engines.fused.reading.sampling import read_grid_sample
from ssdserve.models.engines.fused.reading.selection import (
    read_gather,
    read_gather_elements,
    read_gather_nd,
    read_top_k,
)
from ssdserve.models.engines.fused.reading.views import Value, View, Views
from ssdserve.models.engines.fused.reading.windows import read_conv, read_conv_transpose, read_pool
from ssdserve.models.engines.fused.tensors import NotCovered, Tensor


def _move(views: Views, node: Node) -> Value:
    if node.kind == "Resize" and node.get("mode", "nearest") != "nearest":
        return read_bilinear(views, node)
    return View(MOVES[node.kind](node, views.numbers(node.inputs[0])))


def _concat(views: Views, node: Node) -> Value:
    """Columns that were worked out one by one, as a box's are, are stored together."""
    numbers = np.concatenate(list(map(views.numbers, node.inputs)), node.get("axis"))
    is_box = numbers.shape[-1] <= 4 and node.get("axis") in (-1, numbers.ndim - 1)
    if is_box and all(
        tensor.width == 1 and tensor.channels <= 2 for tensor in views.locate(numbers)
    ):
        numbers = by_rows(views, numbers, views.tensor)
    return View(numbers)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(MOVES, _move),
    **ELEMENTWISE,
    **REDUCTIONS,
    "Attention": read_attention,
    "AveragePool": read_pool,
    "BatchNormalization": read_batch_norm,
    "Concat": _concat,
    "Conv": read_conv,
    "ConvTranspose": read_conv_transpose,
    "Gather": read_gather,
    "GatherElements": read_gather_elements,
    "GatherND": read_gather_nd,
    "Gemm": read_gemm,
    "GridSample": read_grid_sample,
    "MatMul": read_matmul,
    "MaxPool": read_pool,
    "Split": lambda views, node: list(map(View, split(node, views.numbers(node.inputs[0])))),
    "TopK": read_top_k,
}


def read_network(network: bytes, height: int, width: int) -> Network:
    images = Tensor(height, width, 3)
    model = onnx.load_model_from_string(network)
    reader = _GraphReader(model, images)
    for proto in model.graph.node:
        reader.read(proto)
    boxes, scores = (read_levels(reader.views, reader.value(name)) for name in (BOXES, SCORES))
    origins = find_origins(reader.views, reader.values)
    return Network(images, list(reader.views.makers.values()), boxes, scores, origins)


class _GraphReader:
    def __init__(self, model: onnx.ModelProto, images: Tensor) -> None:
        self.views = Views(images)
        self._opset = max(e.version for e in model.opset_import if e.domain in ("", "ai.onnx"))
        self.values: dict[str, Value] = {"": np.zeros(0), INPUT: images}
        self.values |= {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self._makers: dict[str, Node] = {}
        # Values that may be part of an attention, and the nodes that make them if they are not.
        self._scores: dict[str, tuple[AttentionScores, onnx.NodeProto]] = {}
        self._hoister = Hoister(self.views, self._compute)

    def value(self, name: str) -> Value:
        if name not in self.values:
            self.read(self._scores[name][1], plainly=True)
        return self.values[name]

    def read(self, proto: onnx.NodeProto, plainly: bool = False) -> None:
        if proto.domain not in ("", "ai.onnx"):
            raise NotCovered(f"it has no kernel for {proto.op_type}")
        if not plainly and self._read_without_scores(proto):
            return
        node = self._node(proto, list(map(self.value, proto.input)))
        is_constant = all(isinstance(value, np.ndarray) for value in node.inputs)
        if not is_constant and node.kind not in OPERATORS:
            raise NotCovered(f"it has no kernel for {node.kind}")
        with _naming(proto):
            results = fold(node, proto) if is_constant else self._compute(node)
        self.values |= zip(proto.output, results, strict=False)
        self._makers |= {} if is_constant else dict.fromkeys(proto.output, node)

    def _read_without_scores(self, proto: onnx.NodeProto) -> bool:
        """Reads it, if it needs only a shape or is a step of an attention."""
        inputs = [self._scores[n][0] if n in self._scores else self.values[n] for n in proto.input]
        stand_ins = [
            View(np.broadcast_to(0, e.shape)) if isinstance(e, AttentionScores) else e
            for e in inputs
        ]
        node = self._node(proto, stand_ins)
        result: AttentionScores | Value | None = None
        with _naming(proto):
            if node.kind == "Shape":
                result = np.array(node.shape[node.get("start") : node.get("end")], np.int64)
            elif any(isinstance(each, AttentionScores) for each in inputs):
                result = follow_scores(self.views, node, inputs)
            elif node.kind == "MatMul":
                result = start_scores(self.views, node)
        if isinstance(result, AttentionScores):
            self._scores[proto.output[0]] = result, proto
        elif result is not None:
            self.values[proto.output[0]] = result
            self._makers |= (
                {}
                if isinstance(result, np.ndarray)
                else {proto.output[0]: replace(node, kind="Attention")}
            )
        return result is not None

    def _node(self, proto: onnx.NodeProto, inputs: list[Value]) -> Node:
        attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
        given, makers = list(map(bool, proto.input)), list(map(self._makers.get, proto.input))
        outputs = len(list(filter(None, proto.output)))
        return Node(proto.op_type, inputs, given, attributes, outputs, self._opset, makers)

    def _compute(self, node: Node) -> list[Value]:
        hoisted = self._hoister.gather_elements(node) if node.kind == "GatherElements" else None
        results = OPERATORS[node.kind](self.views, node) if hoisted is None else hoisted
        return results if isinstance(results, list) else [results]


@contextmanager
def _naming(proto: onnx.NodeProto) -> Iterator[None]:
    try:
        yield
    except NotCovered as reason:
        raise NotCovered(
            f"{proto.op_type} {proto.output[0]!r} is not covered: {reason}"
        ) from reason
