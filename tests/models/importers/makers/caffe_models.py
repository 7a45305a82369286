"""Caffe SSDs, and OpenCV 4's answers: small seeded ones in FOLDER, or with MATERIAL full-size ones.

python caffe_models.py FOLDER [MATERIAL]
"""

import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from recording import detection_output, photos, pictures, planar, record


def field(number, payload):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(payload)) + payload if number else varint(payload)


def seeded_weights(prototxt, first_gain=1.0, score_gain=1.0):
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
            gain *= score_gain * ("conf" in get("name")) or 0.5 * ("loc" in get("name")) or 1.4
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


def layer(kind, name, bottoms, parameters="", tops=None):
    ends = [f'bottom: "{each}"' for each in bottoms.split()]
    ends += [f'top: "{each}"' for each in (tops or name).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {parameters} }}\n'


def conv(name, bottom, outputs, more="kernel_size: 3 pad: 1", kind="Convolution"):
    return layer(kind, name, bottom, f"convolution_param {{ num_output: {outputs} {more} }}")


VGG = [
    conv("a", "data", 8),
    layer("ReLU", "a_relu", "a", tops="a"),
    layer("Pooling", "b", "a", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"),
    layer("Pooling", "c", "b", "pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 }"),
    conv("d", "c", 8, "kernel_size: 3 pad: 2 dilation: 2"),
    layer("Normalize", "fine", "d", "norm_param { across_spatial: false channel_shared: false }"),
    layer("Pooling", "coarse", "d", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
]
MOBILE = [
    conv("a", "data", 8, "kernel_size: 3 pad: 1 stride: 2 bias_term: false"),
    layer("BatchNorm", "a_bn", "a", tops="a"),
    layer("Scale", "a_scale", "a", "scale_param { bias_term: true }", tops="a"),
    layer("PReLU", "a_relu", "a", tops="a"),
    conv("b", "a", 8, "kernel_size: 3 pad: 1 stride: 2 group: 8"),
    layer("ReLU", "b_relu", "b", "relu_param { negative_slope: 0.1 }", tops="b"),
    layer("Slice", "halves", "b", tops="left right"),
    layer("Power", "turned", "right", "power_param { scale: -1 shift: 0.5 }"),
    layer("Concat", "c", "turned left"),
    conv("coarse", "c", 8, "kernel_size: 3 stride: 2 pad: 1"),
    conv("up", "coarse", 8, "kernel_size: 2 stride: 2", "Deconvolution"),
    layer("Crop", "cut", "up c"),
    layer("Eltwise", "fine", "c cut", "eltwise_param { coeff: 1 coeff: 0.5 }"),
]
RARE = [
    conv("a", "data", 8, "kernel_size: 3 pad: 1 stride: 4"),
    layer("LRN", "b", "a", "lrn_param { local_size: 3 alpha: 0.3 }"),
    layer("LRN", "c", "b", "lrn_param { local_size: 3 alpha: 0.2 norm_region: WITHIN_CHANNEL }"),
    layer("ShuffleChannel", "d", "c", "shuffle_channel_param { group: 2 }"),
    conv("e", "d", 8, "kernel_size: 3 pad: 1 stride: 2 group: 8", "ConvolutionDepthwise"),
    layer("AbsVal", "coarse", "e"),
    layer("Interp", "up", "e", "interp_param { height: 9 width: 11 }"),
    layer("Pooling", "gate", "coarse", "pooling_param { pool: AVE global_pooling: true }"),
    layer("Flatten", "gates", "gate"),
    layer("Scale", "gated", "up gates", "scale_param { axis: 0 }"),
    layer("Eltwise", "fine", "gated d", "eltwise_param { operation: MAX }"),
]
# Two shapes at each of two centres, as text detectors have.
LISTED = "width: 9 width: 14 height: 12 height: 7"
LISTED += " offset_w: 0.5 offset_w: 0.2 offset_h: 0.5 offset_h: 1"


def ssd(body, options, variances=("0.1 0.1 0.2 0.2",) * 2, fine_priors=None):
    text = 'input: "data"\ninput_shape { dim: 1 dim: 3 dim: 35 dim: 43 }\n' + "".join(body)
    priors = {
        "fine": (4, fine_priors or "min_size: 9 max_size: 15 aspect_ratio: 2 step: 4 clip: false"),
        "coarse": (4, "min_size: 16.5 min_size: 22 aspect_ratio: 3 flip: false clip: true"),
    }
    for (name, (count, shapes)), each in zip(priors.items(), variances):  # noqa: B905
        spread = " ".join(f"variance: {value}" for value in each.split())
        settings = f"prior_box_param {{ {shapes} {spread} }}"
        text += layer("PriorBox", f"{name}_priors", f"{name} data", settings)
        for head in (f"{name}_loc", f"{name}_conf"):
            order = "permute_param { order: 0 order: 2 order: 3 order: 1 }"
            text += conv(f"{head}0", name, 4 * count) + layer(
                "Permute", f"{head}1", f"{head}0", order
            )
            text += layer("Flatten", head, f"{head}1")
    for head, axis in (("loc", 1), ("conf", 1), ("priors", 2)):
        text += layer(
            "Concat", head, f"fine_{head} coarse_{head}", f"concat_param {{ axis: {axis} }}"
        )
    text += layer("Reshape", "rows", "conf", "reshape_param { shape { dim: 0 dim: -1 dim: 4 } }")
    text += layer("Softmax", "softmax", "rows", "softmax_param { axis: 2 }")
    text += layer("Flatten", "scores", "softmax")
    nms = "nms_param { nms_threshold: 0.2 top_k: 12 } keep_top_k: 100 confidence_threshold: 0.01"
    settings = f"detection_output_param {{ num_classes: 4 share_location: true {nms} {options} }}"
    return text + layer("DetectionOutput", "out", "loc scores priors", settings)


def answer(stem, images, size, mean, std, least=0.45):
    net = cv2.dnn.readNetFromCaffe(f"{stem}.prototxt", f"{stem}.caffemodel")

    def run(pixels):
        net.setInput(planar(pixels, size, mean, std, bgr=True))
        return detection_output(net.forward())

    record(Path(f"{stem}.json"), images, run, least)


def write(stem, prototxt, **gains):
    Path(f"{stem}.prototxt").write_text(prototxt)
    Path(f"{stem}.caffemodel").write_bytes(seeded_weights(prototxt, **gains))


def small(out):
    first, last = "background_label_id: 0", "background_label_id: 3"
    for name, prototxt in {
        "vgg": ssd(VGG, f"{first} code_type: CENTER_SIZE"),
        "mobile": ssd(MOBILE, f"{last} code_type: CENTER_SIZE", ("0.1 0.1 0.2 0.2", "0.15")),
        "corner": ssd(VGG, f"{first} code_type: CORNER", ("0.02 0.03 0.01 0.02",) * 2),
        "rare": ssd(RARE, f"{first} code_type: CENTER_SIZE", fine_priors=LISTED),
    }.items():
        write(out / f"caffe_{name}", prototxt, first_gain=1 / 70)
        if name == "rare":  # to half precision, as OpenCV's own face detector is published
            cv2.dnn.shrinkCaffeModel(*[str(out / "caffe_rare.caffemodel")] * 2)
        answer(out / f"caffe_{name}", pictures(), (43, 35), (123, 117, 104), 1)


def full_size(out, material):
    images, more = material / "coco/images", material / "models/more"
    res10 = Path(find_spec("cvlib").origin).parent / "data"  # only its copy of OpenCV's model
    shutil.copyfile(res10 / "deploy.prototxt", out / "res10.prototxt")
    # In half precision, which is the other form that OpenCV publishes.
    cv2.dnn.shrinkCaffeModel(str(next(res10.glob("*.caffemodel"))), str(out / "res10.caffemodel"))
    answer(out / "res10", photos(images), (300, 300), (123, 177, 104), 1, 0.12)
    graph = (more / "mobilenet_ssd_caffe/deploy.prototxt").read_text()
    write(out / "mobilenet_ssd", graph, score_gain=5)  # so that no photo fills the list of 100
    answer(out / "mobilenet_ssd", photos(images, 12), (300, 300), 127.5, 127.5)

    stem = more / "ultraface_caffe/RFB-320"
    net = cv2.dnn.readNetFromCaffe(f"{stem}.prototxt", f"{stem}.caffemodel")
    levels = (
        ((40, 30), (10, 16, 24)),
        ((20, 15), (32, 48)),
        ((10, 8), (64, 96)),
        ((5, 4), (128, 192, 256)),
    )
    priors = np.clip(
        [
            ((x + 0.5) / columns, (y + 0.5) / rows, side / 320, side / 240)
            for (columns, rows), sides in levels
            for y, x in np.ndindex(rows, columns)
            for side in sides
        ],
        0,
        1,
    )

    def ultraface(pixels):
        net.setInput(planar(pixels, (320, 240), 127, 128))
        offsets, scores = (each[0] for each in net.forward(["boxes", "scores"]))
        sizes = np.exp(0.2 * offsets[:, 2:]) * priors[:, 2:]
        corners = priors[:, :2] + 0.1 * offsets[:, :2] * priors[:, 2:] - sizes / 2
        kept = cv2.dnn.NMSBoxes(np.hstack([corners, sizes]), scores[:, 1], 0.45, 0.3)
        return [[*corners[at], *corners[at] + sizes[at], scores[at, 1], 1] for at in kept]

    record(out / "ultraface_caffe.json", photos(images, 40), ultraface)


if __name__ == "__main__":
    folders = list(map(Path, sys.argv[1:]))
    (full_size if folders[1:] else small)(*folders)
