"""The one array that `decode` fills when it is given a size, and how each image gets into it."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, get_args

import numpy as np

from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.network_input.views import CORRECTIONS
from ssdserve.preprocess.operators.arguments import flag, one_of, pair_of
from ssdserve.schema.model_spec import MAX_SIDE, Filter, InputSpec, ResizeSpec

_CORRECTIONS = np.array([CORRECTIONS[max(orientation, 1)] for orientation in range(9)])
_TYPES = [np.dtype(name) for name in ("uint8", "float16", "float32")]
# A longer strip loses its ends before it is resized by its shorter side, rather than after.
_MOST_ASPECT = 32


@dataclass(frozen=True)
class BatchForm:
    spec: InputSpec
    shorter_side: int | None
    crops: np.ndarray | None  # [N, 4]
    layout: str
    dtype: np.dtype

    def allocate(self, empty: Any, count: int) -> tuple[Any, Any]:
        """The batch, and a view of it as [N, H, W, 3]."""
        size = self.spec.height, self.spec.width
        if self.layout == "hwc":
            batch = empty((count, *size, 3), self.dtype)
            return batch, batch
        batch = empty((count, 3, *size), self.dtype)
        return batch, batch.transpose(0, 2, 3, 1)

    def views(self, indexes: Any, sizes: np.ndarray, orientations: Any) -> np.ndarray:
        """A VIEW of each of these files, whose `sizes` are (width, height) as stored."""
        corrections = _CORRECTIONS[orientations]
        turned, flipped = corrections[:, :1], corrections[:, 1:]
        upright = np.where(turned, sizes[:, ::-1], sizes).astype(np.int64)
        origin, extent = np.zeros_like(upright), upright
        if self.crops is not None:
            corners = np.rint(self.crops[indexes] * np.tile(upright, 2)).astype(np.int64)
            origin = np.minimum(corners[:, :2], upright - 1)
            extent = np.maximum(corners[:, 2:] - origin, 1)

        fields = np.zeros((len(sizes), VIEW.size // 4), np.int32)
        fields[:, 10:] = canvas = self.spec.width, self.spec.height
        if self.shorter_side:
            shorter = extent.min(axis=1, keepdims=True)
            ends = np.maximum(extent - _MOST_ASPECT * shorter, 0) // 2
            origin, extent = origin + ends, extent - 2 * ends
            fields[:, 10:] = resized = self.shorter_side * extent // shorter
            fields[:, 8:10] = -np.rint((resized - canvas) / 2)
        origin = np.where(flipped, upright - origin - extent, origin)
        fields[:, 0] = np.arange(len(sizes))
        fields[:, 1:3] = np.where(turned, origin[:, ::-1], origin)
        fields[:, 3:5] = np.where(turned, extent[:, ::-1], extent)
        fields[:, 5:8] = corrections
        return fields.view(VIEW.dtype)[:, 0]


def batch_form(count: int, size: Any, **settings: Any) -> BatchForm | None:
    """None without a size. A setting that was not given is None."""
    given = {name: value for name, value in settings.items() if value is not None}
    if size is None:
        if given:
            raise TypeError(
                f"{next(iter(given))} needs a size; without one, images stay as they are"
            )
        return None
    height, width = map(int, pair_of(Integral, "a whole number")("size", size))
    if not 1 <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise ValueError(f"each side of size must be from 1 to {MAX_SIDE}, not {size}")
    shorter_side = given.get("shorter_side")
    if shorter_side is not None and shorter_side not in range(max(height, width), MAX_SIDE + 1):
        raise ValueError(
            f"shorter_side must be a whole number from {max(height, width)}, which covers size, "
            f"to {MAX_SIDE}, not {shorter_side!r}"
        )
    method = ResizeSpec(
        one_of(*get_args(Filter))("filter", given.get("filter", "linear")),
        flag("antialias", given.get("antialias", False)),
    )
    mean, std = _levels("mean", given.get("mean", 0)), _levels("std", given.get("std", 1))
    if min(std) < 1 or all(0 < level < 1 for level in mean):
        raise ValueError(
            "mean and std are in levels of 0 to 255, and std is at least 1: "
            "multiply figures for pixels of 0 to 1 by 255"
        )
    normalised = "mean" in given or "std" in given
    dtype = np.dtype(given.get("dtype", "float32" if normalised else "uint8"))
    if dtype not in _TYPES[normalised:]:
        raise TypeError(f"dtype must be float16, float32 or, without mean and std, uint8: {dtype}")
    return BatchForm(
        InputSpec(width, height, mean, std, method),
        shorter_side and int(shorter_side),
        _crops(given["crop"], count) if "crop" in given else None,
        one_of("hwc", "chw")("layout", given.get("layout", "hwc")),
        dtype,
    )


def _levels(name: str, value: Any) -> tuple[float, float, float]:
    levels = np.asarray(value, float)
    if levels.size not in (1, 3) or not np.isfinite(levels).all():
        raise ValueError(f"{name} must be one number, or one each for R, G and B, not {value!r}")
    red, green, blue = levels.ravel().tolist() * (3 // levels.size)
    return red, green, blue


def _crops(crop: Any, count: int) -> np.ndarray:
    crops = np.asarray(crop, float)
    if crops.shape not in ((4,), (count, 4)):
        raise ValueError(f"crop must be (x1, y1, x2, y2), or one for each of the {count} files")
    low, high = crops[..., :2], crops[..., 2:]
    if not ((low >= 0) & (low < high) & (high <= 1)).all():
        raise ValueError("crop is in 0 to 1 of the upright image, with x1 < x2 and y1 < y2")
    return np.broadcast_to(crops, (count, 4))
