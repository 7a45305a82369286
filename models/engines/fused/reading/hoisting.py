"""Picks tokens before the work that is done on each alone, instead of after it.

Two-stage transformers run their box head on every pixel, and then keep 300 of the results.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from ssdserve.models.engines.fused.reading.arithmetic import ELEMENTWISE
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.selection import take_rows
from ssdserve.models.engines.fused.reading.views import (
    Value,
    View,
    Views,
    fingerprint,
    moved,
    shape_of,
)


class Hoister:
    def __init__(self, views: Views, read: Callable[[Node], list[Value]]) -> None:
        self._views, self._read = views, read
        self._picked: dict[tuple[bytes, bytes], np.ndarray] = {}  # by the table and the indices

    def gather_elements(self, node: Node) -> Value | None:
        """The result of that node, if it picks whole rows of a [1, tokens, channels]."""
        data, indices = node.inputs
        rank = len(node.shape)
        if isinstance(indices, np.ndarray) or rank < 2 or node.get("axis", 0) % rank != rank - 2:
            return None
        numbers = self._views.numbers(indices)
        is_one_list = prod(node.shape[:-2]) == 1 and numbers.shape[-1] == node.shape[-1]
        if not is_one_list or (numbers != numbers[..., :1]).any():
            return None
        rows, needed = View(numbers[..., 0].ravel()), _ancestors(node.makers[1])
        return self._pick(data, node.makers[0], rows, needed)

    def _pick(self, value: Value, maker: Node | None, rows: View, needed: set[Node]) -> Value:
        """What the indices are computed from is `needed` whole in any case."""
        views, shape = self._views, shape_of(value)
        table = value if isinstance(value, np.ndarray) else views.numbers(value)
        key = fingerprint(table.reshape(shape[-2:])), fingerprint(rows.numbers)
        if key in self._picked:
            return View(self._picked[key].reshape(*shape[:-2], -1, shape[-1]))
        inputs = _row_inputs(maker, shape) if maker and maker not in needed else []
        if maker and inputs:
            picked = list(maker.inputs)
            for index in inputs:
                picked[index] = self._pick(picked[index], maker.makers[index], rows, needed)
            again = replace(maker, inputs=picked, makers=[None] * len(picked))
            numbers = views.numbers(picked[0] if maker.kind == "Reshape" else self._read(again)[0])
        else:
            numbers = take_rows(views, moved(value, lambda a: a.reshape(shape[-2:]), views), [rows])
        self._picked[key] = numbers
        return View(numbers.reshape(*shape[:-2], -1, shape[-1]))


def _row_inputs(node: Node, shape: tuple[int, ...]) -> list[int]:
    """Its inputs that have the result's rows, if it works on each row alone."""
    with_rows = [i for i, each in enumerate(node.inputs) if shape_of(each)[-2:-1] == shape[-2:-1]]
    last = -1, len(node.shape) - 1
    match node.kind:
        case kind if kind in ELEMENTWISE:
            return with_rows
        case "Concat" if node.get("axis") in last:
            return with_rows
        case "MatMul" | "Gemm":
            is_rowwise = isinstance(node.inputs[1], np.ndarray) and not node.get("transA")
            is_rowwise &= all(index < 2 for index in with_rows)
        case "LayerNormalization":
            is_rowwise = node.get("axis", -1) in last
        case "Slice":
            is_rowwise = all(axis in last for axis in node.get("axes", [0], 3))
        case "Reshape":
            is_rowwise = node.shape[-2:] == shape[-2:]
        case _:
            return []
    return [0] if is_rowwise and 0 in with_rows else []


def _ancestors(node: Node | None) -> set[Node]:
    found, left = set[Node](), [node]
    while left:
        if (each := left.pop()) and each not in found:
            found.add(each)
            left += each.makers
    return found
