"""Box arithmetic on the host, in float32 and in the order of operations of `boxes.cuh`."""

import numpy as np

from ssdserve.schema.model_spec import HeadSpec


def decode(head: HeadSpec, anchors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Corners [n, 4] in the network's 0-to-1 frame, unclipped, from rows of the box head."""
    encoded = rows[:, : 4 * head.bins].astype(np.float32, copy=False)
    if head.bins > 1:
        logits = encoded.reshape(-1, 4, head.bins)
        powers = np.exp(logits - logits.max(axis=2, keepdims=True))
        encoded = (powers * np.arange(head.bins, dtype=np.float32)).sum(axis=2) / powers.sum(axis=2)
    if head.order == "yx":
        encoded = encoded[:, [1, 0, 3, 2]]
    if head.coding == "corners":
        return encoded
    if head.coding == "queries":
        return corners_of(encoded)
    first, second = np.split(encoded * np.array(head.variances, np.float32), 2, axis=1)
    centre, size = anchors[:, :2], anchors[:, 2:4]
    if head.coding == "distances":
        return np.hstack([centre - first * size, centre + second * size])
    if head.coding in ("corner_offsets", "corner_size"):
        unit = size if head.coding == "corner_size" else 1
        return np.hstack([centre - size * 0.5 + first * unit, centre + size * 0.5 + second * unit])
    if head.coding == "bounded":
        centre, second = (
            (2 * sigmoid(first) - 1) * anchors[:, 4:] + centre,
            (2 * sigmoid(second)) ** 2,
        )
    else:
        centre = first * size + centre
    if head.coding == "centre_size":
        second = np.exp(
            second if head.max_log_size is None else np.minimum(second, head.max_log_size)
        )
    half = second * size * 0.5
    return np.hstack([centre - half, centre + half])


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """From rows of cx, cy, w, h."""
    centre, half = boxes[:, :2], boxes[:, 2:] * 0.5
    return np.hstack([centre - half, centre + half])


def decode_keypoints(head: HeadSpec, anchors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[n, keypoints, 2] in the network's 0-to-1 frame. One that is not finite is at its anchor."""
    numbers = rows[:, head.box_columns - 2 * head.keypoints :].astype(np.float32)
    pairs = numbers.reshape(len(rows), head.keypoints, 2)[..., :: -1 if head.order == "yx" else 1]
    steps = np.where(np.isfinite(pairs), pairs, 0) * np.array(head.variances[:2], np.float32)
    return steps * anchors[:, None, 2:4] + anchors[:, None, :2]


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-values))


def activate(activation: str, logits: np.ndarray) -> np.ndarray:
    """The scores of rows of logits."""
    if activation == "softmax":
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)
    with np.errstate(over="ignore"):
        return sigmoid(logits) if activation == "sigmoid" else logits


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
