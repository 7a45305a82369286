"""Says what a graph is, when it is no detector that can be imported."""

import numpy as np
import onnx

from ssdserve.errors import SetupError
from ssdserve.models.importers import graph
from ssdserve.models.importers.heads.tail import Tail
from ssdserve.models.importers.queries.families import has_queries
from ssdserve.models.importers.source import not_a_detector

_TWO_STAGE = {"RoiAlign", "MaxRoiPool", "CropAndResize"}


def refuse_two_stages(model: onnx.ModelProto) -> None:
    if kinds := _TWO_STAGE.intersection(node.op_type for node in graph.all_nodes(model.graph)):
        raise not_a_detector(
            f"it is a two-stage detector, such as Faster R-CNN (it has {min(kinds)})"
        )


def not_understood(tail: Tail) -> SetupError:
    shapes = [[side for side in tail.shapes[name] if side > 1] for name in tail.outputs]
    kinds = [node.op_type for node in graph.all_nodes(tail.model.graph)]
    channels = {tail.shapes[name][1] for name in tail.maps}
    given = ", ".join(f"{name} {list(tail.shapes[name])}" for name in tail.outputs)
    if len(shapes) == 1 and len(shapes[0]) <= 1:
        what = "it looks like a classifier"
    elif has_queries(tail.model):
        what = "it is a transformer, but gives no box and class scores for each query"
    elif (
        len(shapes) == 1
        and np.prod(shapes[0][-2:]) * 16 * 3 >= tail.image.size
        and len(tail.maps) == 1
    ):
        what = "it looks like a segmentation or image-to-image model"
    elif "Exp" not in kinds and len(channels) == 1 and not min(channels) % 3 and len(tail.maps) > 1:
        what = "it looks like YOLOv3 to v7 without its box decoder, which holds the anchors"
    elif len({tail.shapes[name][2:] for name in tail.maps}) == 1:
        what = "it looks like a detector with one level, such as YOLOv2 or CenterNet"
    elif "NonMaxSuppression" in kinds or "Exp" in kinds:
        what = "it decodes or scores its boxes in a way that ssdserve does not have"
    else:
        what = "no boxes and scores with a row an anchor are among its outputs"
    return not_a_detector(f"{what}. It gives {given}")
