"""The blocks of detection transformers, for random networks, each in exporters' several spellings.

Every block takes a feature map and gives one. Between the two, `net.shapes` is not kept up.
"""

import numpy as np


def scalar(net, value):
    return net.constant(np.float32(value))


def normal(net, *shape, mean=0.0, spread=1.0):
    return net.constant(np.float32(net.random.normal(mean, spread, shape)))


def reshape(net, x, *sizes):
    return net.node("Reshape", x, net.integers(*sizes))


def transpose(net, x, *order):
    return net.node("Transpose", x, perm=order)


def reduce(net, kind, x, axis, keepdims=1):
    if kind == "ReduceSum" or net.opset >= 18:
        return net.node(kind, x, net.integers(axis), keepdims=keepdims)
    return net.node(kind, x, axes=[axis], keepdims=keepdims)


def cut(net, x, start, end, axis):
    return net.node("Slice", x, *map(net.integers, (start, end, axis)))


def as_tokens(net, x):
    return transpose(net, reshape(net, x, 0, net.shapes[x][0], -1), 0, 2, 1)


def as_map(net, tokens, *shape):
    return net.node(
        "Reshape", transpose(net, tokens, 0, 2, 1), net.integers(0, *shape), shape=shape
    )


def linear(net, x, inputs, outputs, gain=1.0):
    product = net.node("MatMul", x, normal(net, inputs, outputs, spread=gain / inputs**0.5))
    return net.node("Add", normal(net, outputs, spread=0.2), product)


def softmax(net, pick, x, axis=-1):
    if pick.random() < 0.7:
        return net.node("Softmax", x, axis=axis)
    powers = net.node("Exp", net.node("Sub", x, reduce(net, "ReduceMax", x, axis)))
    return net.node("Div", powers, reduce(net, "ReduceSum", powers, axis))


def layer_norm(net, pick, x, channels):
    scale, bias = normal(net, channels, mean=1, spread=0.2), normal(net, channels, spread=0.2)
    if pick.random() < 0.5:
        return net.node("LayerNormalization", x, scale, bias)
    if net.opset >= 23 and pick.random() < 0.5:
        return net.node("RMSNormalization", x, scale)
    centred = net.node("Sub", x, reduce(net, "ReduceMean", x, -1))
    variance = reduce(net, "ReduceMean", net.node("Pow", centred, scalar(net, 2)), -1)
    unit = net.node("Div", centred, net.node("Sqrt", net.node("Add", variance, scalar(net, 1e-5))))
    return net.node("Add", net.node("Mul", unit, scale), bias)


def gelu(net, pick, x):
    if net.opset >= 20:
        return net.node("Gelu", x, approximate=pick.choice(("none", "tanh")))
    gate = net.node("Add", net.node("Erf", net.node("Div", x, scalar(net, 2**0.5))), scalar(net, 1))
    return net.node("Mul", net.node("Mul", x, gate), scalar(net, 0.5))


def attend(net, pick, queries, keys, values, depth):
    """All are [images, heads, tokens, depth]."""
    if net.opset >= 23 and pick.random() < 0.5:
        return net.node("Attention", queries, keys, values)
    keys, place = transpose(net, keys, 0, 1, 3, 2), pick.choice(("queries", "both", "scores"))
    if place != "scores":
        queries = net.node(
            "Mul", queries, scalar(net, depth ** (-0.25 if place == "both" else -0.5))
        )
    if place == "both":
        keys = net.node("Mul", keys, scalar(net, depth**-0.25))
    scores = net.node("MatMul", queries, keys)
    if place == "scores":
        scores = net.node("Div", scores, scalar(net, depth**0.5))
    weights = softmax(net, pick, scores)
    if pick.random() < 0.3:  # as torch exports scaled_dot_product_attention
        weights = net.node("Where", net.node("IsNaN", weights), scalar(net, 0), weights)
    return net.node("MatMul", weights, values)


def heads_of(net, x, channels, heads, depth):
    split = reshape(net, linear(net, x, channels, heads * depth), 0, -1, heads, depth)
    return transpose(net, split, 0, 2, 1, 3)


def joined_heads(net, x, width):
    return reshape(net, transpose(net, x, 0, 2, 1, 3), 0, -1, width)


def self_attention(net, pick, x):
    """DETR's encoder: positions go into the queries and keys, and the norm comes last."""
    (channels, height, width), tokens = net.shapes[x], as_tokens(net, x)
    heads, depth = pick.choice((1, 2, 3)), pick.choice((8, 12, 16, 32, 72))
    placed = net.node("Add", tokens, normal(net, 1, height * width, channels, spread=0.3))
    parts = [heads_of(net, each, channels, heads, depth) for each in (placed, placed, tokens)]
    y = joined_heads(net, attend(net, pick, *parts, depth), heads * depth)
    y = net.node("Add", tokens, linear(net, y, heads * depth, channels))
    return as_map(net, layer_norm(net, pick, y, channels), *net.shapes[x])


