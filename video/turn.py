"""How a stored frame must be turned to be upright."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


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
