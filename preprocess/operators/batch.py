"""A caller's images and results on the device."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import cupy
import numpy as np

from ssdserve.gpu.device import gpu_count
from ssdserve.gpu.kernels import DeviceArray, Stream
from ssdserve.preprocess import no_gpu
from ssdserve.preprocess.operators.arguments import Form, Images, allocate, form_of

_DLPACK_CPU = 1
_has_gpu = cache(gpu_count)
_first_process = cache(os.getpid)  # to use CUDA, which does not survive a fork


@dataclass(frozen=True)
class DeviceImages:
    """Dense images on the current device. Make one with the caller's stream current."""

    arrays: Images
    form: Form
    addresses: np.ndarray

    @classmethod
    def of(cls, images: Images) -> "DeviceImages":
        arrays = _as_cupy(images, "images")
        form = form_of(arrays)
        if isinstance(arrays, list):
            return cls._locate([cupy.ascontiguousarray(array) for array in arrays], form)
        return cls._locate(cupy.ascontiguousarray(arrays), form)

    def results(self, form: Form, out: Images | None) -> "DeviceImages":
        """Where this batch's results go: `out` once checked, or new arrays."""
        if out is None:
            return self._locate(allocate(form, cupy.empty), form)
        arrays = _as_cupy(out, "out")
        given = form_of(arrays, "out")
        if len(given) != len(form):
            raise ValueError(f"out has room for {len(given)} images, not {len(form)}")
        if len(form) and given.dtype != form.dtype:
            raise TypeError(f"out is {given.dtype}, but the results are {form.dtype}")
        wrong = (given.sizes != form.sizes).any(axis=1) | (given.channels != form.channels)
        if wrong.any():
            index = int(wrong.argmax())
            shape, wanted = given.shapes()[index], form.shapes()[index]
            raise ValueError(f"out[{index}] has shape {shape}, but the result has {wanted}")
        if not all(array.flags.c_contiguous for array in _listed(arrays)):
            raise ValueError("out must be C-contiguous")
        results = self._locate(arrays, given)
        if results._overlaps(self):
            raise ValueError("out overlaps the images: the operators do not work in place")
        return results

    @classmethod
    def _locate(cls, arrays: Images, form: Form) -> "DeviceImages":
        if isinstance(arrays, list):
            return cls(arrays, form, np.array([array.data.ptr for array in arrays], np.int64))
        return cls(arrays, form, arrays.data.ptr + np.arange(len(form)) * _image_bytes(form))

    def _overlaps(self, other: "DeviceImages") -> bool:
        # Two runs of bytes meet unless one ends before the other starts.
        starts, ends = np.sort(other.addresses), np.sort(other.addresses + _image_bytes(other.form))
        started = starts.searchsorted(self.addresses + _image_bytes(self.form))
        return bool((started > ends.searchsorted(self.addresses, "right")).any())


def cupy_stream(stream: Any, operator: str) -> Stream:
    if not _has_gpu() or _first_process() != os.getpid():
        raise no_gpu(operator)
    if stream is None:
        return cupy.cuda.get_current_stream()
    if hasattr(stream, "ptr"):
        return stream
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"stream must be CuPy's or have __cuda_stream__, not {stream!r}")
    return cupy.cuda.Stream.from_external(stream)


def upload(jobs: np.ndarray) -> DeviceArray:
    """On the current stream. CuPy's pool lends the memory again only to later work on it."""
    return cupy.asarray(jobs.view(np.uint8))


def _image_bytes(form: Form) -> np.ndarray:
    return form.sizes.prod(axis=1) * (form.channels * form.dtype.itemsize)


def _listed(arrays: Images) -> list[DeviceArray]:
    return arrays if isinstance(arrays, list) else [arrays]


def _as_cupy(images: Images, name: str) -> Images:
    if isinstance(images, list | tuple):
        return [_one_as_cupy(image, f"{name}[{index}]") for index, image in enumerate(images)]
    return _one_as_cupy(images, name)


def _one_as_cupy(array: Any, name: str) -> DeviceArray:
    if not isinstance(array, cupy.ndarray):
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{name} must be a CuPy or DLPack array, not {type(array).__name__}")
        if array.__dlpack_device__()[0] == _DLPACK_CPU:
            raise TypeError(f"{name} is in host memory: copy it to the GPU, or use the _cpu twin")
        array = cupy.from_dlpack(array)
    device, current = array.data.device_id, cupy.cuda.runtime.getDevice()
    if array.size and device != current:
        raise ValueError(f"{name} is on GPU {device}, but the current one is {current}")
    return array
