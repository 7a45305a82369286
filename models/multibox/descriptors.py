"""The structs that the multibox and merge stages take and give."""

from enum import IntEnum

from ssdserve.gpu.structs import CStruct


class Nms(IntEnum):
    PER_CLASS = 0
    BEST_CLASS = 1
    AGNOSTIC = 2  # also best_class with force_suppress
    WEIGHTED = 3


# One network input's options, and where it lies in the image that was sent. Score thresholds
# travel beside it as a float32 row, one a score column; +inf bars a column from competing.
RULE = CStruct(
    "Rule",
    nms="i4",
    max_detections="i4",
    top_k="i4",  # 0: no cap
    iou_threshold="f4",
    origin="2f4",  # pixel (x, y) = origin + scale * the network's 0-to-1 coordinate
    scale="2f4",  # negative on a flipped axis
    window="4f4",  # the crop's x1, y1, x2, y2 in pixels; boxes are clipped to it
)

# The consecutive network inputs that make up one image's answer.
GROUP = CStruct(
    "Group",
    first="i4",
    count="i4",
    tiled="i4",  # 1: the whole frame, then its tiles, to be merged; 0: regions, kept apart
)

DETECTION = CStruct(
    "Detection",
    box="4f4",  # x1, y1, x2, y2 in pixels
    score="f4",
    column="u2",  # of the score head
    crop="u2",  # which of its group's inputs found it
)
