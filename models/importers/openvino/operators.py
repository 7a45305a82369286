"""OpenVINO's operations as ONNX."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from ssdserve.models.importers.translation import layers, priors
from ssdserve.models.importers.translation.layers import SlidingWindow
from ssdserve.models.importers.translation.nodes import SourceNode, Translate, direct, unsupported
from ssdserve.models.importers.translation.tracer import (
    GraphTracer,
    Operand,
    Value,
    check_size,
    constant,
    integers,
    is_whole,
    plain,
)

_ARITHMETIC = {"Add": "Add", "Subtract": "Sub", "Multiply": "Mul", "Divide": "Div"}
_ARITHMETIC |= {"Maximum": "Max", "Minimum": "Min", "Power": "Pow"}
_DIRECT = {"ReLU": "Relu", "Relu": "Relu", "HSwish": "HardSwish", "SoftPlus": "Softplus"}
_DIRECT |= {"Negative": "Neg"}
_DIRECT |= {name: name for name in ("Sigmoid", "Tanh", "Exp", "Sqrt", "Abs", "Log")}
_DIRECT |= {name: name for name in ("Erf", "Sin", "Cos")}
_ON_CONSTANTS: dict[str, Any] = {"Equal": np.equal, "Less": np.less, "Greater": np.greater}
_ON_CONSTANTS |= {"FloorMod": np.mod}
_ON_CONSTANTS |= {"Mod": np.fmod, "NotEqual": np.not_equal, "LogicalNot": np.logical_not}
_ON_CONSTANTS |= {"LessEqual": np.less_equal, "GreaterEqual": np.greater_equal}
_ON_CONSTANTS |= {"LogicalAnd": np.logical_and, "LogicalOr": np.logical_or}
_MASKS = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"


def _window(node: SourceNode, x: Operand, kernel: Any) -> SlidingWindow:
    at = SlidingWindow(kernel, node.integers("strides"), dilations=node.integers("dilations", 1, 1))
    mode = node.text("auto_pad").lower()
    if mode.startswith("same"):
        at = at.same(x)
        return at if mode == "same_upper" else replace(at, before=at.after, after=at.before)
    if mode == "valid":
        return at
    before, after = node.integers("pads_begin", 0, 0), node.integers("pads_end", 0, 0)
    return replace(at, before=before, after=after)


def _convolution(t: GraphTracer, node: SourceNode, x: Operand, weights: Operand) -> Operand:
    weights = constant(weights).reshape(-1, *weights.shape[-3:])  # joins the groups
    return layers.convolve(t, x, weights, None, _window(node, x, weights.shape[2:]))


def _deconvolution(
    t: GraphTracer, node: SourceNode, x: Operand, weights: Operand, *size: Operand
) -> Operand:
    if size or node.text("auto_pad").startswith("same"):
        raise unsupported(node, "automatic padding")
    groups = constant(weights).reshape(-1, *weights.shape[-4:])
    at = _window(node, x, weights.shape[-2:])
    return layers.deconvolve(t, x, groups, at, node.integers("output_padding", 0, 0))


def _pool(kind: str, t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    at = _window(node, x, node.integers("kernel"))
    if max(at.dilations) > 1:
        raise unsupported(node, "a dilation")
    count_pads = not (node.flag("exclude-pad") or node.flag("exclude_pad"))
    return layers.pool(t, x, kind, at, node.text("rounding_type").startswith("ceil"), count_pads)


def _convert(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    whole = "f" not in node.text("destination_type")
    if not isinstance(x, Value):
        return x.astype(np.int64 if whole else np.float32)
    if whole and not x.whole:
        raise unsupported(node, "whole numbers that are made of activations")
    return x if whole == x.whole else t.op("Cast", x, to=TensorProto.FLOAT)


def _rounded(kind: str, t: GraphTracer, _node: SourceNode, x: Operand) -> Operand:
    return x if is_whole(x) else t.op(kind, x)


def _top_k(t: GraphTracer, node: SourceNode, x: Operand, count: Operand) -> list[Operand]:
    if not isinstance(x, Value) or (node.text("mode"), node.text("sort")) != ("max", "value"):
        raise unsupported(node, "another order than the largest first")
    return t.best(x, integers(count)[0], node.integer("axis"))


def _layer_norm(t: GraphTracer, node: SourceNode, x: Operand, axes: Operand) -> Operand:
    rank = len(x.shape)
    along = sorted(axis % rank for axis in integers(axes))
    usual = node.flag("normalize_variance") and node.text("eps_mode").lower() == "inside_sqrt"
    if not usual or along != list(range(along[0], rank)):
        raise unsupported(node, "another form than layer normalisation")
    ones = np.ones(x.shape[along[0] :], np.float32)
    return t.op("LayerNormalization", x, ones, axis=-len(along), epsilon=node.number("eps"))


def _grid_sample(t: GraphTracer, node: SourceNode, x: Operand, grid: Operand) -> Operand:
    ways = {name: node.text(name) for name in ("mode", "padding_mode")}
    return t.op("GridSample", x, grid, align_corners=int(node.flag("align_corners")), **ways)


def _gather(t: GraphTracer, node: SourceNode, x: Operand, at: Operand, axis: Operand) -> Operand:
    if node.integer("batch_dims", 0):
        raise unsupported(node, "batch axes")
    return t.op("Gather", x, at, axis=integers(axis)[0])


def _gelu(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    if node.text("approximation_mode", "erf").lower() != "erf":
        raise unsupported(node, "an approximation")
    share = t.op("Add", t.op("Erf", t.op("Div", x, 2**0.5)), 1.0)
    return t.op("Mul", t.op("Mul", x, share), 0.5)


def _attention(t: GraphTracer, node: SourceNode, *inputs: Operand) -> Operand:
    if len(inputs) > 3 or node.flag("causal"):
        raise unsupported(node, "a mask or a scale")
    queries, keys, values = inputs
    scores = layers.matrix_product(t, (queries, keys), (False, True))
    shares = t.op("Softmax", t.op("Mul", scores, queries.shape[-1] ** -0.5), axis=-1)
    return t.op("MatMul", shares, values)


def _fake_quantize(t: GraphTracer, node: SourceNode, x: Operand, *ranges: Operand) -> Operand:
    """Weights are rounded as the file says. Activations are only clamped and scaled."""
    low, high, out_low, out_high = map(constant, ranges)
    span = np.where(high == low, 1, high - low)
    if not isinstance(x, Value):
        steps = node.integer("levels") - 1.0
        share = constant(t.op("Div", t.op("Sub", x.astype(np.float32), low), span)).clip(0, 1)
        return layers.affine(t, np.round(share * steps) / steps, out_high - out_low, out_low)
    bottom, top = np.minimum(low, high), np.maximum(low, high)
    if np.ptp(bottom) == np.ptp(top) == 0:
        x = layers.clip(t, x, bottom.flat[0], top.flat[0])
    else:
        x = t.op("Min", t.op("Max", x, bottom), top)
    if np.array_equal(low, out_low) and np.array_equal(high, out_high):
        return x
    scale = (out_high - out_low) / span
    return layers.affine(t, x, scale, out_low - low * scale)


def _prelu(t: GraphTracer, _node: SourceNode, x: Operand, slopes: Operand) -> Operand:
    per_channel = slopes.shape == x.shape[1:2]
    return layers.leaky(t, x, layers.by_channel(x, slopes) if per_channel else slopes)


def _swish(t: GraphTracer, _node: SourceNode, x: Operand, beta: Operand | None = None) -> Operand:
    scaled = x if beta is None or (constant(beta) == 1).all() else t.op("Mul", x, beta)
    return t.op("Mul", x, t.op("Sigmoid", scaled))


def _hard_sigmoid(t: GraphTracer, _node: SourceNode, x: Operand, *line: Operand) -> Operand:
    alpha, beta = [constant(each).item() for each in line] or (1 / 6, 0.5)
    return t.op("HardSigmoid", x, alpha=alpha, beta=beta)


def _local_response(t: GraphTracer, node: SourceNode, x: Operand, axes: Operand) -> Operand:
    alpha, beta, bias = map(node.number, ("alpha", "beta", "bias"))
    return layers.local_response(
        t, x, node.integer("size"), alpha, beta, bias, integers(axes) == [1]
    )


def _shuffle(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    if node.integer("axis", 1) not in (1, -3):
        raise unsupported(node, "channels on another axis than 1")
    return layers.shuffle(t, x, node.integer("group"))


def _depth_to_space(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    mode = "DCR" if node.text("mode").lower() == "blocks_first" else "CRD"
    return t.op("DepthToSpace", x, blocksize=node.integer("block_size"), mode=mode)


def _space_to_depth(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    side = node.integer("block_size")
    y = t.op("SpaceToDepth", x, blocksize=side)
    return y if node.text("mode").lower() == "blocks_first" else layers.shuffle(t, y, side * side)


def _on_constants(function: Any, _t: GraphTracer, _node: SourceNode, *inputs: Operand) -> Operand:
    """Converters work out shapes with these."""
    check_size(np.broadcast_shapes(*(x.shape for x in inputs)))
    return plain(function(*map(constant, inputs)))


def _reduce(kind: str, t: GraphTracer, node: SourceNode, x: Operand, axes: Operand) -> Operand:
    return layers.reduction(t, kind, x, integers(axes), node.flag("keep_dims"))


def _matmul(t: GraphTracer, node: SourceNode, *inputs: Operand) -> Operand:
    return layers.matrix_product(t, inputs, [node.flag(f"transpose_{each}") for each in "ab"])


def _reshape(t: GraphTracer, node: SourceNode, x: Operand, shape: Operand) -> Operand:
    sides = integers(shape)
    return layers.reshape(t, x, layers.keep_zeros(x, sides) if node.flag("special_zero") else sides)


def _squeeze(t: GraphTracer, _node: SourceNode, x: Operand, axes: Operand | None = None) -> Operand:
    return layers.squeeze(t, x, [] if axes is None else integers(axes))


def _strided_slice(t: GraphTracer, node: SourceNode, x: Operand, *ends: Operand) -> Operand:
    begins, stops, *strides = map(integers, ends)
    masks = [node.integers(name) for name in _MASKS]
    key = layers.strided_key([begins, stops, *(strides or [[1] * len(begins)])], masks)
    return layers.index(t, x, key)


def _slice(t: GraphTracer, _node: SourceNode, x: Operand, *ends: Operand) -> Operand:
    starts, stops, steps, *axes = map(integers, ends)
    key = [slice(None)] * len(x.shape)
    for at, axis in enumerate(axes[0] if axes else range(len(starts))):
        key[axis] = slice(starts[at], stops[at], steps[at])
    return layers.index(t, x, key)


def _pad(
    t: GraphTracer, node: SourceNode, x: Operand, before: Operand, after: Operand, *fill: Any
) -> Operand:
    if (mode := node.text("pad_mode", "constant")) == "symmetric":
        raise unsupported(node, "symmetric padding")
    value = [float(constant(each).item()) for each in fill]
    return t.op("Pad", x, integers(before) + integers(after), *value, mode=mode)


def _broadcast(
    t: GraphTracer, node: SourceNode, x: Operand, shape: Operand, *_axes: Operand
) -> Operand:
    if node.text("mode") == "explicit":
        raise unsupported(node, "explicit axes")
    return t.op("Expand", x, integers(shape))


def _tile(t: GraphTracer, _node: SourceNode, x: Operand, repeats: Operand) -> Operand:
    times = integers(repeats)
    x = layers.reshape(t, x, [*[1] * (len(times) - len(x.shape)), *x.shape])
    return t.op("Tile", x, [1] * (len(x.shape) - len(times)) + times)


def _interpolate(t: GraphTracer, node: SourceNode, x: Operand, *inputs: Operand) -> Operand:
    """Version 1 takes sizes; 4 takes sizes, scales and axes; 11 takes one of the two, and axes."""
    mode = node.text("mode").removesuffix("_onnx").removesuffix("_pillow")
    padded = any(node.integers("pads_begin") + node.integers("pads_end"))
    if mode not in ("nearest", "linear") or padded or node.flag("antialias"):
        raise unsupported(node, f"padding, antialiasing or the mode {mode}")
    wanted = constant(inputs[0]).ravel()
    has_axes = len(inputs) > 1 and constant(inputs[-1]).dtype.kind == "i"
    axes = integers(inputs[-1]) if has_axes else node.integers("axes", *range(len(wanted)))
    shape = np.array(x.shape)
    if node.text("shape_calculation_mode") == "scales":
        scales = next(each for each in map(constant, inputs) if each.dtype.kind == "f")
        wanted = np.floor(shape[axes] * scales.ravel() + 1e-5)
    shape[axes] = wanted
    centres, rounding = node.text("coordinate_transformation_mode"), node.text("nearest_mode")
    if not centres:
        centres, rounding = "align_corners" if node.flag("align_corners") else "asymmetric", "floor"
    elif centres == "tf_half_pixel_for_nn":
        centres, rounding = "half_pixel", "round_prefer_ceil"
    rounding = "floor" if rounding == "simple" else rounding or "round_prefer_floor"
    fields = {"mode": mode, "coordinate_transformation_mode": centres, "nearest_mode": rounding}
    return t.op("Resize", x, None, None, shape, **fields)


def _prior_box(_t: GraphTracer, node: SourceNode, cells: Operand, image: Operand) -> Operand:
    grid, size = integers(cells)[::-1], integers(image)[::-1]
    ratios, step = priors.other_ratios(node, node.flag("flip")), node.number("step", 0)
    sides, larger = node.numbers("min_size"), node.numbers("max_size")
    if not (each_size := node.flag("scale_all_sizes", True)):  # MXNet's way
        step = size[1] / grid[1] if step == -1 else step * size[1]
        sides = [side * size[1] for side in sides]
    shapes, shifts = priors.dense(node, ratios)
    for at, side in enumerate(sides):
        square = priors.stretched(np.sqrt(side * larger[at]), [1]) if at < len(larger) else []
        last = at == len(sides) - 1
        others = priors.stretched(side if each_size else sides[0], ratios * (each_size or last))
        in_order = node.flag("min_max_aspect_ratios_order", True)
        shapes += [(side, side), *(square + others if in_order else others + square)]
    steps, offset = (step, node.number("offset")) if step else (np.divide(size, grid), 0.5)
    corners = priors.shifted(priors.lay_out(grid, steps, offset, shapes), shifts, size)
    return priors.with_variances(node, corners, size, node.flag("clip"))


def _clustered_prior_box(
    _t: GraphTracer, node: SourceNode, cells: Operand, image: Operand
) -> Operand:
    grid, size = integers(cells)[::-1], integers(image)[::-1]
    steps = [node.number(f"step_{side}", 0) or node.number("step", 0) for side in "wh"]
    shapes = list(zip(node.numbers("width"), node.numbers("height"), strict=True))
    between = steps if any(steps) else np.divide(size, grid)
    corners = priors.lay_out(grid, between, node.number("offset"), shapes)
    return priors.with_variances(node, corners, size, node.flag("clip"))


def _arithmetic(kind: str, t: GraphTracer, _node: SourceNode, *inputs: Operand) -> Operand:
    return layers.arithmetic(t, kind, *inputs)


OPERATORS: dict[str, Translate] = {
    **{name: partial(_arithmetic, kind) for name, kind in _ARITHMETIC.items()},
    **{name: direct(kind) for name, kind in _DIRECT.items()},
    **{f"Reduce{way}": partial(_reduce, f"Reduce{way}") for way in ("Mean", "Max", "Min", "Sum")},
    **{name: partial(_reduce, name) for name in ("ReduceL2", "ReduceProd")},
    **{name: partial(_on_constants, function) for name, function in _ON_CONSTANTS.items()},
    "Select": partial(_on_constants, np.where),
    "Parameter": lambda t, _node: t.image,
    "Convert": _convert,
    "FakeQuantize": _fake_quantize,
    "Convolution": _convolution,
    "GroupConvolution": _convolution,
    "ConvolutionBackpropData": _deconvolution,
    "GroupConvolutionBackpropData": _deconvolution,
    "MatMul": _matmul,
    "MaxPool": partial(_pool, "MaxPool"),
    "AvgPool": partial(_pool, "AveragePool"),
    "BatchNormInference": lambda t, node, x, *parts: layers.batch_norm(
        t, x, parts, node.number("epsilon")
    ),
    "NormalizeL2": lambda t, node, x, axes: layers.normalise(
        t, x, integers(axes), node.number("eps")
    ),
    "LRN": _local_response,
    "PReLU": _prelu,
    "Clamp": lambda t, node, x: layers.clip(t, x, node.number("min"), node.number("max")),
    "Elu": lambda t, node, x: t.op("Elu", x, alpha=node.number("alpha")),
    "Swish": _swish,
    "Mish": lambda t, _node, x: t.op("Mul", x, t.op("Tanh", t.op("Softplus", x))),
    "HSigmoid": _hard_sigmoid,
    "HardSigmoid": _hard_sigmoid,
    "SoftMax": lambda t, node, x: t.op("Softmax", x, axis=node.integer("axis")),
    "Softmax": lambda t, node, x: t.op("Softmax", x, axis=node.integer("axis")),
    "ShapeOf": lambda _t, _node, x: np.array(x.shape, np.int64),
    "Range": lambda t, _node, *ends: t.op("Range", *(constant(x).reshape(()) for x in ends)),
    "Concat": lambda t, node, *inputs: t.op("Concat", *inputs, axis=node.integer("axis")),
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda t, _node, x, axes: t.op("Unsqueeze", x, integers(axes)),
    "Transpose": lambda t, _node, x, order: t.op("Transpose", x, perm=integers(order)),
    "Gather": _gather,
    "GatherElements": lambda t, node, x, at: t.op(
        "GatherElements", x, at, axis=node.integer("axis")
    ),
    "Floor": partial(_rounded, "Floor"),
    "Ceiling": partial(_rounded, "Ceil"),
    "TopK": _top_k,
    "Einsum": lambda t, node, *inputs: t.op("Einsum", *inputs, equation=node.text("equation")),
    "ScatterNDUpdate": direct("ScatterND"),
    "MVN": _layer_norm,
    "GridSample": _grid_sample,
    "Gelu": _gelu,
    "ScaledDotProductAttention": _attention,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Split": lambda t, node, x, axis: layers.split_evenly(
        t, x, integers(axis)[0], node.integer("num_splits")
    ),
    "VariadicSplit": lambda t, _node, x, axis, sizes: layers.split(
        t, x, integers(axis)[0], integers(sizes)
    ),
    "Pad": _pad,
    "Broadcast": _broadcast,
    "Tile": _tile,
    "ShuffleChannels": _shuffle,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Interpolate": _interpolate,
    "PriorBox": _prior_box,
    "PriorBoxClustered": _clustered_prior_box,
}
