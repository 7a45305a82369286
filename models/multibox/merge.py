"""Each image's answer from those of its regions or tiles, on the GPU: the twin of host_merge.py."""

from pathlib import Path

import numpy as np

from ssdserve.gpu.kernels import Program, Stream
from ssdserve.gpu.workspace import Workspace
from ssdserve.models.multibox.descriptors import DETECTION, GROUP, RULE
from ssdserve.models.multibox.gpu import MAX_DETECTIONS, NMS_CONSTANTS
from ssdserve.models.multibox.host_merge import CUT_MARGIN, GROWTH_SCORE, IOU_WITHOUT_NMS
from ssdserve.schema.rows import row_dtype

_PROGRAM = Program(
    Path(__file__).with_suffix(".cu"),
    [GROUP, RULE, DETECTION],
    {
        **NMS_CONSTANTS,
        "MAX_KEPT": MAX_DETECTIONS,
        "CUT_MARGIN": f"{CUT_MARGIN}f",
        "GROWTH_SCORE": f"{GROWTH_SCORE}f",
        "IOU_WITHOUT_NMS": f"{IOU_WITHOUT_NMS}f",
    },
)


def merge(
    groups: np.ndarray,
    rules: int,
    rows: int,
    counts: int,
    stride: int,
    workspace: Workspace,
    stream: Stream,
    keypoints: int = 0,
) -> tuple[int, int]:
    """Enqueue merging what `Multibox.run` leaves at these addresses, a GROUP an image.

    Returns the addresses of row_dtype(keypoints)[len(groups), stride] and int32[len(groups)].
    """
    stride, inputs = int(stride), int((groups["first"] + groups["count"]).max())
    orders = workspace.take(4 * inputs * stride)
    merged = (
        workspace.take(len(groups) * stride * row_dtype(keypoints).itemsize),
        workspace.take(4 * len(groups)),
    )
    arguments = (
        workspace.upload(groups, stream),
        rules,
        rows,
        counts,
        stride,
        keypoints,
        orders,
        *merged,
    )
    _PROGRAM.launch("merge", len(groups), -(-stride // 128) * 128, *arguments, stream=stream)
    return merged
