"""Random networks of all that the fused engine covers, in the spellings that exporters use."""

import random

import numpy as np

from ssdserve.models.bundle import INPUT
from tests.models.fused.graphs import Builder
from tests.models.fused.token_blocks import TOKEN_BLOCKS, scalar


def spelt_out_hard_swish(net, x):
    gate = net.relu6(net.node("Add", x, scalar(net, 3)))
    return net.node("Div", net.node("Mul", x, gate), scalar(net, 6))


def batch_norm(net, x):
    values = net.random.uniform(0.5, 1.5, (4, net.shapes[x][0])).astype(np.float32)
    return net.node("BatchNormalization", x, *map(net.constant, values))


ACTIVATIONS = (
    lambda net, x: x,
    Builder.relu,
    Builder.relu6,
    Builder.silu,
    spelt_out_hard_swish,
    batch_norm,
    lambda net, x: net.node("LeakyRelu", x, alpha=0.1),
    lambda net, x: net.node("PRelu", x, net.by_channel(x, -0.5, 1.5)),
    lambda net, x: net.node("HardSwish", x),
    lambda net, x: net.node("Sigmoid", x),
    lambda net, x: net.node("Elu", x),
)


def activated(net, pick, x):
    return pick.choice(ACTIVATIONS)(net, x)


def conv(net, pick, x, channels=None, size=None):
    size, channels = size or pick.choice((1, 3)), channels or pick.randint(5, 40)
    return activated(net, pick, net.conv(x, channels, size, dilation=pick.choice((1, 1, 2))))


def small_stride(net, pick, x):
    return pick.choice((1, 2)) if min(net.shapes[x][1:]) > 5 else 1


def depthwise(net, pick, x):
    channels, size, stride = net.shapes[x][0], pick.choice((3, 5, 7)), small_stride(net, pick, x)
    y = net.conv(x, channels, size, stride, channels, dilation=pick.choice((1, 1, 2)))
    return activated(net, pick, y)


def separable(net, pick, x):
    y = conv(net, pick, x, size=1)
    channels = net.shapes[y][0]
    z = activated(net, pick, net.conv(y, channels, pick.choice((3, 5)), group=channels))
    return net.node("Add", y, z) if pick.random() < 0.3 else z


def grouped(net, pick, x):
    groups = pick.choice((2, 3, 4))
    y = conv(net, pick, x, groups * pick.randint(1, 6), 1)
    return net.conv(y, groups * pick.choice((2, 5, 44)), 3, group=groups)


def residual(net, pick, x):
    joined = net.node(pick.choice(("Add", "Mul", "Sub")), x, conv(net, pick, x, net.shapes[x][0]))
    return activated(net, pick, joined)


def two_convolutions(net, pick, x):
    """The branches of a RepVGG block, or the end of a ResNet block and its projection."""
    channels, stride = pick.randint(5, 40), small_stride(net, pick, x)
    if pick.random() < 0.3:
        first = net.conv(x, channels, 3, stride)
    else:
        first = net.conv(net.relu(net.conv(x, 12, 3, stride)), channels)
    return net.relu(net.node("Add", first, net.conv(x, channels, 1, stride)))


def excite(net, pick, x):
    return conv(net, pick, net.excite(x), size=pick.choice((1, 1, 3)))


def excite_channels_last(net, pick, x):
    channels = net.shapes[x][0]
    last = net.node("Transpose", x, perm=[0, 2, 3, 1])
    pooled = net.node(pick.choice(("ReduceMean", "ReduceMax")), last, axes=[1, 2], keepdims=0)
    weights = np.float32(net.random.normal(size=(channels, channels)) / channels)
    gate = net.node("Sigmoid", net.node("Gemm", pooled, net.constant(weights), transB=1))
    gate = net.node("Reshape", gate, net.integers(-1, 1, 1, channels))
    return net.node("Transpose", net.node("Mul", last, gate), perm=[0, 3, 1, 2])


def l2_normalise(net, pick, x):
    if pick.random() < 0.5:
        return net.l2_normalise(x)
    large = net.node("Mul", x, scalar(net, 300))  # whose squares overflow halves
    sums = net.node("ReduceSum", net.node("Pow", large, scalar(net, 2)), net.integers(1))
    return net.node("Div", large, net.node("Sqrt", net.node("Add", sums, scalar(net, 1e-10))))


def max_pool(net, pick, x):
    return net.pool(x, "MaxPool", pick.choice((2, 3, 5, 9)), small_stride(net, pick, x))


def average_pool(net, pick, x):
    size, stride = pick.choice((2, 3, 7)), small_stride(net, pick, x)
    return net.pool(x, "AveragePool", size, stride, count_include_pad=pick.randint(0, 1))


