"""MXNet's operators as ONNX."""

from functools import partial, reduce

import numpy as np

from ssdserve.models.importers.translation import layers, priors
from ssdserve.models.importers.translation.layers import SlidingWindow, by_channel
from ssdserve.models.importers.translation.nodes import (
    SourceNode,
    Translate,
    direct,
    unchanged,
    unsupported,
)
from ssdserve.models.importers.translation.tracer import GraphTracer, Operand, constant

_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus"}
_ARITHMETIC = {
    "Add": "elemwise_add broadcast_add broadcast_plus _plus _Plus _add _plus_scalar _PlusScalar",
    "Sub": "elemwise_sub broadcast_sub broadcast_minus _minus _Minus _sub _minus_scalar",
    "Mul": "elemwise_mul broadcast_mul _mul _Mul _mul_scalar _MulScalar",
    "Div": "elemwise_div broadcast_div _div _Div _div_scalar _DivScalar",
    "Max": "_maximum broadcast_maximum _maximum_scalar",
    "Min": "_minimum broadcast_minimum _minimum_scalar",
}


def _window(node: SourceNode) -> SlidingWindow:
    if node.text("layout", "None") not in ("None", "NCHW"):
        raise unsupported(node, f"the layout {node.text('layout')}")
    pads, strides = node.integers("pad", 0, 0), node.integers("stride", 1, 1)
    return SlidingWindow(
        node.integers("kernel"), strides, pads, pads, node.integers("dilate", 1, 1)
    )


def _convolution(
    t: GraphTracer, node: SourceNode, x: Operand, weights: Operand, bias: Operand | None = None
) -> Operand:
    expected = node.integer("num_filter"), x.shape[1] // node.integer("num_group", 1)
    if weights.shape[:2] != expected:
        raise ValueError(f"it needs weights {list(expected)}, not {list(weights.shape[:2])}")
    return layers.convolve(t, x, weights, bias, _window(node))


def _deconvolution(
    t: GraphTracer, node: SourceNode, x: Operand, weights: Operand, bias: Operand | None = None
) -> Operand:
    if any(node.integers("target_shape")):
        raise unsupported(node, "a target_shape")
    groups = constant(weights).reshape(node.integer("num_group", 1), -1, *weights.shape[1:])
    y = layers.deconvolve(t, x, groups, _window(node), node.integers("adj", 0, 0))
    return y if bias is None else t.op("Add", y, by_channel(y, bias))


def _fully_connected(
    t: GraphTracer, node: SourceNode, x: Operand, weights: Operand, bias: Operand | None = None
) -> Operand:
    rows = layers.reshape(t, x, [1, -1]) if node.flag("flatten", True) else x
    return layers.dense(t, rows, weights, bias)


def _batch_norm(
    t: GraphTracer, node: SourceNode, x: Operand, gamma: Operand, *rest: Operand
) -> Operand:
    if node.integer("axis", 1) != 1:
        raise unsupported(node, "channels on another axis than 1")
    gamma = np.ones(1) if node.flag("fix_gamma", True) else gamma
    return layers.batch_norm(t, x, (gamma, *rest), node.number("eps", 1e-3))


def _activation(
    t: GraphTracer, node: SourceNode, x: Operand, slopes: Operand | None = None
) -> Operand:
    kind = node.text("act_type", "leaky")
    if kind in ("leaky", "prelu"):
        fixed = np.array(node.number("slope", 0.25))
        return layers.leaky(t, x, fixed if slopes is None else by_channel(x, slopes))
    if kind == "elu":
        return t.op("Elu", x, alpha=node.number("slope", 0.25))
    if kind not in _ACTIVATIONS:
        raise unsupported(node, f"the type {kind}")
    return t.op(_ACTIVATIONS[kind], x)


