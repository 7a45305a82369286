"""Small seeded IRs, and OpenVINO's answers.

python openvino_models.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from recording import detection_output, pictures, planar, record

sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402
from openvino import opset13 as ops  # noqa: E402

VARIANCES = {"variance": [0.1, 0.1, 0.2, 0.2], "offset": 0.5}


def rare_layers(x):
    x = ops.shuffle_channels(ops.lrn(x, [1], 0.3, 0.75, 1.0, 3), 1, 2)
    x = ops.lrn(x, [2, 3], 0.2, 0.75, 1.5, 3)
    for modes in (("blocks_first", "depth_first"), ("depth_first", "blocks_first")):
        x = ops.space_to_depth(ops.depth_to_space(x, modes[0], 2), modes[1], 2)
    wanted = np.array([1, 8, -1, -1])
    return ops.reshape(x, ops.select(ops.less(wanted, 0), ops.shape_of(x), wanted), False)


def ssd(priors, quantised=False, neck=lambda x: x, **options):
    random = np.random.default_rng(0)

    def conv(x, outputs, stride=1, gain=1.2, groups=1):
        shape = groups, outputs // groups, x.shape[1] // groups, 3, 3
        weights = random.normal(size=shape)
        weights -= weights.mean(axis=(2, 3, 4), keepdims=True)
        weights = np.float32(weights * gain / np.sqrt(weights[0, 0].size))
        weights = rounded(weights if groups > 1 else weights[0], -abs(weights).max(), weights.max())
        make = ops.group_convolution if groups > 1 else ops.convolution
        y = make(x, weights, [stride] * 2, [0, 0], [0, 0], [1, 1], "SAME_UPPER")
        return ops.add(y, np.float32(random.normal(0.1, 0.1, (1, outputs, 1, 1))))

    def rounded(x, *ends):
        return ops.fake_quantize(x, *np.float32(ends * 2), 2**14) if quantised else x

    def sides(x):
        return ops.strided_slice(ops.shape_of(x), [2], [4], [1], [0], [0])

    image = ops.parameter([1, 3, 35, 43], np.float32)
    x = ops.subtract(ops.multiply(image, np.float32(1 / 70)), np.float32([[[1.5]], [[2]], [[1.7]]]))
    x = ops.prelu(conv(x, 8, 2), np.linspace(0, 0.5, 8, dtype=np.float32))
    x = ops.max_pool(rounded(x, -0.5, 2), [2, 2], [1, 1], [0, 0], [0, 0], [3, 3], "ceil").output(0)
    x = neck(ops.hswish(conv(x, 8, groups=4)))
    coarse = ops.avg_pool(ops.swish(x), [2, 2], [1, 1], [1, 1], [3, 3], False, "ceil")
    larger = ops.interpolate(coarse, sides(x), "linear_onnx", "sizes", axes=[2, 3])
    gate = ops.hsigmoid(ops.reduce_mean(x, [2, 3], True))
    fine = ops.normalize_l2(ops.add(ops.multiply(x, gate), larger), [1], 1e-10, "add")
    heads = [[], [], []]
    for each, (make, settings), gain in zip((fine, coarse), priors, (3, 2), strict=True):
        boxes = ops.unsqueeze(make(sides(each), sides(image), settings | VARIANCES), [0])
        heads[2].append(boxes)
        channels = boxes.shape[2] // each.shape[2] // each.shape[3]
        for head in heads[:2]:
            y = ops.transpose(conv(each, channels, gain=gain), [0, 2, 3, 1])
            head.append(ops.reshape(y, [0, -1], True))
    offsets, logits, boxes = (ops.concat(head, -1) for head in heads)
    scores = ops.reshape(ops.softmax(ops.reshape(logits, [1, -1, 4], False), 2), [1, -1], False)
    options |= {"keep_top_k": [100], "top_k": 12, "nms_threshold": 0.2, "normalized": True}
    options |= {"confidence_threshold": 0.01, "background_label_id": 0}
    options["code_type"] = f"caffe.PriorBoxParameter.{options['code_type']}"
    return openvino.Model([ops.detection_output(offsets, scores, boxes, options)], [image])


def clustered(cells, image, settings):
    return ops.prior_box_clustered(cells, image, settings)


def answer(path, answers, images, first_label=0):
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    _, _, height, width = model.inputs[0].shape

    def run(pixels):
        return detection_output(model(planar(pixels, (width, height), bgr=True))[0], first_label)

    record(answers, images, run, 0.45)


def main(out):
    plain = {"min_size": [9.0], "max_size": [15.0], "aspect_ratio": [2.0], "flip": True}
    late = plain | {"min_max_aspect_ratios_order": False, "step": 8.0, "clip": True}
    shares = {"min_size": [0.2, 0.3], "aspect_ratio": [2.0], "scale_all_sizes": False, "step": 0.12}
    dense = {"fixed_size": [17.0], "density": [2.0], "fixed_ratio": [1.5], "step": 8.0}
    pairs = {"width": [8.0, 14.0], "height": [12.0, 7.0], "step": 4.0, "clip": False}
    box = ops.prior_box
    for name, model in {
        "caffe": ssd([(box, plain), (box, late)], code_type="CENTER_SIZE"),
        "mxnet": ssd(
            [(box, shares), (box, dense)],
            code_type="CENTER_SIZE",
            decrease_label_id=True,
            clip_before_nms=True,
        ),
        "quantised": ssd([(clustered, pairs), (box, plain)], True, code_type="CENTER_SIZE"),
        "rare": ssd([(box, plain), (clustered, pairs)], neck=rare_layers, code_type="CENTER_SIZE"),
    }.items():
        path = out / f"openvino_{name}.xml"
        openvino.save_model(model, path, compress_to_fp16=name == "caffe")
        path.write_text("".join(line.strip() for line in path.read_text().splitlines()) + "\n")
        answer(path, path.with_suffix(".json"), pictures(), first_label=name == "mxnet")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
