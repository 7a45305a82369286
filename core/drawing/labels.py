"""Finds each box's label a place where it hides no other box and no other label."""

from collections.abc import Sequence

import numpy as np

_OTHERS_SHARE = 0.08  # of a box: how much of it all other boxes' labels together may cover
_OWN_SHARE = 0.25  # and how much its own label may
_CROWD = 30  # with more boxes than this, a label that is larger than its box is left out

# In order of preference: above the box, inside its top, below it, and inside its bottom, each at
# the left and then at the right. A place is one of the box's edges, less so many label sizes.
_X_EDGE, _X_BACK = np.array([(0, 0), (2, 1)] * 4).T
_Y_EDGE, _Y_BACK = np.repeat([(1, 1), (1, 0), (3, 0), (3, 1)], 2, axis=0).T


class LabelPlaces:
    def __init__(self, boxes: np.ndarray, size: tuple[int, int]) -> None:
        """`boxes` are rows of x1, y1, x2, y2, in a picture of `size`."""
        self._boxes = boxes
        self._size = size
        self._areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).clip(0)
        self._spare = _OTHERS_SHARE * self._areas
        self._taken = np.empty((0, 4))

    def take(self, index: int, extents: Sequence[tuple[int, int]]) -> tuple[int, int, int] | None:
        """Which of the widths and heights fits beside that box, and its x and y. None if none does.

        Earlier extents are preferred, but any place that crosses no outline comes first.
        """
        box, (right, bottom) = self._boxes[index], self._size
        width, height = np.array(extents).T[:, :, None]
        x = np.minimum(box[_X_EDGE] - _X_BACK * width, right - width).clip(0)
        y = np.minimum(box[_Y_EDGE] - _Y_BACK * height, bottom - height).clip(0)
        places = np.stack([x, y, x + width, y + height], axis=2).reshape(-1, 4)
        areas = np.repeat(width * height, len(_X_EDGE))

        covered = _overlaps(places, self._boxes)
        clear = ((covered == 0) | (covered == areas[:, None])).all(axis=1)
        fits = covered[:, index] <= _OWN_SHARE * self._areas[index]
        covered[:, index] = 0
        fits &= (covered <= self._spare).all(axis=1) & ~_overlaps(places, self._taken).any(axis=1)
        if len(self._boxes) > _CROWD:
            fits &= areas <= self._areas[index]
        if not fits.any():
            return None
        best = int((fits & clear if (fits & clear).any() else fits).argmax())
        self._spare -= covered[best]
        self._taken = np.vstack([self._taken, places[best]])
        return best // len(_X_EDGE), int(places[best, 0]), int(places[best, 1])


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each of the first rectangles shares with each of the second."""
    x1, y1, x2, y2 = first.T[:, :, None]
    width = np.minimum(x2, second[:, 2]) - np.maximum(x1, second[:, 0])
    height = np.minimum(y2, second[:, 3]) - np.maximum(y1, second[:, 1])
    return np.maximum(width, 0) * np.maximum(height, 0)
