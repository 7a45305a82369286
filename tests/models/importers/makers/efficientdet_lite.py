"""A narrow EfficientDet-Lite with seeded weights, from Keras through TensorFlow's converter.

It has the original's layers, and its odd grids of 5 and 3 cells. Its raw heads are written in
float and int8, with a table of its anchors.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow.keras import layers

photos, out = map(Path, sys.argv[1:])
SIDE, WIDTH, SHAPES, CLASSES = 320, 24, 9, 3
tf.keras.utils.set_random_seed(0)


def normalised(x, activate=True):
    x = layers.BatchNormalization(momentum=0.0)(x)
    return layers.ReLU(6)(x) if activate else x


def inverted_residual(x, channels, kernel, stride):
    y = normalised(layers.Conv2D(3 * x.shape[3], 1)(x))
    y = normalised(layers.DepthwiseConv2D(kernel, stride, "same")(y))
    y = normalised(layers.Conv2D(channels, 1)(y), False)
    return x + y if y.shape[1:] == x.shape[1:] else y


def fused(*maps):
    x = layers.ReLU(6)(tf.add_n(maps))
    return normalised(layers.SeparableConv2D(WIDTH, 3, padding="same")(x), False)


def head(levels, columns, gain, bias):
    first = layers.SeparableConv2D(WIDTH, 3, padding="same")
    last = layers.SeparableConv2D(SHAPES * columns, 3, padding="same")
    rows = [layers.Reshape((-1, columns))(last(normalised(first(x)))) for x in levels]
    depthwise, pointwise, biases = last.get_weights()
    last.set_weights([depthwise, pointwise * gain, biases + bias])
    return tf.concat(rows, axis=1)


image = layers.Input((SIDE, SIDE, 3))
x, levels = normalised(layers.Conv2D(8, 3, 2, "same")(image)), []
for channels, kernel in ((8, 3), (12, 5), (16, 3), (24, 5)):
    x = inverted_residual(inverted_residual(x, channels, kernel, 2), channels, kernel, 1)
    levels.append(normalised(layers.Conv2D(WIDTH, 1)(x), False))
halved = layers.MaxPool2D(3, 2, "same")
levels = [*levels[1:], halved(levels[-1]), halved(halved(levels[-1]))]
down = levels[-1:]
for x in levels[-2::-1]:
    down.insert(0, fused(x, tf.compat.v1.image.resize_nearest_neighbor(down[0], x.shape[1:3])))
up = down[:1]
for x, y in zip(levels[1:], down[1:], strict=True):
    up.append(fused(x, y, halved(up[-1])))
model = tf.keras.Model(image, [tf.sigmoid(head(up, CLASSES, 6, -4)), head(up, 4, 1, 0)])

paths = sorted(photos.glob("*.jpg"))[-16:]
samples = np.float32([Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in paths])
samples = (samples - 127) / 128
model(samples, training=True)  # sets the batch norms' statistics
for number_format in ("float", "int8"):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if number_format == "int8":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([each[None]] for each in samples)
        converter.inference_input_type = tf.uint8
    (out / f"efficientdet_{number_format}.tflite").write_bytes(converter.convert())

anchors = [
    ((column + 0.5) / grid, (row + 0.5) / grid, size * ratio**0.5, size / ratio**0.5)
    for grid in (level.shape[1] for level in up)
    for row, column, octave in np.ndindex(grid, grid, 3)
    for size in [3 * 2 ** (octave / 3) / grid]
    for ratio in (1, 2, 0.5)
]
np.savetxt(out / "efficientdet_anchors.csv", anchors, "%f", ",", header="cx,cy,w,h")
