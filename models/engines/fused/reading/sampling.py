"""GridSample, and the weighted sum of several that makes deformable attention."""

from dataclasses import replace
from functools import partial
from itertools import groupby, permutations
from math import prod
from operator import itemgetter

import numpy as np

from ssdserve.models.engines.fused.formulas import (
    MAXIMUM,
    MINIMUM,
    PRODUCT,
    SUM,
    Formula,
    call,
    total,
)
from ssdserve.models.engines.fused.layers.sampling import MOST_POINTS, SampledMap, Sampling
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.views import Value, View, Views, moved, shape_of
from ssdserve.models.engines.fused.substitution import seen_through
from ssdserve.models.engines.fused.tensors import NotCovered, Scattered, Span, Tensor


def read_grid_sample(views: Views, node: Node) -> Value:
    """Each output pixel is a query with one point, and each of the batch is a head."""
    mode, padding = node.get("mode", "linear"), node.get("padding_mode", "zeros")
    if len(node.shape) != 4 or "cubic" in mode or padding == "reflection":
        raise NotCovered("it is cubic, reflects or is not over a feature map")
    heads, channels, height, width = node.shape
    grid, positions = node.inputs[1], []
    for axis, size in enumerate((width, height)):
        planes = moved(grid, partial(_coordinates, axis=axis), views)
        scale = (size - node.get("align_corners", 0)) / 2
        position = call(SUM, call(PRODUCT, views.formula(planes), scale), (size - 1) / 2)
        if padding == "border":
            position = call(MINIMUM, call(MAXIMUM, position, 0.0), size - 1.0)
        positions.append(call("rintf({0})", position) if mode == "nearest" else position)
    sides = shape_of(grid)[1:3]
    source = _sampled_map(views, views.numbers(node.inputs[0]))
    target = Tensor(prod(sides), 1, 8 * source.source.chunks)
    views.add(Sampling(target, (source,), heads, prologue=(*positions, 1.0)))
    return View(views.numbers(target).reshape(heads, -1, *sides)[:, :channels])


def read_weighted_samples(views: Views, node: Node, axes: tuple[int, ...]) -> View | None:
    """A ReduceSum, with its axes kept, if it is over samples that were multiplied by weights."""
    product = node.makers[0]
    if product is None or product.kind != "Mul":
        return None
    ends = range(-len(axes), 0)
    kept = [1 if axis in axes else size for axis, size in enumerate(node.shape)]

    def as_rows(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.broadcast_to(array, node.shape), axes, ends).reshape(prod(kept), -1)

    for samples, weights in permutations(product.inputs):
        if isinstance(samples, np.ndarray) or shape_of(samples) != node.shape:
            continue
        if isinstance(views.makers.get(views.owner(views.numbers(samples).flat[0])), Sampling):
            rows = as_rows(views.numbers(samples))
            result = _weighted(views, rows, moved(weights, as_rows, views))
            return None if result is None else View(result.reshape(kept))
    return None


def _coordinates(grid: np.ndarray, axis: int) -> np.ndarray:
    return grid[..., axis].reshape(len(grid), -1).T[None]


def _sampled_map(views: Views, numbers: np.ndarray) -> SampledMap:
    """It is copied unless its pixels are in order and each head is whole chunks."""
    heads, channels, height, width = numbers.shape
    located = views.locate(numbers)
    if len(located) == 1 and channels % 8 == 0 and numbers.min() >= 0:
        ((tensor, elements),) = located.items()
        channel, pixel = divmod(int(elements.flat[0]), tensor.pixels)
        own = np.arange(prod(tensor.shape), dtype=np.int32).reshape(tensor.channels, -1)
        own = own[channel : channel + heads * channels, pixel : pixel + height * width]
        if channel % 8 == 0 and np.array_equal(own, elements.reshape(heads * channels, -1)):
            return SampledMap(Span(tensor, channel // 8, len(own) // 8), height, width, pixel, 1)
    padded = np.pad(numbers, ((0, 0), (0, -channels % 8), (0, 0), (0, 0)), constant_values=-1)
    copy = views.tensor(View(padded.reshape(1, -1, height, width)))
    return SampledMap(Span.of(copy), height, width, 0, 1)


def _weighted(views: Views, samples: np.ndarray, weights: Value) -> np.ndarray | None:
    """Both are [heads × channels × queries, points], or else there is no result."""
    owners = [views.makers.get(views.owner(number)) for number in samples[0]]
    layers = [each for each in owners if isinstance(each, Sampling) and each.prologue[2] == 1.0]
    shapes = {
        (each.heads, each.target.channels, each.maps[0].points, len(each.maps)) for each in layers
    }
    if len(layers) < len(owners) or len(layers) > MOST_POINTS or len(shapes) > 1:
        return None
    heads, all_channels, *counts = shapes.pop()
    starts = np.array([views.start(each.target) for each in layers])
    channels, pixels = np.divmod(samples - starts, [each.target.pixels for each in layers])
    queries = int(np.append(channels[:, 0], -1).astype(bool).argmax())
    if counts != [1, 1] or not queries or len(samples) % (heads * queries):
        return None

    def split(array: np.ndarray) -> np.ndarray:
        return array.reshape(heads, -1, queries, len(layers))

    channels, pixels = split(channels), split(pixels)
    own = np.arange(all_channels).reshape(heads, -1, 1, 1)[:, : channels.shape[1]]
    factors = split(weights if isinstance(weights, np.ndarray) else views.numbers(weights))
    if own.shape[1] != channels.shape[1] or not all(
        (found == wanted).all()
        for found, wanted in ((channels, own), (pixels, pixels[0, 0]), (factors, factors[:, :1]))
    ):
        return None

    maps, positions = [], (list[Formula](), list[Formula]())
    for layer, run in groupby(enumerate(layers), key=itemgetter(1)):
        points = [point for point, _ in run]
        maps.append(replace(layer.maps[0], points=len(points)))
        places = np.full((len(layers), queries, heads), -1, np.int32)
        places[points] = heads * pixels[0, 0].T[points, :, None] + np.arange(heads)
        use = Scattered(Tensor(layer.target.pixels, heads, 1), places)
        for terms, formula in zip(positions, layer.prologue, strict=False):
            terms.append(seen_through(formula, use))
    shares = views.formula(moved(weights, lambda array: split(array)[:, 0].T, views))
    prologue = *map(total, positions), shares
    target = views.add(
        Sampling(Tensor(queries, 1, all_channels), tuple(maps), heads, prologue=prologue)
    )
    return views.numbers(target).reshape(heads, -1, queries)[:, : channels.shape[1]]
