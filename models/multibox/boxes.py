"""Box arithmetic on the host, in float32 and in the order of operations of `boxes.cuh`."""

import numpy as np

from ssdserve.model_spec import HeadSpec


def decode(head: HeadSpec, anchors: np.ndarray, encoded: np.ndarray) -> np.ndarray:
    """Corners [n, 4] in the network's 0-to-1 frame, unclipped."""
    encoded = encoded.astype(np.float32, copy=False)
    if head.order == "yx":
        encoded = encoded[:, [1, 0, 3, 2]]
    if head.coding == "corners":
        return encoded
    offsets = encoded * np.array(head.variances, np.float32)
    centre = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    size = offsets[:, 2:]
    if head.coding == "centre_size":
        size = np.exp(size if head.max_log_size is None else np.minimum(size, head.max_log_size))
    half = size * anchors[:, 2:] * 0.5
    return np.concatenate([centre - half, centre + half], axis=1)


def to_pixels(corners: np.ndarray, rule: np.void) -> np.ndarray:
    """Corners in the image that was sent, clipped to the rule's window."""
    scale, window = rule["scale"], rule["window"]
    points = corners.reshape(-1, 2, 2) * scale + rule["origin"]
    points = np.where(scale < 0, points[:, ::-1], points)
    return np.fmin(np.fmax(points, window[:2]), window[2:]).reshape(-1, 4)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area [len(first), len(second)] that each pair has in common."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None, :]
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    return sides[0] * sides[1]


def ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    common = intersections(first, second)
    return common / (areas(first)[:, None] + areas(second) - common)
