"""SSDs of any shape, with seeded weights."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle
from ssdserve.models.bundle.manifest import ClassLabel, Manifest
from ssdserve.schema.model_spec import HeadSpec, InputSpec


class Builder:
    """Each method adds nodes, and returns the name of a feature map."""

    def __init__(self, height, width, same_padding=True, seed=0, opset=17):
        self.opset = opset
        self.random = np.random.default_rng(seed)
        self.same_padding = same_padding  # TensorFlow's, which leans down and right; else PyTorch's
        self.nodes, self.constants = [], []
        self.shapes = {INPUT: (3, height, width)}

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind, *inputs, shape=None, output=None, **attributes):
        output = output or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        self.shapes[output] = shape or self.shapes.get(inputs[0])
        return output

    def conv(self, x, channels, size=1, stride=1, group=1, pads=None, gain=1.0, dilation=1):
        inputs = self.shapes[x][0]
        pads, sides = self.window(x, (size - 1) * dilation + 1, stride, pads)
        weights = self.random.normal(size=(channels, inputs // group, size, size))
        weights *= gain / np.sqrt(weights[0].size)
        bias = self.random.normal(0.2, 0.3, channels)
        operands = x, self.constant(np.float32(weights)), self.constant(np.float32(bias))
        attributes = {"strides": [stride] * 2, "pads": pads, "group": group}
        return self.node(
            "Conv", *operands, shape=(channels, *sides), dilations=[dilation] * 2, **attributes
        )

    def window(self, x, size, stride, pads=None):
        """The pads, and the result's height and width."""
        sides = self.shapes[x][1:]
        if pads is None and self.same_padding:
            totals = [max((-(-side // stride) - 1) * stride + size - side, 0) for side in sides]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        elif pads is None:
            pads = [size // 2] * 4
        sides = [
            (side + pads[i] + pads[i + 2] - size) // stride + 1 for i, side in enumerate(sides)
        ]
        return pads, sides

    def integers(self, *values):
        return self.constant(np.int64(values))

    def by_channel(self, x, low, high):
        return self.constant(np.float32(self.random.uniform(low, high, (self.shapes[x][0], 1, 1))))

    def pool(self, x, kind, size, stride, pads=None, **attributes):
        pads, sides = self.window(x, size, stride, pads)
        attributes |= {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": pads}
        return self.node(kind, x, shape=(self.shapes[x][0], *sides), **attributes)

    def concat(self, *parts):
        shape = sum(self.shapes[x][0] for x in parts), *self.shapes[parts[0]][1:]
        return self.node("Concat", *parts, axis=1, shape=shape)

    def channels(self, x, start, end):
        bounds = map(self.integers, (start, end, 1))
        return self.node("Slice", x, *bounds, shape=(end - start, *self.shapes[x][1:]))

    def focus(self, x):
        """Space to depth, as YOLO spells it."""
        channels, height, width = self.shapes[x]
        rest = self.integers(height, width), self.integers(2, 3), self.integers(2, 2)
        shape = channels, height // 2, width // 2
        corners = (self.integers(y, x) for x in (0, 1) for y in (0, 1))
        return self.concat(*(self.node("Slice", x, at, *rest, shape=shape) for at in corners))

    def upsample(self, x, **attributes):
        channels, height, width = self.shapes[x]
        scales, shape = self.constant(np.float32([1, 1, 2, 2])), (channels, 2 * height, 2 * width)
        return self.node("Resize", x, "", scales, shape=shape, **attributes)

    def silu(self, x):
        return self.node("Mul", x, self.node("Sigmoid", x))

    def excite(self, x):
        channels = self.shapes[x][0]
        pooled = self.node("GlobalAveragePool", x, shape=(channels, 1, 1))
        gate = self.conv(self.relu(self.conv(pooled, max(channels // 32 * 8, 3))), channels)
        return self.node("Mul", x, self.node("HardSigmoid", gate, alpha=1 / 6))

    def l2_normalise(self, x, expand=True):
        """As torchvision spells it. ONNX Runtime cannot capture its Expand in a CUDA graph."""
        norm = self.node(
            "Clip", self.node("ReduceL2", x, axes=[1]), self.constant(np.float32(1e-12))
        )
        unit = self.node(
            "Div", x, self.node("Expand", norm, self.node("Shape", x)) if expand else norm
        )
        return self.node("Mul", unit, self.by_channel(x, 2, 4))

    def relu(self, x):
        return self.node("Relu", x)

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
        outputs = []
        for name, width in ((BOXES, 4), (SCORES, columns)):
            parts, anchors = [], 0
            for x in features:
                y = self.node("Transpose", head(x, cell_anchors * width), perm=[0, 2, 3, 1])
                anchors += int(np.prod(self.shapes[y])) // width
                parts.append(self.node("Reshape", y, self.constant(np.int64([0, -1, width]))))
            self.node("Concat", *parts, axis=1, output=name)
            outputs.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", anchors, width])
            )
        _, height, width = self.shapes[INPUT]
        images = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["N", 3, height, width])
        graph = helper.make_graph(self.nodes, "generated", [images], outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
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
