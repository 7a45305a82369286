"""The seeded network, with the endings and the metadata of Ultralytics' exports."""

import numpy as np
import torch
import torchvision

from tests.models.importers import seeded_exports as made
from tests.models.importers.seeded_exports import CLASSES, SIZE

NAMES = "cat", "teddy bear", "dog", "bird"
KEYPOINTS, MOST = 3, 40
FACTS = {"stride": 32, "task": "pose", "imgsz": list(SIZE[::-1]), "names": dict(enumerate(NAMES))}
BINS = np.tile(np.arange(16) * -0.6, 4)


def _joined(maps, head):
    return torch.cat([level[head].flatten(2) for level in maps], 2)


def _keypoints(maps, gain, offset):
    (cell, stride), numbers = (each.T for each in made.grid()), _joined(maps, 2)
    numbers = numbers.reshape(1, KEYPOINTS, 3, -1)
    places = (numbers[:, :, :2] * gain + (cell + offset)) * stride
    return torch.cat([places, numbers[:, :, 2:].sigmoid()], 2).flatten(1, 2)


def pose(maps):
    """YOLOv8's and YOLO11's: a column an anchor."""
    return torch.cat([made.yolov8([level[:2] for level in maps]), _keypoints(maps, 2, 0)], 1)


def normalised_pose(maps):
    """As in TFLite, where boxes and keypoints are in 0 to 1."""
    scales = [*SIZE * 2, *[1] * CLASSES, *(*SIZE, 1) * KEYPOINTS]
    return pose(maps) / torch.tensor(scales)[:, None]


def masks(maps):
    """Their coefficients come out as they are, and outnumber the classes."""
    return torch.cat([made.yolov8([level[:2] for level in maps]), _joined(maps, 2)], 1)


def end_to_end(maps):
    """YOLO26's: the best anchors, and then the best of their classes."""
    (cell, stride), reach = (each.T for each in made.grid()), _joined(maps, 0)
    boxes = torch.cat([cell + 0.5 - reach[:, :2], cell + 0.5 + reach[:, 2:]], 1) * stride
    table = torch.cat([boxes, _joined(maps, 1).sigmoid(), _keypoints(maps, 1, 0.5)], 1)
    table = table.transpose(1, 2)

    def taken(rows, at):
        return rows.gather(1, at[..., None].expand(-1, -1, rows.shape[2]))

    table = taken(table, table[..., 4 : 4 + CLASSES].amax(2).topk(MOST)[1])
    scores, at = table[..., 4 : 4 + CLASSES].flatten(1).topk(MOST)
    table, classes = taken(table, at // CLASSES), (at % CLASSES).float()
    parts = table[..., :4], scores[..., None], classes[..., None], table[..., 4 + CLASSES :]
    return torch.cat(parts, 2)


def with_nms(maps):
    """As `nms=True` ends, in a list that is padded with zeros."""
    boxes, scores, points = pose(maps)[0].T.split([4, CLASSES, 3 * KEYPOINTS], 1)
    scores, classes = scores.max(1)
    columns = made.as_corners(boxes[:, :2], boxes[:, 2:]), scores, classes.float(), points
    table = torch.cat([each.reshape(len(boxes), -1) for each in columns], 1)[scores > 0.52]
    table = table[torchvision.ops.nms(table[:, :4] + 999 * table[:, 5:6], table[:, 4], 0.6)]
    return torch.cat([table, torch.zeros(MOST, 6 + 3 * KEYPOINTS)])[None, :MOST]


_WITH_BINS = {"widths": (64, CLASSES, 3 * KEYPOINTS), "shifts": (BINS, -1.8, 0)}
NETWORKS = {
    **{each.__name__: {**_WITH_BINS, "ending": each} for each in (pose, normalised_pose, with_nms)},
    "masks": {"widths": (64, CLASSES, 32), "shifts": (BINS, -1.8, 0), "ending": masks},
    "end_to_end": {
        "widths": (4, CLASSES, 3 * KEYPOINTS),
        "shifts": (3, -1.8, 0),
        "ending": end_to_end,
    },
}
