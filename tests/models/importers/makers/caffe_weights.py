"""Seeded weights for a Caffe graph."""

import re

import numpy as np


def field(number, payload):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(payload)) + payload if number else varint(payload)


def seeded_weights(prototxt, first_gain=1.0):
    """A caffemodel for a graph whose layers each start a line."""
    random, channels, net = np.random.default_rng(0), {"data": 3}, b""
    for layer in re.split(r"^layer ", prototxt, flags=re.MULTILINE)[1:]:

        def get(name, default=None, layer=layer):
            return [*re.findall(rf'\b{name}: "?([^\s"]+)', layer), default][0]

        kind, blobs = get("type"), []
        bottoms = [channels[name] for name in re.findall(r'bottom: "(.*?)"', layer)] or [3]
        count = sum(bottoms) if kind == "Concat" else bottoms[0]
        if "convolution" in kind.lower():
            outputs, side = int(get("num_output")), int(get("kernel_size"))
            shape = outputs, count // int(get("group", 1)), side, side
            gain = first_gain if get("bottom") == "data" else 1
            gain *= ("conf" in get("name")) or 0.5 * ("loc" in get("name")) or 1.4
            weights = random.normal(size=shape)
            weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
            blobs, count = [weights * gain / np.sqrt(weights[0].size)], outputs
            blobs += [random.normal(0.1, 0.1, count)] * (get("bias_term") != "false")
        elif kind == "BatchNorm":
            blobs = [random.normal(0, 1, count), random.uniform(8, 12, count), np.array([10])]
        elif kind == "Scale" and len(bottoms) == 1:
            blobs = [random.uniform(0.8, 1.2, count), random.normal(0.1, 0.1, count)]
        elif kind in ("Normalize", "PReLU"):
            blobs = [random.uniform(0.1, 0.5, count) * (10 if kind == "Normalize" else 1)]
        channels |= dict.fromkeys(
            re.findall(r'top: "(.*?)"', layer), count // (1 + (kind == "Slice"))
        )
        stored = (
            field(7, field(1, b"".join(field(0, side) for side in blob.shape)))
            + field(5, np.float32(blob).tobytes())
            for blob in blobs
        )
        name = field(1, get("name").encode()) + field(2, kind.encode())
        net += field(100, name + b"".join(field(7, blob) for blob in stored))
    return net
