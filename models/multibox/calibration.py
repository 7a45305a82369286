"""Score calibration on the host. It follows NMS, as it does in TensorFlow Lite's Task library."""

from functools import cache

import numpy as np

from ssdserve.models.multibox.boxes import sigmoid
from ssdserve.schema.model_spec import Calibration

RAW_BOXES = 100  # NMS keeps at least this many, of which calibration then picks the best
LEAST_SHARE = 1e-16  # under a logarithm


@cache
def curve_table(calibration: Calibration) -> np.ndarray:
    """float32 [columns, 4]: scale, slope, offset, and the score up to which the default holds."""
    rows = [
        (c.scale, c.slope, c.offset, -np.inf if c.min_score is None else c.min_score)
        if c
        else (0, 0, 0, np.inf)
        for c in calibration.curves
    ]
    return np.array(rows, np.float32)


def calibrate(calibration: Calibration, scores: np.ndarray, columns: np.ndarray) -> np.ndarray:
    scale, slope, offset, least = curve_table(calibration)[columns].T
    x = scores
    if calibration.transform != "identity":
        x = np.log(np.maximum(scores, LEAST_SHARE))
    if calibration.transform == "logit":
        x = x - np.log(np.maximum(1 - scores, LEAST_SHARE))
    return np.where(scores > least, scale * sigmoid(slope * x + offset), calibration.default_score)
