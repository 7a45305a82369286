"""A small seeded network, exported from PyTorch with the heads and endings that detectors have."""

import warnings

import numpy as np
import onnx
import torch
import torchvision

from tests.models.importers import publishers

WIDTH, HEIGHT = SIZE = 128, 96
CLASSES = 4  # as many as a box has numbers, which makes the heads hardest to tell apart


class Detector(torch.nn.Module):
    """Each level has a convolution for each of `widths`; `ending` gets their maps, by level."""

    def __init__(self, widths, levels, ending, shifts):
        super().__init__()
        self.ending, self.shifts = ending, shifts
        sizes = [(3, 8), *[(8, 8)] * (levels + 1)]
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(*each, 3, 2, 1) for each in sizes)
        self.heads = torch.nn.ModuleList(
            torch.nn.ModuleList(torch.nn.Conv2d(8, width, 3, padding=1) for width in widths)
            for _ in range(levels)
        )

    def forward(self, x, *more):
        maps = []
        for index, layer in enumerate(self.layers):
            x = layer(x).relu()
            if index >= 2:
                maps.append([head(x) for head in self.heads[index - 2]])
        return self.ending(maps, *more)

    @torch.no_grad()
    def fit_to(self, images):
        """Every layer gets unit spread, as after training, and each head its shift."""
        x = images
        for index, layer in enumerate(self.layers):
            _normalise(layer, x, 0.3)
            x = layer(x).relu()
            for head, shift in (
                zip(self.heads[index - 2], self.shifts, strict=True) if index >= 2 else ()
            ):
                _normalise(head, x, shift)
        return self.eval()


def _normalise(layer, x, shift):
    spread, mean = torch.std_mean(layer(x), dim=(0, 2, 3))
    layer.weight /= spread[:, None, None, None]
    layer.bias.copy_((layer.bias - mean) / spread + torch.as_tensor(shift))


def export(path, images, widths, shifts, ending, levels=3, more=(), opset=12, metadata=None):
    torch.manual_seed(0)
    model = Detector(widths, levels, ending, shifts).fit_to(torch.tensor(images))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sample = torch.tensor(images[:1]), *more
        torch.onnx.export(model, sample, path, opset_version=opset, dynamo=False)
    file = onnx.load(path, "protobuf")
    onnx.helper.set_model_props(file, metadata or {})
    onnx.save(file, path, "protobuf")


def grid(levels=3, each=1):
    return (
        torch.tensor(part).float()
        for part in publishers.cells(SIZE, (8, 16, 32, 64)[:levels], each)
    )


def rows(feature_map, width):
    return feature_map.permute(0, 2, 3, 1).reshape(1, -1, width)


def table(maps, head, width):
    return torch.cat([rows(level[head], width) for level in maps], 1)


def as_corners(centres, sizes, axis=-1):
    return torch.cat([centres - sizes / 2, centres + sizes / 2], axis)


def yolox(maps):
    levels = [torch.cat([box, sure.sigmoid(), kind.sigmoid()], 1) for box, sure, kind in maps]
    return torch.cat([each.flatten(2) for each in levels], 2).permute(0, 2, 1)


def yolox_decoded(maps):
    """In place, so that the graph has ScatterND."""
    outputs, (cell, stride) = yolox(maps), grid()
    outputs[..., :2] = (outputs[..., :2] + cell) * stride
    outputs[..., 2:4] = outputs[..., 2:4].exp() * stride
    return outputs


def yolov5(maps):
    """With its raw maps as further outputs, as early exports have."""
    levels, raw = [], []
    for index, (x,) in enumerate(maps):
        height, width = x.shape[2:]
        raw.append(x.reshape(1, 3, 5 + CLASSES, height, width).permute(0, 1, 3, 4, 2))
        centre, size, scores = raw[-1].sigmoid().split([2, 2, 1 + CLASSES], 4)
        cell = torch.tensor(np.indices((int(height), int(width)))[::-1].transpose(1, 2, 0).copy())
        anchors = torch.tensor([[10.0, 13], [16, 30], [33, 23]]).reshape(3, 1, 1, 2) * (1 + index)
        parts = (centre * 2 - 0.5 + cell) * (8 << index), (size * 2) ** 2 * anchors, scores
        levels.append(torch.cat(parts, 4).reshape(1, -1, 5 + CLASSES))
    return torch.cat(levels, 1), *raw


def yolov8(maps):
    joined = torch.cat([torch.cat(level, 1).flatten(2) for level in maps], 2)
    logits, scores = joined.split([64, CLASSES], 1)
    shares = logits.reshape(1, 4, 16, -1).transpose(1, 2).softmax(1)
    reach = torch.conv2d(shares, torch.arange(16.0).reshape(1, 16, 1, 1)).reshape(1, 4, -1)
    cell, stride = (each.T for each in grid())
    low, high = cell + 0.5 - reach[:, :2], cell + 0.5 + reach[:, 2:]
    return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * stride, scores.sigmoid()], 1)


def nanodet_plus(maps):
    parts = (x.split([CLASSES, 32], 1) for (x,) in maps)
    levels = [torch.cat([scores.sigmoid(), logits], 1).flatten(2) for scores, logits in parts]
    return torch.cat(levels, 2).permute(0, 2, 1)


