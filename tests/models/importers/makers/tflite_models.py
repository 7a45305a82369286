"""Converts a trained SSDLite to TFLite in each number format, as it is and with an FPN neck.

The neck and its heads have seeded random weights, on the trained MobileNet v2.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tensorflow as tf
from PIL import Image

frozen, photos, out = map(Path, sys.argv[1:])
trained = tf.compat.v1.GraphDef.FromString(frozen.read_bytes())
BACKBONE = "FeatureExtractor/MobilenetV2"


def tensors(image, *names):
    """The trained graph's tensors, given the normalised image."""
    part = tf.compat.v1.GraphDef()
    part.CopyFrom(trained)
    entry = next(node for node in part.node if node.name == "Preprocessor/sub")
    entry.CopyFrom(tf.compat.v1.NodeDef(name=entry.name, op="Placeholder"))
    entry.attr["dtype"].type = tf.float32.as_datatype_enum
    part = tf.compat.v1.graph_util.extract_sub_graph(part, list(names))
    outputs = [f"{name}:0" for name in names]
    return tf.graph_util.import_graph_def(part, {"Preprocessor/sub:0": image}, outputs)


def post_process(boxes, scores, anchors, classes, regular):
    """A function that the converter replaces with the detection operator."""
    options = {
        "max_detections": "i: 20",
        "max_classes_per_detection": "i: 1",
        "detections_per_class": "i: 20",
        "use_regular_nms": f"b: {str(regular).lower()}",
        "nms_score_threshold": "f: 1e-8",
        "nms_iou_threshold": "f: 0.6",
        "num_classes": f"i: {classes}",
        "y_scale": "f: 10",
        "x_scale": "f: 10",
        "h_scale": "f: 5",
        "w_scale": "f: 5",
    }
    attributes = " ".join(f'attr {{ key: "{k}" value {{ {v} }} }}' for k, v in options.items())

    @tf.function(experimental_implements=f'name: "TFLite_Detection_PostProcess" {attributes}')
    def operator(boxes, scores, anchors):
        return tuple(tf.constant(0.0) for _ in range(4))

    return operator(boxes, scores, anchors)[::-1]


def person(image):
    boxes, logits, corners = tensors(image, "concat", "concat_1", "Concatenate/concat")
    low, high = corners[:, :2], corners[:, 2:]
    anchors = tf.concat([(low + high) / 2, high - low], axis=1)
    return post_process(tf.reshape(boxes, [1, -1, 4]), tf.sigmoid(logits), anchors, 1, False)


def pyramid(image):
    random = np.random.default_rng(0)

    def conv(x, channels, size=1, gain=1.0, bias=0.0):
        weights = random.normal(size=(size, size, x.shape[3], channels))
        weights = (weights - weights.mean((0, 1, 2))) * gain / (size * x.shape[3] ** 0.5)
        return tf.nn.conv2d(x, np.float32(weights), 1, "SAME") + np.float32([bias] * channels)

    def doubled(x):
        _, height, width, channels = x.shape
        x = tf.stack([tf.stack([x] * 2, axis=3)] * 2, axis=2)
        return tf.reshape(x, [1, 2 * height, 2 * width, channels])

    names = [f"{BACKBONE}/expanded_conv_{block}/output" for block in (5, 12, 14)]
    fine, middle, coarse = (conv(x, 32, gain=0.15) for x in tensors(image, *names))
    middle += doubled(coarse)
    fine += tf.compat.v1.image.resize_nearest_neighbor(middle, fine.shape[1:3])
    levels = [tf.nn.relu6(conv(x, 32, size=3)) for x in (fine, middle, coarse)]
    boxes = tf.concat([tf.reshape(conv(x, 4), [1, -1, 4]) for x in levels], axis=1)
    logits = tf.concat([tf.reshape(conv(x, 4, bias=-3), [1, -1, 4]) for x in levels], axis=1)
    anchors = [
        ((y + 0.5) / grid, (x + 0.5) / grid, 3 / grid, 2 / grid)
        for grid in (level.shape[1] for level in levels)
        for y, x in np.ndindex(grid, grid)
    ]
    return post_process(boxes, tf.sigmoid(logits), tf.constant(anchors), 3, True)


def samples(side):
    for path in sorted(photos.glob("*.jpg"))[-40:]:
        pixels = Image.open(path).convert("RGB").resize((side, side))
        yield [np.float32(pixels)[None] / 127.5 - 1]


def write_all(model, side, number_formats):
    module = tf.Module()
    module.serve = tf.function(model, input_signature=[tf.TensorSpec([1, side, side, 3])])
    with TemporaryDirectory() as saved:
        tf.saved_model.save(module, saved, module.serve.get_concrete_function())
        for number_format in number_formats:
            converted = convert(saved, side, number_format)
            (out / f"{model.__name__}_{number_format}.tflite").write_bytes(converted)


def convert(saved, side, number_format):
    converter = tf.lite.TFLiteConverter.from_saved_model(saved)
    converter.allow_custom_ops = True
    if number_format != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if number_format == "fp16":
        converter.target_spec.supported_types = [tf.float16]
    if number_format == "int8":
        converter.representative_dataset = partial(samples, side)
        converter.inference_input_type = tf.int8
    return converter.convert()


write_all(person, 300, ["float", "fp16", "int8"])
write_all(pyramid, 256, ["fp16", "int8"])
