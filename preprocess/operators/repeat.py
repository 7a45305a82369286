"""Repeats a launch for a stacked batch that is like an earlier one.

Checking and describing a batch takes far longer than a small batch's kernel. Both depend only on
shapes, types and settings, so they are done once; what is left to check is the two addresses.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cupy import empty, ndarray
from cupy.cuda import Stream
from cupy.cuda.runtime import getDevice

from ssdserve.kernels import DeviceArray

_REMEMBERED = 256


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel that takes (source, target, job) and writes a batch of the source's form."""

    kernel: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    job: np.ndarray
    alignment: int  # of both addresses


class Repeater:
    def __init__(self) -> None:
        self._launches: dict[Hashable, Launch] = {}

    def remember(self, settings: tuple, images: DeviceArray, launch: Launch) -> None:
        if len(self._launches) >= _REMEMBERED:
            self._launches.clear()
        if not any(_varies(value) for value in settings):
            self._launches[settings, images.shape, images.strides, images.dtype] = launch

    def repeat(self, settings: tuple, images: Any, out: Any, stream: Any) -> DeviceArray | None:
        """The result, or None if the call needs the full treatment, errors included."""
        if type(images) is not ndarray or not (stream is None or type(stream) is Stream):
            return None
        shape, strides, dtype = images.shape, images.strides, images.dtype
        try:
            launch = self._launches[settings, shape, strides, dtype]
        except (KeyError, TypeError):  # per-image settings cannot be hashed
            return None
        if out is None:
            if stream is not None:
                with stream:
                    return self.repeat(settings, images, None, None)
            out = empty(shape, dtype)
        elif type(out) is not ndarray or out.shape != shape or out.dtype != dtype:
            return None
        source, target = images.data, out.data
        source_at, target_at = source.ptr, target.ptr
        if (
            out.strides != strides
            or not source.device_id == target.device_id == getDevice()
            or (source_at | target_at) % launch.alignment
            or abs(target_at - source_at) < out.nbytes
        ):
            return None
        launch.kernel(launch.grid, launch.block, (images, out, launch.job), stream=stream)
        return out


def _varies(setting: Any) -> bool:
    """Arrays and tensors may be hashable by identity, and yet change."""
    return not isinstance(setting, int | float | tuple | None)
