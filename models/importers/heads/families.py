"""What the publishers of anchor-free detectors do outside the graph, known by the heads' shape."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ssdserve.models.importers import graph
from ssdserve.models.importers.heads.raw import FACE_KEYPOINTS
from ssdserve.models.importers.heads.tail import Reading, Tail
from ssdserve.models.importers.settings import IMAGENET_LEVELS, PIXEL_LEVELS, UNIT_LEVELS, Triple
from ssdserve.models.importers.source import not_a_detector
from ssdserve.schema.model_spec import Defaults, ResizeSpec

_GREY = 114, 114, 114


@dataclass(frozen=True)
class Family:
    name: str
    normalisation: tuple[Triple, Triple]
    bgr: bool
    resize: ResizeSpec
    defaults: Defaults
    offset: float = 0.0  # of an anchor's centre from its cell's corner, in cells
    objectness: str = "product"
    labels: tuple[str, ...] = ()
    distances: bool = False  # as all do that have several bins

    def decoding(
        self, reading: Reading, size: tuple[int, int]
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The anchors, each as large as its cell, and the fields of HeadSpec."""
        cells, grids = np.split(reading.places, 2, axis=1)
        # A grid is rounded up where its stride does not divide the input.
        strides = 2 ** np.ceil(np.log2(size / grids) - 1e-6).max(axis=1, keepdims=True)
        anchors = np.hstack([cells + self.offset, np.ones_like(cells)]) * strides / np.tile(size, 2)
        return anchors, {
            "activation": "sigmoid",
            "coding": "distances" if self.distances or reading.head["bins"] > 1 else "centre_size",
            "order": "xy",
            "variances": (1.0, 1.0, 1.0, 1.0),
            "objectness": self.objectness if reading.tables.objectness.size else "none",
        }


def family_of(reading: Reading, tail: Tail) -> Family | None:
    _, classes, objectness, keypoint_columns = reading.tables.widths
    bins, bounded = reading.head["bins"], reading.head.get("coding") == "bounded"
    if bounded or (bins == 16 and reading.anchors_a_cell == 1):
        return ultralytics(bounded)
    faces = classes == 1 and keypoint_columns == 2 * FACE_KEYPOINTS
    corner = ResizeSpec(fit="letterbox", placement="top_left")
    if faces and reading.by_level and reading.anchors_a_cell == 2 and not reading.decoded:
        levels, defaults = ((127.5,) * 3, (128.0,) * 3), Defaults(iou_threshold=0.4)
        return Family("SCRFD", levels, False, corner, defaults, labels=("face",), distances=True)
    if reading.anchors_a_cell != 1:
        return None
    if bins in (8, 11):
        return _distributions(reading, tail)
    if bins > 1 or not objectness or reading.head.get("coding") == "distances":
        return None
    # Others have such heads too, and decode them in ways of their own.
    if not reading.decoded and (
        reading.levels not in (3, 4) or reading.head.get("activation") == "softmax"
    ):
        raise not_a_detector(
            "its heads have objectness but are not YOLOX's or YuNet's; it may be FCOS or "
            "FastestDet. Export it with its box decoder"
        )
    if faces:
        defaults = Defaults(min_score=0.6, iou_threshold=0.3)
        return Family("YuNet", PIXEL_LEVELS, True, corner, defaults, 0, "geometric_mean", ("face",))
    resize = ResizeSpec(fit="letterbox", fill=_GREY, placement="top_left")
    if _takes_pixels(tail):
        return Family("YOLOX", PIXEL_LEVELS, True, resize, Defaults(iou_threshold=0.65))
    return Family("early YOLOX", IMAGENET_LEVELS, False, resize, Defaults(iou_threshold=0.65))


def ultralytics(anchor_based: bool) -> Family:
    name, iou = ("YOLOv5", 0.45) if anchor_based else ("YOLOv8", 0.7)
    resize = ResizeSpec(fit="letterbox", fill=_GREY)
    return Family(name, UNIT_LEVELS, False, resize, Defaults(0.25, 300, iou, "best_class"), 0.5)


def _distributions(reading: Reading, tail: Tail) -> Family:
    defaults = Defaults(iou_threshold=0.6)
    four_levels = reading.levels > 3
    hard = any(node.op_type in ("HardSigmoid", "HardSwish") for node in tail.model.graph.node)
    if hard or reading.tables.objectness.size or (four_levels and reading.by_level):
        return Family("PicoDet", IMAGENET_LEVELS, False, ResizeSpec(), defaults, 0.5)
    if four_levels:
        return Family("NanoDet-Plus", IMAGENET_LEVELS, True, ResizeSpec(), defaults)
    return Family("NanoDet", IMAGENET_LEVELS, True, ResizeSpec(fit="letterbox"), defaults, 0.5)


def _takes_pixels(tail: Tail) -> bool:
    """Whether the first convolution, with its batch norm, is scaled for 0 to 255.

    Its weights are then some sixty times smaller than for a normalised input.
    """
    first = next(node for node in tail.model.graph.node if node.op_type == "Conv")
    weights = graph.constants(tail.model.graph)[first.input[1]]
    return bool(np.median(np.linalg.norm(weights.reshape(len(weights), -1), axis=1)) < 0.3)
