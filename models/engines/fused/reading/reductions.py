"""Reductions along any axes, and the normalisations that are built from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from ssdserve.models.engines.fused.formulas import (
    DIFFERENCE,
    EXP,
    MAXIMUM,
    PRODUCT,
    QUOTIENT,
    SUM,
    Formula,
    Reduction,
    call,
    constant,
)
from ssdserve.models.engines.fused.layers.group_norm import MOST_GROUP_CHUNKS, GroupNorm
from ssdserve.models.engines.fused.layers.pool import GlobalPool
from ssdserve.models.engines.fused.reading.arithmetic import apply
from ssdserve.models.engines.fused.reading.layouts import by_rows
from ssdserve.models.engines.fused.reading.nodes import Node, Operator
from ssdserve.models.engines.fused.reading.sampling import read_weighted_samples
from ssdserve.models.engines.fused.reading.views import Value, View, Views
from ssdserve.models.engines.fused.tensors import NotCovered, Tensor

_ROOT, _INVERSE_ROOT = "sqrtf({0})", "rsqrtf({0})"


def _sum(x: Formula, width: int) -> Formula:
    return Reduction("sum", x, width)


def _mean(x: Formula, width: int) -> Formula:
    return call(PRODUCT, _sum(x, width), 1 / width)


def _norm(x: Formula, width: int) -> Formula:
    return call(_ROOT, _sum(call(PRODUCT, x, x), width))


def _softmax(x: Formula, width: int) -> Formula:
    power = call(EXP, call(DIFFERENCE, x, Reduction("max", x, width)))
    return call(QUOTIENT, power, _sum(power, width))


def _standardised(x: Formula, width: int, epsilon: float, centred: bool = True) -> Formula:
    x = call(DIFFERENCE, x, _mean(x, width)) if centred else x
    variance = _mean(call(PRODUCT, x, x), width)
    return call(PRODUCT, x, call(_INVERSE_ROOT, call(SUM, variance, float(epsilon))))


_OfRow: TypeAlias = Callable[[Formula, int], Formula]  # from a row and its length
_REDUCERS: dict[str, _OfRow] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": partial(Reduction, "max"),
    "ReduceMin": lambda x, width: call("(-{0})", Reduction("max", call("(-{0})", x), width)),
    "ReduceL2": _norm,
    "ReduceSumSquare": lambda x, width: _sum(call(PRODUCT, x, x), width),
}


def dot(views: Views, x: Value, vector: np.ndarray) -> View:
    """Along the last axis, which it keeps. It is all in floats."""
    weights = constant(vector.reshape(-1, 1, 1))
    return _along(views, x, [-1], lambda row, width: _sum(call(PRODUCT, row, weights), width), 1)


def _along(views: Views, x: Value, axes: Sequence[int], build: _OfRow, size: int = 0) -> View:
    """The result has `size` along each of `axes`, or by default the input's."""

    def compute(rows: View) -> Value:
        width, *sides = rows.numbers.shape[1:]
        formula = build(views.formula(View(rows.numbers[0])), width)
        return views.map(formula, (size or width, *sides))

    axes, ends = list(map(int, axes)), range(-len(axes), 0)
    numbers = np.moveaxis(views.numbers(x), axes, ends)
    outer, inner = numbers.shape[: -len(axes)], numbers.shape[-len(axes) :]
    results = by_rows(views, numbers.reshape(*outer, -1), compute)
    return View(np.moveaxis(results.reshape(*outer, *(size or n for n in inner)), ends, axes))


def reduced_axes(node: Node) -> tuple[int, ...]:
    rank = len(node.shape)
    return tuple(sorted(int(axis) % rank for axis in node.get("axes", range(rank), 1)))


def _reduce(views: Views, node: Node) -> Value:
    x, axes, keeps = node.inputs[0], reduced_axes(node), node.get("keepdims", 1)
    if not axes:
        raise NotCovered("it has no axes")
    if node.kind == "ReduceSum" and (samples := read_weighted_samples(views, node, axes)):
        result: Value = samples
    elif (
        node.kind in ("ReduceMean", "ReduceMax")
        and node.shape[:-3] == (1,)
        and axes in ((1, 2), (2, 3))
    ):
        result = _over_pixels(views, node, axes)
    else:
        result = _along(views, x, axes, _REDUCERS[node.kind], 1)
    return result if keeps else View(views.numbers(result).squeeze(axes))


def _over_pixels(views: Views, node: Node, axes: tuple[int, ...] = (2, 3)) -> Value:
    x = node.inputs[0]
    source = views.tensor(x if axes == (2, 3) else View(np.moveaxis(views.numbers(x), 3, 1)))
    target = Tensor(1, 1, source.channels)
    views.add(GlobalPool(target, source, "max" if "Max" in node.kind else "mean"))
    return target if axes == (2, 3) else View(views.numbers(target).reshape(1, 1, 1, -1))


def softmax_axes(node: Node) -> tuple[int, ...]:
    rank = len(node.shape)
    if node.opset >= 13:
        return (node.get("axis", -1) % rank,)
    return tuple(range(node.get("axis", 1) % rank, rank))


def _unit_length(views: Views, node: Node) -> Value:
    def unit(x: Formula, width: int) -> Formula:
        return call(QUOTIENT, x, call(MAXIMUM, _norm(x, width), 1e-12))

    if node.get("p", 2) != 2:
        raise NotCovered("its norm is not L2")
    return _along(views, node.inputs[0], [node.get("axis", -1)], unit)


def _layer_norm(views: Views, node: Node) -> Value:
    def normalised(x: Formula, width: int) -> Formula:
        y = _standardised(x, width, node.get("epsilon", 1e-5), node.kind == "LayerNormalization")
        return call(SUM, call(PRODUCT, y, scale), bias)

    axes = range(node.get("axis", -1) % len(node.shape), len(node.shape))
    scale, bias = (
        constant(np.broadcast_to(each, node.shape[axes[0] :]).reshape(-1, 1, 1))
        for each in (node.get("scale", index=1), node.get("B", 0, 2))
    )
    if node.output_count > 1:
        raise NotCovered("its statistics are used")
    return _along(views, node.inputs[0], axes, normalised)


def _group_norm(views: Views, node: Node) -> Value:
    """Older opsets spell it as InstanceNormalization between two Reshapes."""
    numbers, epsilon = views.numbers(node.inputs[0]), node.get("epsilon", 1e-5)
    groups = len(numbers) * node.get("num_groups", node.shape[1])
    source = views.owner(numbers.flat[0])
    size, rest = divmod(source.channels, groups)
    is_whole = np.array_equal(numbers.ravel(), views.numbers(source).ravel())
    if is_whole and not rest and np.lcm(size, 16) <= 8 * MOST_GROUP_CHUNKS:
        y: Value = views.add(GroupNorm(replace(source), source, size, epsilon))
    else:
        rows = View(numbers.reshape(groups, -1))
        y = _along(views, rows, [1], partial(_standardised, epsilon=epsilon))
    scale, bias = (
        np.repeat(each, node.shape[1] // len(each)).reshape(-1, *[1] * (len(node.shape) - 2))
        for each in (node.get("scale", index=1), node.get("B", index=2))
    )
    y = View(views.numbers(y).reshape(node.shape))
    return apply(views, SUM, apply(views, PRODUCT, y, scale), bias)


REDUCTIONS: dict[str, Operator] = {
    **dict.fromkeys(_REDUCERS, _reduce),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _over_pixels),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _group_norm),
    "LpNormalization": _unit_length,
    "Softmax": lambda views, node: _along(views, node.inputs[0], softmax_axes(node), _softmax),
}
