"""How a stored frame is meant to be shown: stretched to square pixels, and turned upright."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_WIDEST_PIXEL = 8.0  # a ratio beyond this, either way, is a broken header


class Turn(NamedTuple):
    """Mirror the stored frame, then swap its axes."""

    mirror_x: bool
    mirror_y: bool
    transpose: bool

    @staticmethod
    def from_display_matrix(matrix: Sequence[int]) -> "Turn":
        """The matrix shows (x, y) at (a x + c y, b x + d y). Gives the nearest quarter turn."""
        a, b, _, c, d = matrix[:5]
        return Turn(b < 0, c < 0, True) if abs(b) > abs(a) else Turn(a < 0, d < 0, False)

    def of(self, pixels: np.ndarray) -> np.ndarray:
        mirrored = pixels[:: -1 if self.mirror_y else 1, :: -1 if self.mirror_x else 1]
        return mirrored.swapaxes(0, 1) if self.transpose else mirrored


UPRIGHT = Turn(False, False, False)


class Display(NamedTuple):
    turn: Turn = UPRIGHT
    pixel_aspect: float = 1.0  # a stored pixel's width over its height

    def stretched(self, width: int) -> int:
        """A stored row's width in square pixels. A stretched one is even, as NV12 needs."""
        wide = width * self.pixel_aspect
        if abs(wide - width) < 2 or not 1 / _WIDEST_PIXEL <= self.pixel_aspect <= _WIDEST_PIXEL:
            return width
        return max(2, 2 * round(wide / 2))
