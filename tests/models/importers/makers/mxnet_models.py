"""Small seeded MXNet SSDs, and MXNet's answers.

python mxnet_models.py FOLDER
"""

import json
import sys
from pathlib import Path

import gluoncv
import mxnet as mx
import numpy as np
from gluoncv.model_zoo.ssd.ssd import SSD
from mxnet import sym
from recording import pictures, planar, record

IMAGENET = np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255


def seeded(name, shape, random):
    if name.endswith("weight"):
        weights = random.normal(size=shape)
        weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
        return weights * (0.02 if name == "pixels_weight" else 1.2) / np.sqrt(weights[0].size)
    if name.endswith(("gamma", "var", "scale")):
        return random.uniform(0.7, 1.3, shape) * (3 if name.endswith("scale") else 1)
    return random.normal(0.1, 0.1, shape)


def rare_layers(x):
    y = sym.Convolution(sym.LRN(x, nsize=3, alpha=0.5), kernel=(1, 1), stride=(2, 2), num_filter=8)
    y = sym.LeakyReLU(y, act_type="elu")
    doubled = sym.UpSampling(y, scale=2, sample_type="bilinear", num_filter=8, num_args=2)
    resized = sym.contrib.BilinearResize2D(y, height=9, width=11)
    turned = sym.swapaxes(sym.squeeze(sym.expand_dims(sym.swapaxes(x, 1, 3), 2), 2), 3, 1)
    return sym.Crop(doubled, x, offset=(1, 0)) + sym.hard_sigmoid(resized) * turned


def example_ssd(training, neck=lambda x: x, **options):
    """Joined as `example/ssd` joins its symbols."""
    x = sym.Convolution(
        sym.Variable("data"), kernel=(3, 3), pad=(1, 1), num_filter=8, name="pixels"
    )
    x = sym.Activation(sym.BatchNorm(x), act_type="relu")
    x = sym.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="max", pooling_convention="full")
    y = sym.Convolution(x, kernel=(3, 3), pad=(2, 2), dilate=(2, 2), num_filter=8, num_group=2)
    x = x + sym.LeakyReLU(sym.BatchNorm(y, fix_gamma=False, eps=2e-5))
    x = neck(sym.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type="avg"))
    scale = sym.Variable("norm_scale", shape=(1, 8, 1, 1))
    fine = sym.broadcast_mul(scale, sym.L2Normalization(x, mode="channel"))
    coarse = sym.Convolution(x, kernel=(3, 3), stride=(2, 2), num_filter=8, no_bias=True)
    priors = [{"sizes": (0.2, 0.3), "steps": (0.11, 0.09)}, {"sizes": (0.4, 0.6), "clip": True}]
    heads = [[], [], []]
    for each, settings in zip((fine, coarse), priors):  # noqa: B905
        for head in heads[:2]:
            y = sym.Convolution(each, kernel=(3, 3), pad=(1, 1), num_filter=16)
            head.append(sym.Flatten(sym.transpose(y, axes=(0, 2, 3, 1))))
        heads[2].append(
            sym.Flatten(sym.contrib.MultiBoxPrior(each, ratios=(1, 2, 0.5), **settings))
        )
    offsets, logits, anchors = (sym.Concat(*head, dim=1) for head in heads)
    logits = sym.transpose(sym.Reshape(logits, shape=(0, -1, 4)), axes=(0, 2, 1))
    anchors = sym.Reshape(anchors, shape=(0, -1, 4))
    options |= {"nms_threshold": 0.2, "nms_topk": 30}
    if not training:
        scores = sym.SoftmaxActivation(logits, mode="channel")
        return sym.contrib.MultiBoxDetection(scores, offsets, anchors, **options)
    target, mask, classes = sym.contrib.MultiBoxTarget(anchors, sym.Variable("label"), logits)
    scores = sym.SoftmaxOutput(logits, classes, multi_output=True, use_ignore=True)
    loss = sym.MakeLoss(sym.smooth_l1(mask * (offsets - target), scalar=1))
    found = sym.contrib.MultiBoxDetection(scores, offsets, anchors, **options)
    return sym.Group([scores, loss, sym.MakeLoss(classes), sym.MakeLoss(found, grad_scale=0)])


