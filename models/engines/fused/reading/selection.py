"""TopK, and the gathers whose indices are computed."""

from math import prod
from operator import itemgetter

import numpy as np

from ssdserve.models.engines.fused.formulas import PRODUCT, SUM, Formula, call
from ssdserve.models.engines.fused.layers.gather import Gather
from ssdserve.models.engines.fused.layers.top_k import MOST_CANDIDATES, MOST_PICKED, TopK
from ssdserve.models.engines.fused.reading.layouts import by_rows
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.views import Value, View, Views, moved, shape_of
from ssdserve.models.engines.fused.tensors import NotCovered, Tensor, ceil_div


def read_top_k(views: Views, node: Node) -> list[Value]:
    axis, picked = node.get("axis", -1), int(np.ravel(node.get("k", index=1))[0])
    candidates, half = node.shape[axis], 8 * ceil_div(picked, 8)
    if not node.get("largest", 1) or candidates > MOST_CANDIDATES or picked > MOST_PICKED:
        raise NotCovered(
            f"it is not the largest {MOST_PICKED} or fewer of at most {MOST_CANDIDATES}"
        )

    def compute(rows: View) -> Value:
        height, width = rows.numbers.shape[2:]
        target, prologue = Tensor(height, width, 2 * half), views.formula(View(rows.numbers[0]))
        return views.add(TopK(target, candidates, picked, prologue=(prologue,)))

    both = by_rows(views, np.moveaxis(views.numbers(node.inputs[0]), axis, -1), compute)
    return [View(np.moveaxis(both[..., at : at + picked], -1, axis)) for at in (0, half)]


def read_gather(views: Views, node: Node) -> Value:
    (data, indices), axis = node.inputs, node.get("axis", 0) % len(node.shape)
    if isinstance(indices, np.ndarray):
        return View(views.numbers(data).take(indices, axis))
    table = moved(data, lambda array: np.moveaxis(array, axis, 0), views)
    rows = take_rows(views, table, [indices])
    rank = len(shape_of(indices))
    return View(np.moveaxis(rows, range(rank), range(axis, axis + rank)))


def read_gather_elements(views: Views, node: Node) -> Value:
    """The last axes, along which the indices only repeat, are taken as whole rows."""
    (data, indices), axis = node.inputs, node.get("axis", 0) % len(node.shape)
    shape = shape_of(indices)
    data = moved(
        data, itemgetter(tuple(slice(None if i == axis else n) for i, n in enumerate(shape))), views
    )
    if isinstance(indices, np.ndarray):
        return View(np.take_along_axis(views.numbers(data), indices, axis))
    numbers = views.numbers(indices)
    while numbers.ndim > axis + 1 and (numbers == numbers[..., :1]).all():
        numbers = numbers[..., 0]
    coordinates: list[Value] = list(np.indices(numbers.shape))
    coordinates[axis] = View(numbers)
    return View(take_rows(views, data, coordinates))


def read_gather_nd(views: Views, node: Node) -> Value:
    data, indices = node.inputs
    *shape, count = shape_of(indices)
    coordinates: list[Value] = list(np.indices(shape)[: node.get("batch_dims", 0)])
    coordinates += [moved(indices, itemgetter((..., axis)), views) for axis in range(count)]
    constants = [each for each in coordinates if isinstance(each, np.ndarray)]
    if len(constants) == len(coordinates):
        return View(views.numbers(data)[tuple(constants)])
    return View(take_rows(views, data, coordinates))


def take_rows(views: Views, table: Value, coordinates: list[Value]) -> np.ndarray:
    """The numbers of `table[coordinates]`, which all have one shape."""
    sizes, rest = shape_of(table)[: len(coordinates)], shape_of(table)[len(coordinates) :]
    if prod(sizes) > 2**24:
        raise NotCovered("its indices are too large for floats")
    index: Formula = 0.0
    for size, coordinate in zip(sizes, coordinates, strict=True):
        own = views.formula(moved(coordinate, lambda array: array.reshape(1, -1, 1), views))
        wrapped = call("({0} < 0 ? {0} + {1} : {0})", own, float(size))
        index = call(SUM, call(PRODUCT, index, float(size)), wrapped)
    planes = moved(table, lambda array: array.reshape(prod(sizes), 1, -1).transpose(2, 0, 1), views)
    shape = shape_of(coordinates[0])
    target = Tensor(prod(shape), 1, prod(rest))
    views.add(Gather(target, prod(sizes), prologue=(index, views.formula(planes))))
    return views.numbers(target).reshape(prod(rest), -1).T.reshape(shape + rest)
