"""Published architectures with seeded weights. Run this to write them as bundles to benchmark:

python -m tests.models.fused.networks FOLDER
"""

import sys
from pathlib import Path

from ssdserve.models.bundle import INPUT
from ssdserve.models.bundle.store import save_bundle
from tests.models.fused.graphs import Builder


def ssdlite_mobilenet_v2():
    """The published architecture at 320×320, with 91 classes."""
    net = Builder(320, 320)
    x, features = net.conv6(INPUT, 32, 3, 2), []
    stages = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )
    for expansion, channels, repeats, stride in stages:
        for repeat in range(repeats):
            x, wide = net.inverted_residual(x, channels, 1 if repeat else stride, expansion)
            if channels == 160 and not repeat:
                features.append(wide)
    return _lite(net, [*features, net.conv6(x, 1280)])


def ssd_mobilenet_v1():
    """The default model's architecture."""
    net = Builder(300, 300)
    x, features = net.conv6(INPUT, 24, 3, 2), []
    blocks = [(48, 1), (96, 2), (96, 1), (192, 2), (192, 1), (384, 2), *[(384, 1)] * 5]
    for stage in (blocks, [(768, 2), (768, 1)]):
        for channels, stride in stage:
            x = net.conv6(net.depthwise6(x, stride), channels)
        features.append(x)
    for channels in (384, 192, 192, 96):
        features.append(net.conv6(net.conv6(features[-1], channels // 2), channels, 3, 2))
    return net.bundle(features, 91, 6)


def _lite(net, features, columns=91, size=3):
    """SSDLite's extra layers and heads."""

    def filtered(x, stride=1):
        return net.conv6(x, net.shapes[x][0], size, stride, group=net.shapes[x][0])

    for channels in (512, 256, 256, 128):
        features.append(net.conv6(filtered(net.conv6(features[-1], channels // 2), 2), channels))
    return net.bundle(features, columns, 6, lambda x, channels: net.conv(filtered(x), channels))


def ssdlite_mobilenet_v3():
    """torchvision's ssdlite320_mobilenet_v3_large."""
    net = Builder(320, 320, same_padding=False)
    x, features = net.node("HardSwish", net.conv(INPUT, 16, 3, 2)), []
    blocks = [(3, 16, 16, 0, 1), (3, 64, 24, 0, 2), (3, 72, 24, 0, 1), (5, 72, 40, 1, 2)]
    blocks += [(5, 120, 40, 1, 1)] * 2 + [(3, 240, 80, 0, 2), (3, 200, 80, 0, 1)]
    blocks += [(3, 184, 80, 0, 1)] * 2 + [(3, 480, 112, 1, 1), (3, 672, 112, 1, 1)]
    blocks += [(5, 672, 80, 1, 2)] + [(5, 480, 80, 1, 1)] * 2
    for index, (size, wide, channels, excited, stride) in enumerate(blocks):
        activation = "Relu" if index < 6 else "HardSwish"
        y = net.node(activation, net.conv(x, wide, gain=1.3)) if index else x
        features += [y] * (index == 12)
        y = net.node(activation, net.conv(y, wide, size, stride, group=wide, gain=1.3))
        y = net.conv(net.excite(y) if excited else y, channels)
        x = net.node("Add", x, y) if net.shapes[x] == net.shapes[y] else y
    return _lite(net, [*features, net.node("HardSwish", net.conv(x, 480))])


def mobiledet():
    """MobileDet for the Edge TPU, as Coral's SSDLite has it."""
    net = Builder(320, 320)
    x, features = net.conv(net.conv6(net.conv6(net.conv6(INPUT, 32, 3, 2), 8), 16, 3), 16), []
    stages = [  # a block is its size, its expansion, and whether one convolution does both
        (16, 2, [(3, 8, 1), (3, 4, 1), (3, 8, 1), (3, 4, 1)]),
        (40, 2, [(5, 8, 1), (3, 4, 1), (3, 4, 1), (3, 4, 1)]),
        (72, 2, [(3, 8, 0), (3, 8, 0), (3, 4, 1), (3, 4, 1)]),
        (96, 1, [(5, 8, 0), (5, 8, 0), (3, 8, 0), (3, 8, 0)]),
        (120, 2, [(5, 8, 0), (3, 8, 0), (5, 4, 0), (3, 8, 0)]),
        (384, 1, [(5, 8, 0)]),
    ]
    for channels, first_stride, blocks in stages:
        for index, (size, expansion, fused) in enumerate(blocks):
            wide, stride = net.shapes[x][0] * expansion, 1 if index else first_stride
            if fused:
                y = net.conv6(x, wide, size, stride)
            else:
                y = net.conv6(net.conv6(x, wide), wide, size, stride, group=wide)
            y = net.conv(y, channels, gain=0.6)
            x = net.node("Add", x, y) if index else y
        features += [x] * (channels in (96, 384))
    return _lite(net, features)


def _dense_heads(net, features):
    return net.bundle(features, 81, 4, lambda x, channels: net.conv(x, channels, 3))


def _conv_relu(net, x, *shape, **options):
    return net.relu(net.conv(x, *shape, gain=1.35, **options))


def _extras(net, features, widths):
    for index, (narrow, wide) in enumerate(widths):
        x, unpadded = _conv_relu(net, features[-1], narrow), index >= len(widths) - 2
        features.append(_conv_relu(net, x, wide, 3, 2 - unpadded, pads=[1 - unpadded] * 4))
    return _dense_heads(net, features)


def vgg16_ssd300():
    net, x = Builder(300, 300, same_padding=False), INPUT
    for stage, (channels, repeats) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))):
        if stage == 4:
            first = net.l2_normalise(x, expand=False)
        if stage:
            x = net.pool(x, "MaxPool", 2, 2, [0, 0, *[int(stage == 3)] * 2])
        for _ in range(repeats):
            x = _conv_relu(net, x, channels, 3)
    x = _conv_relu(net, _conv_relu(net, net.pool(x, "MaxPool", 3, 1), 1024, 3, dilation=6), 1024)
    return _extras(net, [first, x], [(256, 512), (128, 256), (128, 256), (128, 256)])


def resnet50_ssd300():
    """NVIDIA's: three stages, the last without its stride."""
    net = Builder(300, 300, same_padding=False)
    x = net.pool(_conv_relu(net, INPUT, 64, 7, 2), "MaxPool", 3, 2)
    for narrow, repeats, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 1)):
        for index in range(repeats):
            stride = 1 if index else first_stride
            y = _conv_relu(net, _conv_relu(net, x, narrow), narrow, 3, stride)
            shortcut = x if index else net.conv(x, 4 * narrow, 1, stride)
            x = net.relu(net.node("Add", net.conv(y, 4 * narrow, gain=0.4), shortcut))
    return _extras(net, [x], [(256, 512), (256, 512), (128, 256), (128, 256), (128, 256)])


def yolox_s():
    net = Builder(640, 640, same_padding=False)

    def conv(x, *shape):
        return net.silu(net.conv(x, *shape, gain=1.3))

    def csp(x, channels, repeats, shortcut=False):
        y = conv(x, channels // 2)
        for _ in range(repeats):
            z = conv(conv(y, channels // 2), channels // 2, 3)
            y = net.node("Add", y, z) if shortcut else z
        return conv(net.concat(y, conv(x, channels // 2)), channels)

    fine = csp(conv(conv(net.focus(INPUT), 32, 3), 64, 3, 2), 64, 1, True)
    fine = csp(conv(fine, 128, 3, 2), 128, 3, True)
    middle = csp(conv(fine, 256, 3, 2), 256, 3, True)
    x = conv(conv(middle, 512, 3, 2), 256)
    x = conv(net.concat(x, *(net.pool(x, "MaxPool", size, 1) for size in (5, 9, 13))), 512)
    coarse = conv(csp(x, 512, 1), 256)
    middle = conv(csp(net.concat(net.upsample(coarse), middle), 256, 1), 128)
    levels = [csp(net.concat(net.upsample(middle), fine), 128, 1)]
    for lateral, channels in ((middle, 256), (coarse, 512)):
        levels.append(csp(net.concat(conv(levels[-1], channels // 2, 3, 2), lateral), channels, 1))
    stems = [conv(x, 128) for x in levels]
    return net.bundle(stems, 80, 1, lambda x, n: net.conv(conv(conv(x, 128, 3), 128, 3), n))


NETWORKS = ssdlite_mobilenet_v3, mobiledet, vgg16_ssd300, resnet50_ssd300, yolox_s

if __name__ == "__main__":
    for make in NETWORKS:
        save_bundle(make(), Path(sys.argv[1]) / make.__name__)
