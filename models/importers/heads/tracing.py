"""Learns where each value of some outputs comes from, by sending numbers through in their place."""

from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.graph import Builder, Session
from ssdserve.models.importers.heads.tail import Numbering, Tail

SIGMOID, SOFTMAX, ROOT = 1, 2, 4
_STEPS = {"Sigmoid": SIGMOID, "Softmax": SOFTMAX, "Sqrt": ROOT}
_STEP = 2**40  # a number carries the steps that it has passed as multiples of this


class Trace:
    """Its arrays have an entry for each value of the outputs, as `outputs` numbers them."""

    def __init__(self, tail: Tail, outputs: list[str], through_softmax: bool) -> None:
        self.tail = tail
        nodes: dict[str, onnx.NodeProto] = {}
        origins: dict[str, graph.Shape] = {}
        for output in outputs:
            passed, starts = _walk(tail, output, is_on_maps(tail, output), through_softmax)
            nodes |= passed
            origins |= {name: tail.shapes[name] for name in starts}
        self.on_maps = set(origins) <= set(tail.maps)
        self.origins = Numbering(origins)
        self.outputs = Numbering({name: tail.shapes[name] for name in outputs})
        self.steps, self.numbers = self._send(nodes, "Max")
        self.partners = np.full_like(self.numbers, -1)  # the other factor, of a product of two
        if any(node.op_type == "Mul" for node in nodes.values()):
            _, others = self._send(nodes, "Min")
            self.partners = np.where(others == self.numbers, -1, others)

    @cached_property
    def sample(self) -> np.ndarray:
        return _flat(self.tail.run(self.outputs.names))

    def values_of(self, outputs: list[np.ndarray]) -> np.ndarray:
        """From all of the file's outputs."""
        return _flat([outputs[self.tail.outputs.index(name)] for name in self.outputs.names])

    def is_softmax(self, table: np.ndarray) -> bool:
        """Whether the rows of these outputs are the softmax of the same rows of their origins."""
        logits = _flat(self.tail.run(self.origins.names))[self.numbers[table]].astype(np.float64)
        expected = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return np.allclose(expected, self.sample[table], atol=1e-3)

    def _send(self, nodes: dict[str, onnx.NodeProto], join: str) -> tuple[np.ndarray, np.ndarray]:
        inputs = map(graph.doubles, self.origins.names, self.origins.shapes)
        model = graph.cut(self.tail.model, inputs, self.outputs.names)
        builder = Builder(model)
        for node in model.graph.node:
            if node.output[0] in nodes and node.op_type not in structure.MOVES:
                carried = _carried(self.tail, node, wide=True)
                step = builder.constant(np.array(_STEPS.get(node.op_type, 0) * _STEP, np.float64))
                kind, both = (join, carried) if len(carried) > 1 else ("Add", [*carried, step])
                node.CopyFrom(helper.make_node(kind, both, node.output))
        numbers = self.origins.split(np.arange(self.origins.size, dtype=np.float64))
        return np.divmod(_flat(Session(model)(*numbers)).astype(np.int64), _STEP)


def is_on_maps(tail: Tail, output: str) -> bool:
    """Whether the output is the heads' own values, at most activated."""
    return set(_walk(tail, output, True, True)[1]) <= set(tail.maps)


def _walk(
    tail: Tail, output: str, wide: bool, through_softmax: bool
) -> tuple[dict[str, onnx.NodeProto], list[str]]:
    """The nodes that only carry values to the output, and the tensors that those come from."""
    nodes, origins, pending, seen = {}, [], [output], set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        node = None if name in tail.maps else tail.makers.get(name)
        if (
            node
            and (through_softmax or node.op_type != "Softmax")
            and (carried := _carried(tail, node, wide))
        ):
            nodes[node.output[0]] = node
            pending.extend(reversed(carried))
        else:
            origins.append(name)
    return nodes, origins


def _carried(tail: Tail, node: onnx.NodeProto, wide: bool) -> list[str]:
    """The inputs whose values a node passes on. `wide` lets in clamps, and scores' products."""
    computed = [name for name in node.input if name and name not in tail.constants]
    if node.op_type in structure.MOVES or node.op_type in structure.ACTIVATIONS:
        return computed if computed == structure.moved(node) else []
    if not wide:
        return []
    if node.op_type == "Mul":
        factors = [
            tail.makers.get(o) for name in node.input for o in structure.origins(tail.makers, name)
        ]
        return computed if all(each and each.op_type == "Sigmoid" for each in factors) else []
    if node.op_type == "Add" and len(computed) == 1:  # a guard ahead of a square root
        (term,) = (tail.constants[name] for name in node.input if name in tail.constants)
        return computed if term.size == 1 and abs(term.item()) < 1e-6 else []
    return computed[:1] if node.op_type in ("Clip", "Sqrt") else []


def _flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in arrays])