def ceil_pool(net, pick, x):
    channels, *sides = net.shapes[x]
    if min(sides) < 4:
        return x
    shape = channels, *(side // 2 for side in sides)
    kind, window = pick.choice(("MaxPool", "AveragePool")), {"strides": [2, 2], "ceil_mode": 1}
    return net.node(kind, x, kernel_shape=[3, 3], shape=shape, **window)


def pyramid(net, pick, x):
    channels, height, width = net.shapes[x]
    coarse = net.relu(net.conv(x, channels, 3, 2))
    scales = np.float32([1, 1, *np.divide((height + 0.01, width + 0.01), net.shapes[coarse][1:])])
    centres = pick.choice(("half_pixel", "asymmetric", "align_corners"))
    options = {"mode": pick.choice(("nearest", "linear")), "shape": net.shapes[x]}
    options["coordinate_transformation_mode"] = centres
    fine = net.node("Resize", coarse, "", net.constant(scales), **options)
    return net.node("Add", fine, x) if pick.random() < 0.5 else net.concat(fine, x)


def bilinear(net, pick, x):
    return net.upsample(x, mode="linear") if max(net.shapes[x][1:]) < 12 else x


def packed_upsampling(net, pick, x):
    """As TFLite spells it."""
    channels, height, width = net.shapes[x]
    y = net.node("Transpose", x, perm=[0, 2, 3, 1])
    for axis in (3, 2):
        y = net.node("Concat", *[net.node("Unsqueeze", y, net.integers(axis))] * 2, axis=axis)
    y = net.node("Reshape", y, net.integers(-1, 2 * height, 2 * width, channels))
    y = net.node("Transpose", y, perm=[0, 3, 1, 2], shape=(channels, 2 * height, 2 * width))
    return net.conv(activated(net, pick, y), 9, 3, 2)


def depth_and_space(net, pick, x):
    channels, (_, height, width) = pick.choice((3, 8)), net.shapes[x]
    options = {"blocksize": 2, "shape": (channels, 2 * height, 2 * width)}
    wide = conv(net, pick, x, 4 * channels)
    fine = net.node("DepthToSpace", wide, mode=pick.choice(("DCR", "CRD")), **options)
    fine = conv(net, pick, fine, channels)
    if pick.random() < 0.5:
        return net.focus(fine)
    return net.node("SpaceToDepth", fine, blocksize=2, shape=net.shapes[wide])


def branches(net, pick, x):
    parts = [conv(net, pick, x, pick.choice((8, 16, 11))) for _ in range(2)]
    return activated(net, pick, net.concat(*parts, x))


def shuffle(net, pick, x):
    half, sides = pick.randint(3, 14), net.shapes[x][1:]
    y = net.concat(conv(net, pick, x, half), conv(net, pick, x, half))
    y = net.node("Reshape", y, net.integers(-1, 2, half, *sides))
    y = net.node("Transpose", y, perm=[0, 2, 1, 3, 4])
    y = net.node("Reshape", y, net.integers(-1, 2 * half, *sides))
    return net.concat(net.channels(y, 0, half), conv(net, pick, net.channels(y, half, 2 * half)))


def pad_channels(net, pick, x):
    (channels, *sides), more = net.shapes[x], pick.randint(1, 12)
    pads = net.integers(0, 0, 0, 0, 0, more, 0, 0)
    padded = net.node("Pad", x, pads, shape=(channels + more, *sides))
    return net.relu(net.node("Add", padded, net.conv(x, channels + more)))


def pad_pixels(net, pick, x):
    (channels, height, width), (top, left, bottom, right) = (
        net.shapes[x],
        pick.choices((-1, 0, 1, 2), k=4),
    )
    shape = channels, height + top + bottom, width + left + right
    if min(shape[1:]) < 3:
        return x
    return net.node("Pad", x, net.integers(0, 0, top, left, 0, 0, bottom, right), shape=shape)


BLOCKS = (
    *(conv, depthwise, separable, grouped, residual, excite, excite_channels_last, l2_normalise),
    *(max_pool, average_pool, ceil_pool, pyramid, bilinear, packed_upsampling, depth_and_space),
    *(branches, shuffle, pad_channels, pad_pixels, two_convolutions),
)


def random_network(seed):
    """Four blocks. Each run of len(BLOCKS) / 4 seeds uses them all, in an order of its own."""
    lap, place = divmod(4 * seed, len(BLOCKS))
    blocks, pick = random.Random(lap).sample(BLOCKS, len(BLOCKS)), random.Random(seed)
    net = Builder(2 * pick.randint(5, 11), 2 * pick.randint(5, 11), pick.random() < 0.5, seed)
    x = net.conv(*pick.choice(((INPUT, 12, 3, 2), (net.focus(INPUT), 16, 3))))
    maps = [activated(net, pick, x)]
    for block in blocks[place : place + 4]:
        maps.append(block(net, pick, maps[-1]))

    def finer(x, channels):
        shape = channels, *(2 * side for side in net.shapes[x][1:])
        return net.node("DepthToSpace", net.conv(x, 4 * channels), blocksize=2, shape=shape)

    heads = (
        finer,
        net.conv,
        lambda x, channels: conv(net, pick, x, channels, 3),
        lambda x, channels: net.conv(net.conv(x, channels), channels, 3, group=channels),
        lambda x, channels: net.concat(net.conv(x, 1), net.conv(net.relu(x), channels - 1)),
    )
    return net.bundle(maps[-1:], pick.randint(2, 13), pick.randint(1, 3), pick.choice(heads))


def random_transformer(seed, blocks=None):
    """By default three blocks. Each run of len(TOKEN_BLOCKS) / 3 seeds uses them all."""
    lap, place = divmod(3 * seed, len(TOKEN_BLOCKS))
    order, pick = random.Random(lap).sample(TOKEN_BLOCKS, len(TOKEN_BLOCKS)), random.Random(seed)
    net = Builder(pick.randint(7, 24), pick.randint(7, 24), seed=seed, opset=pick.choice((17, 23)))
    x = net.conv(INPUT, pick.choice((16, 20, 32)), 3, 2)
    for block in blocks or order[place : place + 3]:
        x = block(net, pick, x)
    return net.bundle([x], pick.randint(2, 13), 1)