def cross_attention(net, pick, x):
    """DETR's first decoder layer, whose queries are constants."""
    channels, heads, depth = net.shapes[x][0], pick.choice((2, 4)), pick.choice((8, 16))
    tokens = as_tokens(net, x)
    images = cut(net, net.node("Shape", x), 0, 1, 0)
    shape = net.node("Concat", images, net.integers(1, 1, 1), axis=0)
    queries = net.node("Expand", normal(net, 1, heads, 20, depth), shape)
    keys, values = (heads_of(net, tokens, channels, heads, depth) for _ in range(2))
    y = joined_heads(net, attend(net, pick, queries, keys, values, depth), heads * depth)
    return as_map(net, linear(net, y, heads * depth, 16), 16, 4, 5)


def yolo_attention(net, pick, x):
    """Channels come first, and a depthwise filter of the values gives the positions."""
    (_, height, width), heads, depth = net.shapes[x], pick.choice((1, 2)), pick.choice((8, 16))
    packed = reshape(net, net.conv(x, 4 * heads * depth), 0, heads, 4 * depth, -1)
    queries, keys, values = (
        cut(net, packed, a * depth, b * depth, 2) for a, b in ((0, 1), (1, 2), (2, 4))
    )
    scores = net.node("MatMul", transpose(net, queries, 0, 1, 3, 2), keys)
    weights = softmax(net, pick, net.node("Mul", scores, scalar(net, depth**-0.5)))
    y, shape = (
        net.node("MatMul", values, transpose(net, weights, 0, 1, 3, 2)),
        (2 * heads * depth, height, width),
    )
    y, values = (net.node("Reshape", e, net.integers(0, *shape), shape=shape) for e in (y, values))
    return net.node("Add", y, net.conv(values, shape[0], pick.choice((3, 7)), group=shape[0]))


def window_attention(net, pick, x):
    """A ViT's: the norm comes first, and each row of pixels attends to itself."""
    (channels, height, width), tokens = net.shapes[x], as_tokens(net, x)
    windows = reshape(net, layer_norm(net, pick, tokens, channels), -1, width, channels)
    parts = [heads_of(net, windows, channels, 2, 16) for _ in range(3)]
    y = linear(net, joined_heads(net, attend(net, pick, *parts, 16), 32), 32, channels)
    y = net.node("Mul", reshape(net, y, -1, height * width, channels), normal(net, channels))
    return as_map(net, net.node("Add", y, tokens), *net.shapes[x])


def feed_forward(net, pick, x):
    (channels, *_), tokens, hidden = net.shapes[x], as_tokens(net, x), pick.choice((20, 64))
    y = linear(net, layer_norm(net, pick, tokens, channels), channels, 2 * hidden)
    gate, value = cut(net, y, 0, hidden, -1), cut(net, y, hidden, 2 * hidden, -1)
    y = pick.choice((gelu(net, pick, gate), net.node("Mul", net.silu(gate), value)))
    return as_map(net, net.node("Add", tokens, linear(net, y, hidden, channels)), *net.shapes[x])


def deformable_attention(net, pick, x):
    (channels, *sides), tokens = net.shapes[x], as_tokens(net, x)
    heads, depth, queries = pick.choice((1, 2, 4)), pick.choice((8, 12, 16)), sides[0] * sides[1]
    counts = pick.choice(((2,), (3, 6), (4, 4)))
    points = sum(counts)
    offsets = linear(net, tokens, channels, heads * points * 2, gain=0.03)
    centres = net.constant(np.float32(net.random.uniform(-1.1, 1.1, (queries, 1, points, 2))))
    grids = net.node("Add", reshape(net, offsets, 0, queries, heads, points, 2), centres)
    grids = reshape(net, transpose(net, grids, 0, 2, 1, 3, 4), -1, queries, points, 2)
    samples = []
    for level, count in enumerate(counts):
        values = net.conv(x, heads * depth, 1, 1 + level)
        values, first = (
            reshape(net, values, -1, depth, *net.shapes[values][1:]),
            sum(counts[:level]),
        )
        samples.append(net.node("GridSample", values, cut(net, grids, first, first + count, 2)))
    logits = reshape(net, linear(net, tokens, channels, heads * points), 0, queries, heads, points)
    weights = transpose(net, softmax(net, pick, logits), 0, 2, 1, 3)
    weighted = net.node(
        "Mul", net.node("Concat", *samples, axis=-1), reshape(net, weights, -1, 1, queries, points)
    )
    shape = heads * depth, *sides
    y = reduce(net, "ReduceSum", weighted, -1, keepdims=0)
    return net.node("Reshape", y, net.integers(-1, *shape), shape=shape)