def _pooling(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    method, convention = node.text("pool_type", "max"), node.text("pooling_convention", "valid")
    if method not in ("max", "avg") or convention not in ("valid", "full"):
        raise unsupported(node, f"{method} pooling by the {convention} convention")
    kind = "MaxPool" if method == "max" else "AveragePool"
    if node.flag("global_pool"):
        return t.op(f"Global{kind}", x)
    count_pads = node.text("count_include_pad").lower() not in ("false", "0")
    return layers.pool(t, x, kind, _window(node), convention == "full", count_pads)


def _adaptive_pooling(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    if set(node.integers("output_size", 1)) != {1}:
        raise unsupported(node, "an output larger than 1×1")
    return t.op("GlobalAveragePool", x)


def _normalisation(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    axes = {"instance": [1, 2, 3], "channel": [1], "spatial": [2, 3]}[node.text("mode", "instance")]
    return layers.normalise(t, x, axes, node.number("eps", 1e-10))


def _arithmetic(kind: str, t: GraphTracer, node: SourceNode, *inputs: Operand) -> Operand:
    return layers.arithmetic(t, kind, *inputs, *map(np.array, node.numbers("scalar")))


def _softmax(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    if node.kind == "softmax":
        if node.number("temperature", 1) != 1:
            x = t.op("Div", x, node.number("temperature"))
        return t.op("Softmax", x, axis=node.integer("axis", -1))
    if not (node.flag("multi_output") or node.text("mode") == "channel" or len(x.shape) == 2):
        raise unsupported(node, "a softmax over more than its channels")
    return t.op("Softmax", x, axis=1)


def _reshape(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    """0 keeps a side, -2 keeps the rest, -3 merges two, and -4 splits one into the next two."""
    step = -1 if node.flag("reverse") else 1
    codes, sides, shape = node.integers("shape")[::step], list(x.shape[::step]), []
    while codes:
        code = codes.pop(0)
        if code == -2:
            shape += sides
            sides = []
        elif code == -3:
            shape.append(sides.pop(0) * sides.pop(0))
        elif code == -4:
            side, parts = sides.pop(0), (codes.pop(0), codes.pop(0))
            shape += [side // max(parts) if part < 0 else part for part in parts]
        else:
            shape.append(code or sides[0])
            sides = sides[1:]
    return layers.reshape(t, x, shape[::step])


def _transpose(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    return t.op("Transpose", x, perm=node.integers("axes", *range(len(x.shape))[::-1]))


def _slice_like(t: GraphTracer, node: SourceNode, x: Operand, like: Operand) -> Operand:
    key = [slice(None)] * len(x.shape)
    for axis in node.integers("axes", *range(len(x.shape))):
        if like.shape[axis] > x.shape[axis]:
            raise ValueError("the input is larger than it was built for; give a smaller --size")
        key[axis] = slice(like.shape[axis])
    return layers.index(t, x, key)


def _slice_axis(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    key, axis = [slice(None)] * len(x.shape), node.integer("axis")
    key[axis] = slice(node.integer("begin"), node.integer("end", x.shape[axis]))
    return layers.index(t, x, key)


def _split(t: GraphTracer, node: SourceNode, x: Operand) -> list[Operand]:
    axis = node.integer("axis", 1)
    parts = layers.split_evenly(t, x, axis, node.integer("num_outputs"))
    return [t.op("Squeeze", y, [axis]) for y in parts] if node.flag("squeeze_axis") else parts


def _up_sampling(t: GraphTracer, node: SourceNode, x: Operand, *more: Operand) -> Operand:
    scale = node.integer("scale")
    if node.text("sample_type") == "bilinear":  # a depthwise deconvolution, with its weights
        pads = [scale // 2] * 2
        at = SlidingWindow(more[0].shape[2:], [scale] * 2, pads, pads)
        return layers.deconvolve(t, x, constant(more[0])[:, None], at, (0, 0))
    if more:
        raise unsupported(node, "several inputs")
    return layers.repeat_pixels(t, x, scale)


def _bilinear(t: GraphTracer, node: SourceNode, x: Operand, like: Operand | None = None) -> Operand:
    if node.text("mode", "size") not in ("size", "like"):
        raise unsupported(node, f"the mode {node.text('mode')}")
    size = [
        int(side * node.number(f"scale_{name}", 0)) or node.integer(name, 1)
        for side, name in zip(x.shape[2:], ("height", "width"), strict=True)
    ]
    centres = "align_corners" if node.flag("align_corners", True) else "half_pixel"
    return layers.resize(t, x, like.shape[2:] if like else size, "linear", centres)


def _crop(t: GraphTracer, node: SourceNode, x: Operand, like: Operand | None = None) -> Operand:
    size, starts = like.shape[2:] if like else node.integers("h_w"), node.integers("offset", 0, 0)
    if node.flag("center_crop"):
        starts = (np.subtract(x.shape[2:], size) // 2).tolist()
    spans = (slice(at, at + side) for at, side in zip(starts, size, strict=True))
    return layers.index(t, x, [..., *spans])


def _swap_axes(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    order, first, second = list(range(len(x.shape))), node.integer("dim1"), node.integer("dim2")
    order[first], order[second] = order[second], order[first]
    return t.op("Transpose", x, perm=order)


def _local_response(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    curve = node.number("alpha", 1e-4), node.number("beta", 0.75), node.number("knorm", 2)
    return layers.local_response(t, x, node.integer("nsize"), *curve)


def _pad(t: GraphTracer, node: SourceNode, x: Operand) -> Operand:
    widths, fill = node.integers("pad_width"), float(node.number("constant_value", 0))
    return t.op("Pad", x, widths[::2] + widths[1::2], fill, mode=node.text("mode"))


def _multibox_prior(_t: GraphTracer, node: SourceNode, cells: Operand) -> Operand:
    rows, columns = cells.shape[2:]
    sizes, ratios = node.numbers("sizes", 1), node.numbers("ratios", 1)
    shapes = [shape for size in sizes for shape in priors.stretched(size, ratios[:1])]
    shapes += priors.stretched(sizes[0], ratios[1:])
    steps = node.numbers("steps", -1, -1)[::-1]
    corners = priors.lay_out(
        (columns, rows),
        steps if min(steps) > 0 else [1 / columns, 1 / rows],
        node.numbers("offsets", 0.5, 0.5)[::-1],
        np.multiply(shapes, [rows / columns, 1]),
    )
    corners = corners.clip(0, 1) if node.flag("clip") else corners
    return corners.reshape(1, -1, 4).astype(np.float32)


_GROUPS: dict[str, Translate] = {
    "Convolution Convolution_v1": _convolution,
    "Deconvolution": _deconvolution,
    "FullyConnected": _fully_connected,
    "BatchNorm BatchNorm_v1 CuDNNBatchNorm SyncBatchNorm": _batch_norm,
    "Activation LeakyReLU": _activation,
    "relu": direct("Relu"),
    "sigmoid": direct("Sigmoid"),
    "exp": direct("Exp"),
    "clip": lambda t, node, x: layers.clip(t, x, node.number("a_min"), node.number("a_max")),
    "Pooling Pooling_v1": _pooling,
    "AdaptiveAvgPooling2D": _adaptive_pooling,
    "L2Normalization": _normalisation,
    "add_n ElementWiseSum": lambda t, _node, *inputs: reduce(partial(t.op, "Add"), inputs),
    "softmax Softmax SoftmaxActivation SoftmaxOutput": _softmax,
    "Concat concat": lambda t, node, *inputs: t.op("Concat", *inputs, axis=node.integer("dim", 1)),
    "Flatten flatten": lambda t, _node, x: layers.reshape(t, x, [x.shape[0], -1]),
    "Reshape reshape": _reshape,
    "expand_dims": lambda t, node, x: t.op("Unsqueeze", x, [node.integer("axis")]),
    "transpose": _transpose,
    "slice_like": _slice_like,
    "slice_axis": _slice_axis,
    "SliceChannel split": _split,
    "UpSampling": _up_sampling,
    "BilinearResize2D": _bilinear,
    "Crop": _crop,
    "SwapAxis swapaxes": _swap_axes,
    "squeeze": lambda t, node, x: layers.squeeze(t, x, node.integers("axis")),
    "LRN": _local_response,
    "hard_sigmoid": lambda t, node, x: t.op(
        "HardSigmoid", x, alpha=node.number("alpha", 0.2), beta=node.number("beta", 0.5)
    ),
    "Pad pad": _pad,
    "MultiBoxPrior": _multibox_prior,
    "Dropout BlockGrad MakeLoss _copy identity Cast cast amp_cast amp_multicast": unchanged,
    **{names: partial(_arithmetic, kind) for kind, names in _ARITHMETIC.items()},
}
OPERATORS = {name: translate for names, translate in _GROUPS.items() for name in names.split()}
