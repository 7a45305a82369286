"""Recovers anchors and variances from a graph's own box decoder, by feeding it known offsets."""

from collections.abc import Callable

import numpy as np

from ssdserve.models.importers.anchors import SWAP_AXES, centre_form, has_y_first, in_pixels
from ssdserve.models.multibox.boxes import decode
from ssdserve.schema.model_spec import HeadSpec


def probe_decoder(
    decoder: Callable[[np.ndarray], np.ndarray], count: int, width: int, height: int
) -> tuple[np.ndarray, HeadSpec] | None:
    """`decoder` takes [count, 4] offsets to corners. None if it is not the usual SSD decoder.

    Offsets of 0 give the anchors, and offsets of 1 the variances. Random ones then prove both.
    """
    trial = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)
    corners = np.array([decoder(each) for each in (0 * trial, 0 * trial + 1, trial)], np.float64)
    if y_first := has_y_first(centre_form(corners[0])):
        corners = corners[..., SWAP_AXES]
    if in_pixels(centre_form(corners[0])):
        corners /= [width, height, width, height]
    anchors, moved = centre_form(corners[0]), centre_form(corners[1])
    if not ((anchors[:, 2:] > 0).all() and (moved[:, 2:] > 0).all()):
        return None
    shift = (moved[:, :2] - anchors[:, :2]) / anchors[:, 2:]
    growth = np.log(moved[:, 2:] / anchors[:, 2:])
    x, y, w, h = (float(f"{each:.4g}") for each in np.median(np.hstack([shift, growth]), axis=0))
    head = HeadSpec(activation="none", order="yx" if y_first else "xy", variances=(x, y, w, h))
    if not np.allclose(decode(head, anchors, trial), corners[2], rtol=1e-3, atol=1e-4):
        return None
    return anchors, head