def warp(net, pick, x):
    flow = transpose(net, net.conv(x, 2, gain=0.03), 0, 2, 3, 1)
    grid = net.node("Add", flow, normal(net, *net.shapes[x][1:], 2, spread=0.6))
    options = {
        "padding_mode": pick.choice(("zeros", "border")),
        "align_corners": pick.randint(0, 1),
    }
    return net.node("GridSample", x, grid, **options)


def best_queries(net, pick, x):
    """Constants keep the scores apart, so that no rounding changes the choice."""
    (channels, height, width), tokens = net.shapes[x], as_tokens(net, x)
    picked = min(height, 3), min(width, 4)
    scores = reduce(net, "ReduceMax", net.node("Sigmoid", linear(net, tokens, channels, 5)), -1, 0)
    scores = net.node(
        "Add", scores, net.constant(np.float32(2 * net.random.permutation(height * width)))
    )
    net.node("TopK", scores, net.integers(picked[0] * picked[1]), axis=1)
    net.nodes[-1].output.append(indices := f"indices{len(net.nodes)}")
    column = net.node("Unsqueeze", indices, net.integers(-1))
    table = linear(net, net.relu(linear(net, tokens, channels, 24)), 24, 12)
    if pick.random() < 0.3:
        return as_map(net, net.node("GatherND", table, column, batch_dims=1), 12, *picked)
    rows = net.node(pick.choice(("Tile", "Expand")), column, net.integers(1, 1, 12))
    return as_map(net, net.node("GatherElements", table, rows, axis=1), 12, *picked)


def best_bins(net, pick, x):
    """D-FINE judges a box by the largest probabilities of each edge, and their mean."""
    (channels, height, width), tokens = net.shapes[x], as_tokens(net, x)
    bins = reshape(net, linear(net, tokens, channels, 4 * 9), 0, -1, 4, 9)
    best = net.node("TopK", softmax(net, pick, bins), net.integers(4), axis=-1)
    net.nodes[-1].output.append(f"unused{len(net.nodes)}")
    figures = net.node("Concat", best, reduce(net, "ReduceMean", best, -1), axis=-1)
    return as_map(net, linear(net, reshape(net, figures, 0, -1, 20), 20, 16), 16, height, width)


def group_norm(net, pick, x):
    groups = pick.choice((1, 2, 8))
    y = net.conv(x, channels := groups * pick.choice((1, 3, 8)))
    if net.opset >= 21:
        scale, bias = normal(net, channels), normal(net, channels)
        return net.node("GroupNormalization", y, scale, bias, num_groups=groups)
    ones, zeros = (net.constant(np.full(groups, each, np.float32)) for each in (1, 0))
    z = net.node("InstanceNormalization", reshape(net, y, 0, groups, -1), ones, zeros)
    z = net.node("Reshape", z, net.node("Shape", y))
    return net.relu(net.node("Mul", z, net.by_channel(y, 0.5, 1.5)))


def conv_transpose(net, pick, x):
    (channels, *sides), size, pad = net.shapes[x], pick.choice((2, 3, 4)), pick.randint(0, 1)
    stride, groups = 2 if max(sides) < 12 else 1, channels if pick.random() < 0.3 else 1
    outputs = 10 if groups == 1 else 1
    weights = normal(net, channels, outputs, size, size, spread=(groups / channels) ** 0.5 / size)
    shape = groups * outputs, *((side - 1) * stride + size - 2 * pad for side in sides)
    options = {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups, "shape": shape}
    return net.node("ConvTranspose", x, weights, normal(net, shape[0]), **options)


def masked_attention(net, pick, x):
    """No kernel takes a bias of the scores, so these are two plain products and a softmax."""
    (channels, height, width), tokens = net.shapes[x], as_tokens(net, x)
    queries, keys, values = (heads_of(net, tokens, channels, 2, 8) for _ in range(3))
    scores = net.node("MatMul", queries, transpose(net, keys, 0, 1, 3, 2))
    scores = net.node("Mul", scores, scalar(net, 0.2))
    scores = net.node("Add", scores, normal(net, height * width, height * width))
    y = joined_heads(net, net.node("MatMul", softmax(net, pick, scores), values), 16)
    return as_map(net, y, 16, height, width)


ATTENTIONS = self_attention, cross_attention, yolo_attention, window_attention
TOKEN_BLOCKS = (
    *ATTENTIONS,
    *(feed_forward, deformable_attention, warp, best_queries),
    *(group_norm, conv_transpose, masked_attention, best_bins),
)
