"""Prior boxes, and the DetectionOutput layer that Caffe and OpenVINO share."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from ssdserve.models.importers.anchors import centre_form
from ssdserve.models.importers.source import Found
from ssdserve.models.importers.translation.layers import reshape
from ssdserve.models.importers.translation.nodes import SourceNode, unsupported
from ssdserve.models.importers.translation.tracer import GraphTracer, Operand, check_size, constant
from ssdserve.schema.model_spec import Defaults

_CODINGS = {"CENTER_SIZE": "centre_size", "CORNER": "corner_offsets", "CORNER_SIZE": "corner_size"}
_MOST_BOXES = 1000  # by default, where the file sets no limit

Size = tuple[float, float]


def lay_out(grid: Sequence[int], steps: Any, offsets: Any, sizes: Any) -> np.ndarray:
    """Corners [cells, sizes, 4] of these sizes around each cell. Every pair is x, y."""
    halves = np.reshape(sizes, (-1, 2)) / 2
    check_size([*grid, len(halves), 32])
    cells = np.stack(np.meshgrid(*map(np.arange, grid)), axis=-1).reshape(-1, 1, 2)
    centres = (cells + offsets) * steps
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def other_ratios(node: SourceNode, flip: bool) -> list[float]:
    """A PriorBox layer's aspect ratios, with their inverses, but without 1 or repeats."""
    ratios = [1.0]
    for ratio in node.numbers("aspect_ratio")[:100]:
        if all(abs(ratio - each) >= 1e-6 for each in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios[1:]


def stretched(side: float, ratios: Sequence[float]) -> list[Size]:
    return [(side * root, side / root) for root in np.sqrt(ratios)]


def dense(node: SourceNode, ratios: list[float]) -> tuple[list[Size], list[Size]]:
    """FaceBoxes' priors: each size, and its centre's shift, several times in a cell."""
    shapes, shifts = [], []
    for side, density in zip(node.numbers("fixed_size"), node.integers("density"), strict=False):
        if not 0 < density <= 16:
            raise ValueError(f"a density of {density}")
        along = (np.arange(density) + 0.5) * (side // density) - side // 2
        for shape, y, x in product(
            stretched(side, node.numbers("fixed_ratio", 1, *ratios)), along, along
        ):
            shapes.append(shape)
            shifts.append((x, y))
    return shapes, shifts


def shifted(corners: np.ndarray, shifts: list[Size], image: Sequence[int]) -> np.ndarray:
    """Moves the dense priors, which are each cell's first, and keeps them inside the image."""
    moved = corners[:, : len(shifts)] + np.tile(np.reshape(shifts, (-1, 2)), 2)
    return np.concatenate([moved.clip(0, [*image, *image]), corners[:, len(shifts) :]], axis=1)


def with_variances(
    node: SourceNode, corners: np.ndarray, image: Sequence[int], clip: bool
) -> np.ndarray:
    """A prior layer's two rows, from corners in the pixels of an image of this width and height."""
    corners = corners.reshape(-1, 4) / np.tile(image, 2)
    variances = np.broadcast_to(node.numbers("variance", 0.1), corners.shape)
    rows = [corners.clip(0, 1) if clip else corners, variances]
    return np.array(rows, np.float32).reshape(2, -1)


def detection_output(t: GraphTracer, node: SourceNode, inputs: Sequence[Operand]) -> dict[str, Any]:
    """The fields of a SourceNetwork that ends at this layer's offsets and scores."""
    if len(inputs) != 3:
        raise unsupported(node, "two stages of boxes, as RefineDet does")
    if not node.flag("share_location", True):
        raise unsupported(node, "a box for each class")
    if node.number("eta", 1) != 1:
        raise unsupported(node, "adaptive NMS (eta)")
    offsets, scores, priors = inputs
    count = prod(offsets.shape) // 4
    normalised = node.flag("normalized", True) and node.flag("normalized_bbox", True)
    if priors.shape[-1] != count * (4 if normalised else 5):
        raise ValueError(f"its priors {list(priors.shape)} do not fit its {count} boxes")
    rows = constant(priors).reshape(-1, priors.shape[-1])
    corners = rows[0].reshape(count, -1)[:, -4:].astype(np.float64)
    if not normalised:
        corners /= [node.number("input_width", 1), node.number("input_height", 1)] * 2
    offsets, scores = reshape(t, offsets, [1, count, 4]), reshape(t, scores, [1, count, -1])
    if node.integer("num_classes", scores.shape[2]) != scores.shape[2]:
        raise ValueError(f"its scores have {scores.shape[2]} columns, not `num_classes`")

    variances = np.ones((count, 4), np.float32)
    if not node.flag("variance_encoded_in_target"):
        variances = rows[1, : 4 * count].reshape(count, 4)
    if (variances != variances[0]).any():
        offsets = t.op("Mul", offsets, variances / variances[0])
    background = node.integer("background_label_id", 0)
    as_mxnet = node.flag("decrease_label_id")
    most = node.integer("keep_top_k", -1)
    return {
        "model": t.model({"boxes": offsets, "scores": scores}),
        "boxes": "boxes",
        "scores": "scores",
        "anchors": centre_form(corners),
        "head": {
            "activation": "none",
            "coding": _CODINGS[node.text("code_type", "CORNER").rpartition(".")[2].upper()],
            "order": "xy",
            "variances": tuple(map(tidy, variances[0])),
            "clip_before_nms": node.flag("clip_before_nms") or node.flag("clip"),
            "keep_equal_score": as_mxnet,
        },
        "defaults": Defaults(
            min_score=tidy(np.clip(node.number("confidence_threshold", 0), 0, 1)),
            max_detections=most if most > 0 else _MOST_BOXES,
            iou_threshold=tidy(node.number("nms_threshold", 0.3)),
            nms="best_class" if as_mxnet else "per_class",
            nms_topk=max(node.integer("top_k", -1), 0),
        ),
        "background": 0 <= background < scores.shape[2],
        "background_column": background if 0 <= background < scores.shape[2] else 0,
    }


def detections(rows: np.ndarray, first_label: int = 0) -> Found:
    """DetectionOutput's own rows: image, label, score and corners, ended by an image of -1."""
    rows = rows.reshape(-1, 7)
    rows = rows[np.logical_and.accumulate(rows[:, 0] >= 0) & (rows[:, 2] > 0)]
    return Found(rows[:, 3:], rows[:, 2], rows[:, 1].astype(int) + first_label)


def tidy(value: float) -> float:
    """A float32 as the decimal it was written as: 0.6, not 0.6000000238."""
    return float(f"{value:.6g}")
