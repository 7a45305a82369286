"""The tiny model's network, exported in the ways that ONNX SSDs come: all with a batch of 1."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.tiny_model import LABELS, SIDE, tiny_bundle

ANCHORS = tiny_bundle().anchors
NAMES = ("background", "cat", "dog", "???", "bird")
MEAN, STD = (120.0, 128.0, 135.0), (110.0, 128.0, 120.0)


class Export:
    """The network reads `images` and gives `boxes` and `scores`; the caller adds the rest."""

    def __init__(self):
        self.model = onnx.load_model_from_string(tiny_bundle().network)
        self.graph = self.model.graph
        for tensor in self.graph.initializer:
            if tensor.data_type == TensorProto.INT64:
                shape = np.int64([1, *numpy_helper.to_array(tensor)[1:]])
                tensor.CopyFrom(numpy_helper.from_array(shape, tensor.name))
        self.input = helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])

    def add(self, kind, *inputs, output=None, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        made = [output or f"n{len(self.graph.node)}_{k}" for k in range(outputs)]
        self.graph.node.append(helper.make_node(kind, names, made, **attributes))
        return made[0] if outputs == 1 else made

    def slice(self, x, start, end, axis):
        return self.add("Slice", x, *np.int64([[start], [end], [axis]]))

    def decoded(self, anchors=ANCHORS, variances=(0.1, 0.2), rows_first=False):
        """Corners [1, anchors, 4]. TensorFlow stacks the four as rows and then transposes."""
        shift = self.add("Mul", self.slice("boxes", 0, 2, 2), np.float32(variances[0]))
        centre = self.add("Add", self.add("Mul", shift, anchors[:, 2:]), anchors[:, :2])
        growth = self.add("Mul", self.slice("boxes", 2, 4, 2), np.float32(variances[1]))
        half = self.add("Mul", self.add("Exp", growth), anchors[:, 2:] / 2)
        ends = [self.add(kind, centre, half) for kind in ("Sub", "Add")]
        if not rows_first:
            return self.add("Concat", *ends, axis=2)
        rows = [self.add("Transpose", end, perm=[0, 2, 1]) for end in ends]
        return self.add("Transpose", self.add("Concat", *rows, axis=1), perm=[0, 2, 1])

    def save(self, path, *outputs):
        del self.graph.input[:], self.graph.output[:]
        self.graph.input.append(self.input)
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        known = {"", self.input.name, *(tensor.name for tensor in self.graph.initializer)}
        waiting, ordered = list(self.graph.node), []
        while waiting:
            ordered.append(next(node for node in waiting if known.issuperset(node.input)))
            waiting.remove(ordered[-1])
            known.update(ordered[-1].output)
        del self.graph.node[:]
        self.graph.node.extend(ordered)
        onnx.save(self.model, path)
        return path

    def _constant(self, value):
        self.graph.initializer.append(
            numpy_helper.from_array(value, f"k{len(self.graph.initializer)}")
        )
        return self.graph.initializer[-1].name


def detection_api_export(path, centres="asymmetric", mode="linear"):
    """Laid out as the TensorFlow Object Detection API's, with names that tell nothing."""
    e = Export()
    e.input = helper.make_tensor_value_info("image_tensor", TensorProto.UINT8, ["n", "h", "w", 3])
    x = e.add("Transpose", e.add("Cast", "image_tensor", to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    size = np.int64([1, 3, SIDE, SIDE])
    x = e.add("Resize", x, "", "", size, mode=mode, coordinate_transformation_mode=centres)
    mean, std = np.float32([MEAN, STD]).reshape(2, 3, 1, 1)
    e.add("Div", e.add("Sub", x, mean), std, output="images")

    corners = e.decoded(ANCHORS[:, [1, 0, 3, 2]], (0.125, 0.25), rows_first=True)
    corners = e.add("Max", e.add("Min", corners, np.float32(1)), np.float32(0))
    scores = e.add("Transpose", e.add("Sigmoid", "scores"), perm=[0, 2, 1])
    tables = []
    for column in range(1, len(LABELS)):
        one = e.slice(scores, column, column + 1, 1)
        options = np.int64([6]), np.float32([0.4]), np.float32([0.1])
        kept = e.slice(e.add("NonMaxSuppression", corners, one, *options), 2, 3, 1)
        kept = e.add("Reshape", kept, np.int64([-1]))
        ids = np.full((1, len(ANCHORS), 1), column, np.float32)
        rows = e.add("Concat", corners, e.add("Transpose", one, perm=[0, 2, 1]), ids, axis=2)
        tables.append(e.add("Gather", rows, kept, axis=1))
    padding = np.tile(np.float32([0, 0, 0, 0, 0, 1]), (1, 20, 1))
    table = e.add("Concat", *tables, padding, axis=1)
    flat = e.add("Reshape", e.slice(table, 4, 5, 2), np.int64([-1]))
    table = e.add("Gather", table, e.add("TopK", flat, np.int64([20]), outputs=2)[1], axis=1)
    e.add("Identity", e.slice(table, 0, 4, 2), output="detection_boxes")
    for name, at in (("detection_scores", 4), ("detection_classes", 5)):
        e.add("Reshape", e.slice(table, at, at + 1, 2), np.int64([1, -1]), output=name)
    return e.save(path, "detection_classes", "detection_boxes", "detection_scores")


def without_names(source, path):
    """The same file, with every tensor and node of its main graph and loops numbered instead."""
    model, numbers = onnx.load(source), {"": ""}

    def number(name):
        return numbers.setdefault(name, str(len(numbers)))

    def rename(graph):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = number(value.name)
        for node in graph.node:
            node.name = ""
            node.input[:], node.output[:] = map(number, [*node.input]), map(number, [*node.output])
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    rename(attribute.g)

    rename(model.graph)
    onnx.save(model, path)
    return path