def picodet(maps):
    scores = [(kind.sigmoid() * sure.sigmoid() + 1e-9).sqrt() for kind, sure, _ in maps]
    return *(each.flatten(2).transpose(1, 2) for each in scores), *(rows(x, 32) for *_, x in maps)


def scrfd(maps):
    scores = [rows(x, 1)[0].sigmoid() for x, _, _ in maps]
    return *scores, *(rows(x * 1.25, 4)[0] for _, x, _ in maps), *(rows(x, 10)[0] for *_, x in maps)


class Nms(torch.autograd.Function):
    """ONNX's operator: boxes [1, anchors, 4] and scores [1, classes, anchors] to triples."""

    @staticmethod
    def forward(_context, _boxes, _scores):
        return torch.zeros(30, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(g, boxes, scores):
        limits = torch.tensor([200]), torch.tensor([0.45]), torch.tensor([0.05])
        return g.op(
            "NonMaxSuppression", boxes, scores, *(g.op("Constant", value_t=x) for x in limits)
        )


def suppressed(boxes, scores):
    """Like paddle2onnx's graphs, it fails on exactly one box, by a Squeeze that names no axis."""
    _, columns, anchors = (each.squeeze() for each in Nms.apply(boxes, scores).split(1, dim=1))
    best, order = (each[:30] for each in scores[0, columns, anchors].sort(descending=True))
    return boxes[0, anchors[order]], best, columns[order]


def picodet_with_nms(maps, scale):
    outputs, (cell, stride) = picodet(maps), grid(4)
    reach = torch.cat(outputs[4:], 1).reshape(-1, 8).softmax(1) @ torch.arange(8.0)
    boxes = (
        (cell + 0.5).repeat(1, 2) + reach.reshape(1, -1, 4) * torch.tensor([-1, -1, 1, 1])
    ) * stride
    boxes, scores, columns = suppressed(
        boxes / scale.flip(1).repeat(1, 2), torch.cat(outputs[:4], 1).transpose(1, 2)
    )
    return torch.cat([columns[:, None].float(), scores[:, None], boxes], 1), torch._shape_as_tensor(
        scores
    )


def priors():
    """Two a cell, as centres and sizes in pixels."""
    cell, stride = grid(each=2)
    return torch.cat(
        [
            (cell + 0.5) * stride,
            stride * torch.tensor([[2, 3], [4, 2.5]]).repeat(len(cell) // 2, 1),
        ],
        1,
    )


def from_priors(offsets, anchors):
    centres = offsets[..., :2] * 0.1 * anchors[..., 2:] + anchors[..., :2]
    return as_corners(centres, (offsets[..., 2:] * 0.2).clamp(max=4.135).exp() * anchors[..., 2:])


def mmdetection(maps):
    """The best anchors are picked before they are decoded, and the background is last."""
    scores = table(maps, 1, CLASSES + 1).softmax(2)[..., :-1]
    best = scores.amax(2)[0].topk(300)[1]
    boxes = from_priors(table(maps, 0, 4)[:, best], priors()[best])
    x, y = boxes[..., ::2].clamp(0, WIDTH), boxes[..., 1::2].clamp(0, HEIGHT)
    boxes, scores, columns = suppressed(
        torch.stack([x, y], 3).flatten(2), scores[:, best].transpose(1, 2)
    )
    return torch.cat([boxes, scores[:, None]], 1)[None], columns[None]


def model_zoo(maps):
    """As ssd-12: a map's channels run by column and then anchor, and its rows by anchor first."""
    offsets, logits = (
        torch.cat([level[head].reshape(1, width, -1) for level in maps], 2)
        for head, width in enumerate((4, CLASSES + 1))
    )
    levels = priors().split([2 * int(x.shape[2] * x.shape[3]) for x, _ in maps])
    anchors = torch.cat([torch.cat([each[0::2], each[1::2]]) for each in levels])
    boxes = from_priors(offsets.transpose(1, 2), anchors / torch.tensor(SIZE * 2))
    boxes, scores, columns = suppressed(boxes, logits.softmax(1)[:, 1:])
    return boxes[None], columns[None] + 1, scores[None]


def torchvision_nms(maps):
    """One NMS for all classes, on boxes shifted apart, inside an If."""
    boxes = torchvision.ops.clip_boxes_to_image(
        from_priors(table(maps, 0, 4)[0], priors()), SIZE[::-1]
    )
    scores = table(maps, 1, CLASSES + 1)[0].softmax(1)
    anchors, columns = torch.where(scores[:, 1:] > 0.3)
    boxes, scores = boxes[anchors], scores[anchors, columns + 1]
    kept = torchvision.ops.batched_nms(boxes, scores, columns, 0.45)[:30]
    return boxes[kept], scores[kept], columns[kept] + 1


def by_level(maps):
    """The maps as they are, in no order, and one of them again."""
    (b0, s0), (b1, s1), (b2, s2) = maps
    return s1.sigmoid(), b2, b0, s0.sigmoid(), s2.sigmoid(), b1, s0.mean((2, 3))


def with_keypoints(maps):
    anchors = priors()
    points = table(maps, 2, 10) * 0.1 * anchors[:, 2:].repeat(1, 5) + anchors[:, :2].repeat(1, 5)
    return from_priors(table(maps, 0, 4), anchors), table(maps, 1, 2).softmax(2), points
