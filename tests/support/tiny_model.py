"""A generated SSD of a few kB whose boxes depend on the picture."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle
from ssdserve.models.bundle.manifest import ClassLabel, Manifest
from ssdserve.schema.model_spec import Defaults, HeadSpec, InputSpec

SIDE = 48
LABELS = (None, "cat", "dog", None, "bird")
GRIDS = (6, 3)
SHAPES = 2  # anchors a cell


def tiny_bundle(name="tiny", seed=0):
    manifest = Manifest(
        format_version=1,
        name=name,
        input=InputSpec(SIDE, SIDE, mean=(128.0,) * 3, std=(128.0,) * 3),
        head=HeadSpec(activation="sigmoid"),
        classes=tuple(label and ClassLabel(id, label) for id, label in enumerate(LABELS)),
        defaults=Defaults(min_score=0.3, iou_threshold=0.5),
    )
    return Bundle(manifest, _anchors(), _Network(seed).build())


def _anchors():
    return np.float32(
        [
            ((x + 0.5) / grid, (y + 0.5) / grid, width / grid, height / grid)
            for grid in GRIDS
            for y in range(grid)
            for x in range(grid)
            for width, height in ((1.6, 1.1), (1.1, 1.6))
        ]
    )


class _Network:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.limits = self.constant(np.float32(0)), self.constant(np.float32(6))

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind, *inputs, output=None, **attributes):
        output = output or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def weights(self, *shape):
        """Filters of one length, so that every seed gives activations of about one size."""
        values = self.random.normal(size=(shape[0], np.prod(shape[1:])))
        values -= values.mean(axis=1, keepdims=True)
        return (values / np.linalg.norm(values, axis=1, keepdims=True)).reshape(shape)

    def conv(self, x, weights, bias, stride=1, group=1):
        size = weights.shape[-1]
        pads = [0] * 4 if size == 1 else [1] * 4 if stride == 1 else [0, 0, 1, 1]
        biases = np.full(len(weights), bias)
        constants = self.constant(np.float32(weights)), self.constant(np.float32(biases))
        return self.node(
            "Conv",
            x,
            *constants,
            kernel_shape=[size] * 2,
            strides=[stride] * 2,
            dilations=[1, 1],
            pads=pads,
            group=group,
        )

    def relu6(self, x):
        return self.node("Clip", x, *self.limits)

    def separable(self, x, inputs, outputs):
        edges = 2 * self.weights(inputs, 1, 3, 3)
        x = self.relu6(self.conv(x, edges, 1.0, stride=2, group=inputs))
        return self.relu6(self.conv(x, 1.5 * self.weights(outputs, inputs, 1, 1), 1.0))

    def head(self, features, columns, gain, bias, output):
        parts = []
        for x, grid in zip(features, GRIDS, strict=True):
            x = self.conv(x, gain * self.weights(SHAPES * columns, 16, 1, 1), bias)
            x = self.node("Transpose", x, perm=[0, 2, 3, 1])
            shape = self.constant(np.int64([-1, grid * grid * SHAPES, columns]))
            parts.append(self.node("Reshape", x, shape))
        self.node("Concat", *parts, axis=1, output=output)
        anchors = SHAPES * sum(grid * grid for grid in GRIDS)
        return helper.make_tensor_value_info(output, TensorProto.FLOAT, ["N", anchors, columns])

    def build(self):
        colours = self.random.normal(size=(8, 3, 1, 1))
        colours /= np.linalg.norm(colours, axis=1, keepdims=True)
        stem = 0.3 * colours + 6 * self.weights(8, 3, 3, 3)
        x = self.relu6(self.conv(INPUT, stem, 0.3, stride=2))
        fine = self.separable(self.separable(x, 8, 16), 16, 16)
        features = fine, self.separable(fine, 16, 16)
        outputs = [
            self.head(features, 4, 0.4, 0.0, BOXES),
            self.head(features, len(LABELS), 0.7, -3.3, SCORES),
        ]
        images = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["N", 3, SIDE, SIDE])
        graph = helper.make_graph(self.nodes, "tiny", [images], outputs, self.constants)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
