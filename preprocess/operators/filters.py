"""The resampling filters as tables, and the Gaussian blur's window. Both back ends read these."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

STEPS = 256  # table entries a unit of distance; interpolating them errs by under 1e-5
MAX_WINDOW = 8191


def _cubic(a: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda t: np.where(
        t <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a
    )


@dataclass(frozen=True)
class Table:
    """Weights at distances 0 to `reach`, from `TABLES[start]` on. Reach 0 is nearest neighbour."""

    start: int
    reach: int


def _tabulate(*shapes: tuple[int, Callable]) -> tuple[np.ndarray, list[Table]]:
    values: list[float] = []
    tables = []
    for reach, shape in shapes:
        tables.append(Table(len(values), reach))
        # One spare entry, since a distance just short of the reach may round up to it.
        values.extend(shape(np.minimum(np.arange(reach * STEPS + 2) / STEPS, reach)))
    return np.array(values, np.float32), tables


TABLES, (_TRIANGLE, _PILLOW_CUBIC, _OPENCV_CUBIC, _LANCZOS3, _GAUSSIAN) = _tabulate(
    (1, lambda t: 1 - t),
    (2, _cubic(-0.5)),
    (2, _cubic(-0.75)),
    (3, lambda t: np.sinc(t) * np.sinc(t / 3)),
    (1, lambda t: np.exp(-4 * t * t)),
)
_BY_NAME = {
    "nearest": Table(0, 0),
    "linear": _TRIANGLE,
    "triangular": _TRIANGLE,
    "cubic": _OPENCV_CUBIC,
    "lanczos3": _LANCZOS3,
    "gaussian": _GAUSSIAN,
}


def table_of(name: str, antialias: bool) -> Table:
    """Antialiased resizing follows Pillow and plain resizing OpenCV, whose cubics differ."""
    return _PILLOW_CUBIC if name == "cubic" and antialias else _BY_NAME[name]


@dataclass(frozen=True)
class Gaussian:
    """A blur along one axis, over 2·radius + 1 pixels."""

    sigma: float
    radius: int

    @classmethod
    def of(cls, sigma: float, window: int) -> "Gaussian":
        """Whichever of the two is 0 is derived from the other."""
        if not 0 <= sigma < math.inf:
            raise ValueError(f"sigma must be a finite number, 0 or more, not {sigma}")
        if window < 0 or (window and window % 2 != 1):
            raise ValueError(f"window must be a positive odd number, not {window}")
        if not sigma and not window:
            raise ValueError("a blur needs a sigma or a window on each axis (window 1 is no blur)")
        radius = int(window) // 2 if window else math.ceil(3 * min(sigma, MAX_WINDOW))
        if 2 * radius + 1 > MAX_WINDOW:
            raise ValueError(f"a blur's window is at most {MAX_WINDOW} pixels (6·sigma by default)")
        # The floor keeps 1/σ² within float32; the neighbours' weights are 0 long before it.
        return cls(max(sigma or 0.3 * (radius - 1) + 0.8, 1e-3), radius)

    def weights(self) -> np.ndarray:
        bell = np.exp(-0.5 * (np.arange(-self.radius, self.radius + 1) / self.sigma) ** 2)
        return bell / bell.sum()


NO_BLUR = Gaussian(1.0, 0)


def window_length(source, target, reach, antialias, blur_radius):  # type: ignore[no-untyped-def]
    """How many source pixels along an axis can bear on one target pixel. Takes arrays too."""
    span = np.where(antialias, np.maximum(source, target), target).astype(np.int64)
    taps = np.maximum(-(-2 * reach * span // target), 1)
    return np.minimum(taps + 2 * blur_radius, source)