def checkpoint(stem, symbol, size):
    shapes = {"data": (1, 3, *size[::-1]), "label": (1, 3, 5)}
    shapes = {name: shapes[name] for name in symbol.list_arguments() if name in shapes}
    executor, random = symbol.simple_bind(mx.cpu(), "null", **shapes), np.random.default_rng(0)
    executor.arg_dict.get("label", mx.nd.zeros(1))[:] = -1
    weights = {name: value for name, value in executor.arg_dict.items() if name not in shapes}
    for name, value in (weights | executor.aux_dict).items():
        value[:] = seeded(name, value.shape, random)
    mx.model.save_checkpoint(str(stem), 0, symbol, weights, executor.aux_dict)

    def run(pixels):
        rows = executor.forward(data=planar(pixels, size, (123, 117, 104)))[-1].asnumpy()[0]
        return [[*row[2:], row[1], row[0] + 1] for row in rows if row[0] >= 0]

    record(Path(f"{stem}.json"), pictures(), run, 0.45)


class Features(mx.gluon.HybridBlock):
    def __init__(self, **_):
        super().__init__()
        nn = mx.gluon.nn
        self.fine, self.coarse = nn.HybridSequential(), nn.Conv2D(8, 3, 2, 1)
        self.fine.add(nn.Conv2D(8, 3, 2, 1), nn.BatchNorm(), gluoncv.nn.ReLU6(), nn.MaxPool2D())

    def hybrid_forward(self, _, x):
        return [fine := self.fine(x), self.coarse(fine)]


def small_gluon(**options):
    return SSD(
        *(None, 40, Features, None, [10, 18, 30], [[1, 2, 0.5]] * 2, [4, 8], "abc"),
        **{"nms_thresh": 0.1, "nms_topk": 1000, "anchor_alloc_size": 10, **options},
    )


def export(stem, net, size, images, preprocess=True):
    net.initialize()
    net(mx.nd.zeros((1, 3, *size[::-1])))
    random = np.random.default_rng(0)
    for name, parameter in net.collect_params().items():
        if not isinstance(parameter, mx.gluon.Constant):
            parameter.set_data(mx.nd.array(seeded(name, parameter.shape, random)))
    for parameter in net.class_predictors.collect_params().values():
        parameter.set_data(parameter.data() * 0.6)
    layout = "HWC" if preprocess else "CHW"
    gluoncv.utils.export_block(
        str(stem), net, (*size[::-1], 3) if preprocess else (3, *size[::-1]), 0, preprocess, layout
    )
    exported = mx.gluon.SymbolBlock.imports(f"{stem}-symbol.json", "data", f"{stem}-0000.params")

    def run(pixels):
        image = (
            planar(pixels, size).transpose(0, 2, 3, 1)
            if preprocess
            else planar(pixels, size, *IMAGENET)
        )
        ids, scores, boxes = (each.asnumpy()[0] for each in exported(mx.nd.array(image)))
        return np.hstack([boxes / (size * 2), scores, ids + 1])

    record(Path(f"{stem}.json"), images, run, 0.45)


def main(out):
    checkpoint(out / "mxnet_deploy", example_ssd(False, force_suppress=True), (43, 35))
    checkpoint(out / "mxnet_training", example_ssd(True, variances=(0.1, 0.2, 0.1, 0.1)), (40, 40))
    export(out / "gluon", small_gluon(), (40, 32), pictures())
    minimal = small_gluon(minimal_opset=True, stds=(0.1, 0.2, 0.15, 0.1))
    export(out / "gluon_minimal", minimal, (40, 32), pictures(), preprocess=False)
    checkpoint(out / "mxnet_rare", example_ssd(False, rare_layers), (43, 35))
    for path in out.glob("*-symbol.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
