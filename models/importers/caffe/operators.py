"""Caffe's layers as ONNX. Where Caffe and OpenCV 4 differ, these follow OpenCV."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from math import prod

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.translation import layers, priors
from ssdserve.models.importers.translation.layers import SlidingWindow, by_channel
from ssdserve.models.importers.translation.nodes import (
    SourceNode,
    Translate,
    direct,
    unchanged,
    unsupported,
)
from ssdserve.models.importers.translation.tracer import GraphTracer, Operand, check_size

# Takes the size of each blob that a layer must have, and gives the blobs.
Blobs = Callable[..., list[np.ndarray]]


class Mismatch(SetupError):
    """The weights are another graph's."""


def operators(weights: Mapping[str, list[np.ndarray]]) -> dict[str, Translate]:
    def blobs(node: SourceNode, *sizes: int) -> list[np.ndarray]:
        found = weights.get(node.name, [])
        if (stored := [blob.size for blob in found]) != list(sizes):
            raise Mismatch(
                f"the layer {node.name!r} needs weights of sizes {list(sizes)}, "
                f"and there are {stored or 'none'}"
            )
        return found

    def weighted(translate: Translate) -> Translate:
        return lambda t, node, *inputs: translate(t, node, partial(blobs, node), *inputs)

    return _PLAIN | {kind: weighted(translate) for kind, translate in _WEIGHTED.items()}


def _pair(node: SourceNode, name: str, default: int, stem: str = "") -> list[int]:
    both = (node.integers(name, default) * 2)[:2]
    sides = (f"{stem or name}_{side}" for side in "hw")
    return [node.integer(side, each) for side, each in zip(sides, both, strict=True)]


def _window(node: SourceNode) -> SlidingWindow:
    pads, kernel = _pair(node, "pad", 0), _pair(node, "kernel_size", 0, "kernel")
    return SlidingWindow(kernel, _pair(node, "stride", 1), pads, pads, _pair(node, "dilation", 1))


def _convolution(t: GraphTracer, node: SourceNode, blobs: Blobs, x: Operand) -> Operand:
    at, outputs = _window(node), node.integer("num_output")
    groups = node.integer("group", x.shape[1] if "Depthwise" in node.kind else 1)
    shape = outputs, x.shape[1] // groups, *at.kernel
    weights, *bias = blobs(prod(shape), *[outputs] * node.flag("bias_term", True))
    if node.kind != "Deconvolution":
        return layers.convolve(t, x, weights.reshape(shape), bias[0] if bias else None, at)
    y = layers.deconvolve(t, x, weights.reshape(groups, shape[1], -1, *at.kernel), at, (0, 0))
    return t.op("Add", y, by_channel(y, bias[0])) if bias else y


def _inner_product(t: GraphTracer, node: SourceNode, blobs: Blobs, x: Operand) -> Operand:
    x = layers.reshape(t, x, [*x.shape[: node.integer("axis", 1)], -1])
    outputs = node.integer("num_output")
    weights, *bias = blobs(outputs * x.shape[-1], *[outputs] * node.flag("bias_term", True))
    matrix = weights.reshape(-1, outputs).T if node.flag("transpose") else weights
    return layers.dense(t, x, matrix.reshape(outputs, -1), bias[0] if bias else None)


def _batch_norm(t: GraphTracer, node: SourceNode, blobs: Blobs, x: Operand) -> Operand:
    if not node.flag("use_global_stats", True):
        raise unsupported(node, "use_global_stats: false, which is for training")
    mean, variance, (count,) = blobs(x.shape[1], x.shape[1], 1)
    factor = 1 / count if count else 0
    parts = np.ones(1), np.zeros(1), mean * factor, variance * factor
    return layers.batch_norm(t, x, parts, node.number("eps", 1e-5))


