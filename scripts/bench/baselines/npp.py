"""NVIDIA's NPP, the peer of flip and blur. It has no batched form of either for uint8."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint, c_void_p
from functools import cache

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib

from ssdserve.gpu.kernels import DeviceArray, Stream

_BOTH_AXES = 2
_BORDER_REPLICATE = 2  # the only border that NPP's Gaussian has


class _Pair(ctypes.Structure):
    """NppiSize and NppiPoint."""

    _fields_ = (("x", c_int), ("y", c_int))


class _StreamContext(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("device", c_int),
        ("multiprocessors", c_int),
        ("threads_a_multiprocessor", c_int),
        ("threads_a_block", c_int),
        ("shared_bytes_a_block", c_size_t),
        ("major", c_int),
        ("minor", c_int),
        ("stream_flags", c_uint),
        ("reserved", c_int),
    )


def mirror(images: DeviceArray, out: DeviceArray, stream: Stream) -> Callable[[], None]:
    pitch, size, context = images.strides[1], _Pair(*images.shape[2:0:-1]), _context(stream)
    calls = [
        (source, pitch, target, pitch, size, _BOTH_AXES, context)
        for source, target in zip(_addresses(images), _addresses(out), strict=True)
    ]
    return _repeating(_library("nppig").nppiMirror_8u_C3R_Ctx, calls)


def gaussian(
    images: DeviceArray, out: DeviceArray, weights: DeviceArray, stream: Stream
) -> Callable[[], None]:
    pitch, size, context = images.strides[1], _Pair(*images.shape[2:0:-1]), _context(stream)
    window = (len(weights), c_void_p(weights.data.ptr), _BORDER_REPLICATE)
    calls = [
        (source, pitch, size, _Pair(0, 0), target, pitch, size, *window, context)
        for source, target in zip(_addresses(images), _addresses(out), strict=True)
    ]
    return _repeating(_library("nppif").nppiFilterGaussAdvancedBorder_8u_C3R_Ctx, calls)


def _repeating(function: Callable[..., int], calls: list) -> Callable[[], None]:
    def run() -> None:
        for arguments in calls:
            if status := function(*arguments):
                raise RuntimeError(f"NPP failed with status {status}")

    return run


@cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def _addresses(images: DeviceArray) -> list[c_void_p]:
    return [c_void_p(images.data.ptr + index * images.strides[0]) for index in range(len(images))]


@cache
def _context(stream: Stream) -> _StreamContext:
    device = cupy.cuda.runtime.getDevice()
    card = cupy.cuda.runtime.getDeviceProperties(device)
    return _StreamContext(
        stream.ptr,
        device,
        card["multiProcessorCount"],
        card["maxThreadsPerMultiProcessor"],
        card["maxThreadsPerBlock"],
        card["sharedMemPerBlock"],
        card["major"],
        card["minor"],
        stream.is_non_blocking,
    )
