"""Matrix products. One with constant weights is a 1×1 convolution over its rows."""

from math import prod

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Window
from ssdserve.models.engines.fused.formulas import PRODUCT, SUM
from ssdserve.models.engines.fused.layers.matmul import MatMul
from ssdserve.models.engines.fused.reading.arithmetic import apply
from ssdserve.models.engines.fused.reading.layouts import by_rows
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.reductions import dot
from ssdserve.models.engines.fused.reading.views import Value, View, Views, moved, shape_of
from ssdserve.models.engines.fused.reading.windows import convolve
from ssdserve.models.engines.fused.tensors import Tensor


def read_matmul(views: Views, node: Node) -> Value:
    return _product(views, *node.inputs)


def read_gemm(views: Views, node: Node) -> Value:
    left, right = (
        moved(each, np.transpose, views) if node.get(name) else each
        for each, name in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    y, alpha = _product(views, left, right), node.get("alpha", 1.0)
    y = y if alpha == 1 else apply(views, PRODUCT, y, alpha)
    return apply(views, SUM, y, np.array(node.get("C", 0, 2) * node.get("beta", 1.0)))


def _product(views: Views, left: Value, right: Value) -> Value:
    def swapped(value: Value) -> Value:
        return moved(value, lambda array: array.swapaxes(-1, -2), views)

    ranks = len(shape_of(left)), len(shape_of(right))
    if ranks[1] == 1:
        column = moved(right, lambda array: array[:, None], views)
        return View(views.numbers(_product(views, left, column))[..., 0])
    if ranks[0] == 1:
        row = moved(left, lambda array: array[None], views)
        return View(views.numbers(_product(views, row, right))[..., 0, :])
    if isinstance(right, np.ndarray) and prod(right.shape[:-2]) == 1:
        y = _dense(views, left, right.reshape(right.shape[-2:]))
        return View(y[(None,) * (ranks[1] - ranks[0])])
    if isinstance(left, np.ndarray) and prod(left.shape[:-2]) == 1:
        return swapped(_product(views, swapped(right), swapped(left)))
    return _general(views, left, right)


def _dense(views: Views, x: Value, weights: np.ndarray) -> np.ndarray:
    def compute(rows: View) -> Value:
        height, width = rows.numbers.shape[2:]
        filters, bias = weights.T[..., None, None], np.zeros(weights.shape[1], np.float32)
        return convolve(views, rows, Window(), filters, bias, (height, width))

    if weights.shape[1] == 1:
        return dot(views, x, weights).numbers
    return by_rows(views, views.numbers(x), compute)


def _general(views: Views, left: Value, right: Value) -> Value:
    def as_planes(array: np.ndarray) -> np.ndarray:
        matrices = np.broadcast_to(array, batch + array.shape[-2:])
        return matrices.reshape(-1, *array.shape[-2:]).transpose(2, 0, 1)

    batch = np.broadcast_shapes(shape_of(left)[:-2], shape_of(right)[:-2])
    (rows, depth), columns = shape_of(left)[-2:], shape_of(right)[-1]
    prologue = tuple(views.formula(moved(each, as_planes, views)) for each in (left, right))
    target = views.add(MatMul(Tensor(prod(batch), rows, columns), depth, prologue=prologue))
    return View(views.numbers(target)[0].transpose(1, 2, 0).reshape(*batch, rows, columns))