def _scale(
    t: GraphTracer, node: SourceNode, blobs: Blobs, x: Operand, by: Operand | None = None
) -> Operand:
    axis, biased = node.integer("axis", 1), node.flag("bias_term")
    if by is not None and not biased:  # a squeeze-and-excite gate
        rest = len(x.shape) - axis - len(by.shape)
        return t.op("Mul", x, layers.reshape(t, by, [*[1] * axis, *by.shape, *[1] * rest]))
    if by is not None or (axis, node.integer("num_axes", 1)) != (1, 1):
        raise unsupported(node, "weights that are not one a channel")
    scale, *shift = (by_channel(x, blob) for blob in blobs(*[x.shape[1]] * (1 + biased)))
    return layers.affine(t, x, scale, shift[0] if shift else 0 * scale)


def _normalize(t: GraphTracer, node: SourceNode, blobs: Blobs, x: Operand) -> Operand:
    (scale,) = blobs(1 if node.flag("channel_shared", True) else x.shape[1])
    axes = [1, 2, 3] if node.flag("across_spatial", True) else [1]
    return t.op(
        "Mul", layers.normalise(t, x, axes, node.number("eps", 1e-10)), by_channel(x, scale)
    )


def _prelu(t: GraphTracer, node: SourceNode, blobs: Blobs, x: Operand) -> Operand:
    (slopes,) = blobs(1 if node.flag("channel_shared") else x.shape[1])
    return layers.leaky(t, x, by_channel(x, slopes))


