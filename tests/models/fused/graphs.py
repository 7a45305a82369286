"""SSDs of any shape, with seeded weights."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ssdserve.model_spec import HeadSpec, InputSpec
from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle
from ssdserve.models.manifest import ClassLabel, Manifest


class Builder:
    """Each method adds nodes, and returns the name of a feature map."""

    def __init__(self, height, width, same_padding=True):
        self.random = np.random.default_rng(0)
        self.same_padding = same_padding  # TensorFlow's, which leans down and right; else PyTorch's
        self.nodes, self.constants = [], []
        self.shapes = {INPUT: (3, height, width)}

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind, *inputs, shape=None, output=None, **attributes):
        output = output or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        self.shapes[output] = shape or self.shapes[inputs[0]]
        return output

    def conv(self, x, channels, size=1, stride=1, group=1, pads=None, gain=1.0, **attributes):
        inputs, *sides = self.shapes[x]
        if pads is None and self.same_padding:
            totals = [max((-(-side // stride) - 1) * stride + size - side, 0) for side in sides]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        elif pads is None:
            pads = [size // 2] * 4
        sides = [
            (side + pads[i] + pads[i + 2] - size) // stride + 1 for i, side in enumerate(sides)
        ]
        weights = self.random.normal(size=(channels, inputs // group, size, size))
        weights *= gain / np.sqrt(weights[0].size)
        bias = self.random.normal(0.2, 0.3, channels)
        operands = x, self.constant(np.float32(weights)), self.constant(np.float32(bias))
        attributes |= {"strides": [stride] * 2, "pads": pads, "group": group}
        return self.node("Conv", *operands, shape=(channels, *sides), **attributes)

    def relu6(self, x):
        return self.node("Clip", x, self.constant(np.float32(0)), self.constant(np.float32(6)))

    def conv6(self, x, channels, size=1, stride=1, **options):
        return self.relu6(self.conv(x, channels, size, stride, gain=1.3, **options))

    def depthwise6(self, x, stride=1, **options):
        channels = self.shapes[x][0]
        return self.conv6(x, channels, 3, stride, group=channels, **options)

    def inverted_residual(self, x, channels, stride, expansion):
        """Its output, and its expanded middle."""
        wide = self.conv6(x, self.shapes[x][0] * expansion) if expansion > 1 else x
        y = self.conv(self.depthwise6(wide, stride), channels)
        return self.node("Add", y, x) if self.shapes[y] == self.shapes[x] else y, wide

    def bundle(self, features, columns=5, cell_anchors=3, head=None):
        head = head or self.conv
        anchors = cell_anchors * sum(int(np.prod(self.shapes[x][1:])) for x in features)
        outputs = []
        for name, width in ((BOXES, 4), (SCORES, columns)):
            parts = []
            for x in features:
                y = self.node("Transpose", head(x, cell_anchors * width), perm=[0, 2, 3, 1])
                parts.append(self.node("Reshape", y, self.constant(np.int64([0, -1, width]))))
            self.node("Concat", *parts, axis=1, output=name)
            outputs.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", anchors, width])
            )
        _, height, width = self.shapes[INPUT]
        images = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["N", 3, height, width])
        graph = helper.make_graph(self.nodes, "generated", [images], outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        manifest = Manifest(
            format_version=1,
            name="generated",
            input=InputSpec(width, height, mean=(128.0,) * 3, std=(128.0,) * 3),
            head=HeadSpec(activation="sigmoid"),
            classes=tuple(ClassLabel(id, f"class {id}") for id in range(columns)),
        )
        return Bundle(manifest, np.full((anchors, 4), 0.5, np.float32), model.SerializeToString())


def small_v1():
    """Odd sizes, channels that are no multiple of 8, and a feature map that is also filtered."""
    net = Builder(37, 45)
    x = net.conv6(net.depthwise6(net.conv6(INPUT, 12, 3, 2)), 24)
    fine = net.conv6(net.depthwise6(x, 2), 72)
    coarse = net.conv6(net.depthwise6(fine, 2), 40, 3, 2)
    return net.bundle([fine, coarse], columns=11)


def small_v2():
    """A residual, and SSDLite's heads."""
    net = Builder(20, 16, same_padding=False)
    x, _ = net.inverted_residual(net.conv6(INPUT, 8, 3, 2), 16, 2, 1)
    x, _ = net.inverted_residual(x, 16, 1, 3)
    return net.bundle([x], head=lambda x, channels: net.conv(net.depthwise6(x), channels))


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
    features.append(net.conv6(x, 1280))
    for channels in (512, 256, 256, 128):
        features.append(
            net.conv6(net.depthwise6(net.conv6(features[-1], channels // 2), 2), channels)
        )
    return net.bundle(features, 91, 6, lambda x, channels: net.conv(net.depthwise6(x), channels))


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
