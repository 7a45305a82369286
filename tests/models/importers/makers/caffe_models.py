"""Small seeded Caffe SSDs, and OpenCV's answers.

python caffe_models.py FOLDER
"""

import sys
from pathlib import Path

import cv2
from caffe_weights import seeded_weights
from recording import detection_output, pictures, planar, record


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


def answer(stem, images, size, mean, std):
    net = cv2.dnn.readNetFromCaffe(f"{stem}.prototxt", f"{stem}.caffemodel")

    def run(pixels):
        net.setInput(planar(pixels, size, mean, std, bgr=True))
        return detection_output(net.forward())

    record(Path(f"{stem}.json"), images, run, 0.45)


def write(stem, prototxt, **gains):
    Path(f"{stem}.prototxt").write_text(prototxt)
    Path(f"{stem}.caffemodel").write_bytes(seeded_weights(prototxt, **gains))


def main(out):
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


if __name__ == "__main__":
    main(Path(sys.argv[1]))