def _pooling(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    if (method := node.text("pool", "MAX")) not in ("MAX", "0", "AVE", "1"):
        raise unsupported(node, f"the method {method}")
    kind = "MaxPool" if method in ("MAX", "0") else "AveragePool"
    if node.flag("global_pooling"):
        return t.op(f"Global{kind}", x)
    round_up = node.flag("ceil_mode", True) and node.text("round_mode") not in ("FLOOR", "1")
    return layers.pool(t, x, kind, _window(node), round_up, count_pads=True)


def _local_response(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    across = node.text("norm_region") not in ("WITHIN_CHANNEL", "1")
    curve = node.number("alpha", 1), node.number("beta", 0.75), node.number("k", 1) if across else 1
    return layers.local_response(t, x, node.integer("local_size", 5), *curve, across)


def _interpolate(
    t: GraphTracer, node: SourceNode, x: Operand, like: Operand | None = None
) -> Operand:
    if any(map(node.text, ("zoom_factor", "shrink_factor"))):
        zoom, shrink = node.integer("zoom_factor", 1), node.integer("shrink_factor", 1)
        size = [(side - 1) // shrink * zoom + 1 for side in x.shape[2:]]
    else:
        size = list(like.shape[2:]) if like else [node.integer("height"), node.integer("width")]
    if node.integer("pad_beg", 0) or node.integer("pad_end", 0):
        raise unsupported(node, "padding")
    return layers.resize(t, x, size, "linear", "align_corners")


def _eltwise(t: GraphTracer, node: SourceNode, *inputs: Operand) -> Operand:
    kinds = {"PROD": "Mul", "0": "Mul", "SUM": "Add", "1": "Add", "MAX": "Max", "2": "Max"}
    factors = node.numbers("coeff", *[1] * len(inputs))
    terms = [x if by == 1 else t.op("Mul", x, by) for x, by in zip(inputs, factors, strict=True)]
    return reduce(partial(t.op, kinds[node.text("operation", "SUM")]), terms)


def _power(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    y = layers.affine(t, x, node.number("scale", 1), node.number("shift", 0))
    return y if node.number("power", 1) == 1 else t.op("Pow", y, node.number("power"))


def _permute(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    order = node.integers("order")
    return t.op("Transpose", x, perm=order + [at for at in range(len(x.shape)) if at not in order])


def _flatten(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    after = x.shape[node.integer("end_axis", -1) :][1:]
    return layers.reshape(t, x, [*x.shape[: node.integer("axis", 1)], -1, *after])


def _reshape(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    axis, count = node.integer("axis", 0), node.integer("num_axes", -1)
    axis += len(x.shape) + 1 if axis < 0 else 0
    after = x.shape[axis + count :] if count >= 0 else ()
    shape = [*layers.keep_zeros(x, [*x.shape[:axis], *node.integers("dim")]), *after]
    return layers.reshape(t, x, shape)


def _slice(t: GraphTracer, node: SourceNode, x: Operand) -> list[Operand]:
    axis = node.integer("axis", node.integer("slice_dim", 1))
    if points := node.integers("slice_point"):
        return layers.split(t, x, axis, np.diff([0, *points, x.shape[axis]]).tolist())
    return layers.split_evenly(t, x, axis, node.integer("tops"))


def _crop(t: GraphTracer, node: SourceNode, x: Operand, like: Operand) -> Operand:
    axis = node.integer("axis", 2) % len(x.shape)
    starts = np.broadcast_to(node.integers("offset", 0), len(x.shape) - axis).tolist()
    spans = (slice(at, at + side) for at, side in zip(starts, like.shape[axis:], strict=True))
    return layers.index(t, x, [*[slice(None)] * axis, *spans])


def _prior_box(_t: GraphTracer, node: SourceNode, cells: Operand, image: Operand) -> Operand:
    grid = cells.shape[:1:-1]
    sides = [node.integer(f"img_{side}", node.integer("img_size", 0)) for side in "wh"]
    size = sides if all(sides) else list(image.shape[:1:-1])
    steps = [node.number(f"step_{side}", node.number("step", 0)) for side in "wh"]
    ratios, larger = priors.other_ratios(node, node.flag("flip", True)), node.numbers("max_size")
    shapes, shifts = priors.dense(node, ratios)
    shapes += zip(node.numbers("width"), node.numbers("height"), strict=True)
    for at, side in enumerate(node.numbers("min_size")):
        squares = [side, np.sqrt(side * larger[at])] if larger else [side]
        shapes += [*zip(squares, squares, strict=True), *priors.stretched(side, ratios)]
    between = steps if all(steps) else np.divide(size, grid)
    centres = [node.numbers(f"offset_{side}", node.number("offset", 0.5)) for side in "wh"]
    check_size([*grid, len(shapes), len(centres[0]), 32])
    each = [priors.lay_out(grid, between, centre, shapes) for centre in zip(*centres, strict=True)]
    corners = priors.shifted(np.stack(each, axis=2).reshape(prod(grid), -1, 4), shifts, size)
    return priors.with_variances(node, corners, size, node.flag("clip", True))[None]


_WEIGHTED: dict[str, Translate] = {
    "Convolution": _convolution,
    "ConvolutionDepthwise": _convolution,
    "DepthwiseConvolution": _convolution,
    "Deconvolution": _convolution,
    "InnerProduct": _inner_product,
    "BatchNorm": _batch_norm,
    "Scale": _scale,
    "Normalize": _normalize,
    "PReLU": _prelu,
}
_PLAIN: dict[str, Translate] = {
    "Input": lambda t, _node: t.image,
    "Dropout": unchanged,
    "Split": lambda _t, node, x: [x] * node.integer("tops"),
    "ReLU": lambda t, node, x: layers.leaky(t, x, np.array(node.number("negative_slope", 0))),
    "ReLU6": lambda t, _node, x: layers.clip(t, x, 0, 6),
    "Clip": lambda t, node, x: layers.clip(t, x, node.number("min"), node.number("max")),
    "ELU": lambda t, node, x: t.op("Elu", x, alpha=float(node.number("alpha", 1))),
    "Sigmoid": direct("Sigmoid"),
    "TanH": direct("Tanh"),
    "AbsVal": direct("Abs"),
    "Softmax": lambda t, node, x: t.op("Softmax", x, axis=node.integer("axis", 1)),
    "Concat": lambda t, node, *inputs: t.op(
        "Concat", *inputs, axis=node.integer("axis", node.integer("concat_dim", 1))
    ),
    "Pooling": _pooling,
    "Eltwise": _eltwise,
    "Power": _power,
    "Permute": _permute,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Slice": _slice,
    "Crop": _crop,
    "ShuffleChannel": lambda t, node, x: layers.shuffle(t, x, node.integer("group", 1)),
    "LRN": _local_response,
    "Interp": _interpolate,
    "Upsample": lambda t, node, x: layers.repeat_pixels(t, x, node.integer("scale", 2)),
    "PriorBox": _prior_box,
}
