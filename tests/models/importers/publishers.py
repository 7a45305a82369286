"""What each kind of ONNX detector's publisher does around the file, with none of ssdserve's code.

`decode` functions take the file's outputs and its input's (width, height). They give corners in
the input's pixels, scores [anchors, classes], and perhaps keypoints [anchors, 2 · count].
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from tests.models.importers import references

IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True)
class Steps:
    decode: object
    iou: float | None  # None: the file has suppressed already
    mean: object = 0
    std: object = 1
    bgr: bool = False
    fill: int | None = None  # of a letterbox
    top_left: bool = False
    best_class: bool = False

    def fitted(self, pixels, size):
        """The input, and where the photo lies in it."""
        (width, height), photo = size, np.array(pixels.shape[1::-1])
        inner, corner = np.array(size), np.zeros(2, int)
        if self.fill is not None:
            exact = photo * min(width / photo[0], height / photo[1])
            inner = exact.astype(int) if self.top_left else exact.round().astype(int)
            corner = corner if self.top_left else (size - inner) // 2
        canvas = np.full((height, width, 3), self.fill or 0, np.float32)
        (x1, y1), (x2, y2) = corner, corner + inner
        canvas[y1:y2, x1:x2] = references.resized(np.float32(pixels), *inner)
        image = ((canvas - self.mean) / self.std)[..., :: -1 if self.bgr else 1]
        return np.float32(image).transpose(2, 0, 1)[None], corner, inner

    def reference(self, path, size, threshold):
        """Its rows end with any keypoints, in 0 to 1 of the photo."""
        model = references.session(path)
        entry, *others = model.get_inputs()
        nms = pytest.importorskip("cv2").dnn.NMSBoxes

        def run(pixels):
            image, corner, inner = self.fitted(pixels, size)
            feed = {entry.name: image} | {each.name: np.ones((1, 2), "f4") for each in others}
            boxes, scores, *points = self.decode(model.run(None, feed), size)
            if self.best_class:
                scores = np.where(scores == scores.max(axis=1, keepdims=True), scores, 0)
            sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float)
            places = np.hstack([boxes, *points]).reshape(len(boxes), -1, 2)
            places = ((places - corner) / inner).reshape(len(boxes), -1)
            found = [np.zeros((0, places.shape[1] + 2))]
            for column in np.flatnonzero(scores.max(axis=0) > threshold):
                kept = list(nms(sized, scores[:, column], threshold, self.iou or 1.0))
                parts = (
                    places[kept, :4],
                    scores[kept, column],
                    [column] * len(kept),
                    places[kept, 4:],
                )
                found.append(np.column_stack(parts))
            return np.concatenate(found)

        return run


def cells(size, strides, each=1):
    """The x and y of every anchor's cell, and its stride."""
    table = [
        (x, y, stride)
        for stride in strides
        for y, x, _ in product(*(range(-(-side // stride)) for side in size[::-1]), range(each))
    ]
    return np.split(np.array(table, float), [2], axis=1)


def corners(centres, sizes):
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def decode_yolox(outputs, size):
    rows, (cell, stride) = outputs[0][0], cells(size, (8, 16, 32))
    boxes = corners((rows[:, :2] + cell) * stride, np.exp(rows[:, 2:4]) * stride)
    return boxes, rows[:, 4:5] * rows[:, 5:]


def decode_with_objectness(outputs, _size):
    rows = outputs[0][0]
    return corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:5] * rows[:, 5:]


def decode_yolov8(outputs, _size):
    rows = outputs[0][0].T
    return corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:]


def _distributions(logits, size, strides, offset):
    cell, stride = cells(size, strides)
    powers = np.exp(logits.reshape(-1, 4, 8).astype(float))
    reach = powers @ np.arange(8) / powers.sum(axis=2) * stride
    centres = (cell + offset) * stride
    return np.hstack([centres - reach[:, :2], centres + reach[:, 2:]])


def decode_by_level(outputs, size):
    """NanoDet's first exports and PicoDet's: every level's scores, then every level's logits."""
    levels = len(outputs) // 2
    scores, logits = (
        np.concatenate(each, axis=1)[0] for each in (outputs[:levels], outputs[levels:])
    )
    return _distributions(logits, size, (8, 16, 32, 64)[:levels], 0.5), scores


def decode_nanodet_plus(outputs, size):
    rows = outputs[0][0]
    return _distributions(rows[:, -32:], size, (8, 16, 32, 64), 0), rows[:, :-32]


def decode_retinaface(outputs, size):
    offsets, scores, points = (each[0] for each in outputs)
    cell, stride = cells(size, (8, 16, 32), each=2)
    sides = stride**2 / 4 * np.resize([1, 2], len(cell))[:, None]
    centres = (cell + 0.5) * stride
    boxes = corners(centres + 0.1 * offsets[:, :2] * sides, np.exp(0.2 * offsets[:, 2:]) * sides)
    return boxes, scores * [0, 1], np.tile(centres, 5) + 0.1 * points * sides


def decode_scrfd(outputs, size):
    scores, reach, points = (np.concatenate(outputs[at : at + 3]) for at in (0, 3, 6))
    cell, stride = cells(size, (8, 16, 32), each=2)
    boxes = np.hstack([cell - reach[:, :2], cell + reach[:, 2:]]) * stride
    return boxes, scores, (np.tile(cell, 5) + points) * stride


def listed(boxes, scores, columns):
    """Detections, in the form of decoded heads."""
    table = np.zeros((len(boxes), 100))
    table[np.arange(len(boxes)), columns.astype(int)] = scores
    return boxes, table


YOLOX = Steps(decode_yolox, 0.65, bgr=True, fill=114, top_left=True)
NANODET = Steps(decode_by_level, 0.6, *IMAGENET, bgr=True, fill=0)
RETINAFACE = Steps(decode_retinaface, 0.4, (123, 117, 104), bgr=True)
