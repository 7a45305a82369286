"""The CUDA runtime's calls, with CuPy's signatures."""

import ctypes
from operator import index
from types import SimpleNamespace

from cupy.cuda import memory
from cupy.cuda.driver import CUDARuntimeError
from cupy.cuda.stream import ExternalStream

memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = range(4)
memcpyDefault = 4
memoryTypeUnregistered, memoryTypeHost, memoryTypeDevice = range(3)
streamCaptureModeGlobal, streamCaptureModeThreadLocal, streamCaptureModeRelaxed = range(3)
cudaDevAttrClockRate, cudaDevAttrIntegrated = 13, 18
cudaDevAttrMemoryClockRate, cudaDevAttrGlobalMemoryBusWidth = 36, 37

_registered = {}


def memcpyAsync(dst, src, size, kind, stream):
    dst, src, size = index(dst), index(src), index(size)
    if kind in (memcpyHostToDevice, memcpyDeviceToDevice):
        _check_on_device(dst, size)
    if kind in (memcpyDeviceToHost, memcpyDeviceToDevice):
        _check_on_device(src, size)
    ExternalStream(index(stream)).enqueue(lambda: ctypes.memmove(dst, src, size))


def memsetAsync(ptr, value, size, stream):
    ptr, value, size = index(ptr), index(value), index(size)
    _check_on_device(ptr, size)
    ExternalStream(index(stream)).enqueue(lambda: ctypes.memset(ptr, value, size))


def memcpy(dst, src, size, kind):
    memcpyAsync(dst, src, size, kind, 0)


def memset(ptr, value, size):
    memsetAsync(ptr, value, size, 0)


def _check_on_device(address, size):
    if size < 0 or (size and not memory.on_device(address, size)):
        raise CUDARuntimeError(1, f"{size} bytes at {address:#x} are not in one device allocation")


def hostRegister(ptr, size, flags):
    if any(ptr < start + length and start < ptr + size for start, length in _registered.items()):
        raise CUDARuntimeError(712, "part or all of the requested memory range is already mapped")
    _registered[ptr] = size


def hostUnregister(ptr):
    if _registered.pop(ptr, None) is None:
        raise CUDARuntimeError(713, "pointer does not correspond to a registered memory region")


def pointerGetAttributes(ptr):
    if memory.on_device(ptr):
        return SimpleNamespace(device=0, devicePointer=ptr, hostPointer=0, type=memoryTypeDevice)
    if any(0 <= ptr - start < size for start, size in _registered.items()):
        return SimpleNamespace(device=0, devicePointer=ptr, hostPointer=ptr, type=memoryTypeHost)
    return SimpleNamespace(device=-2, devicePointer=0, hostPointer=ptr, type=memoryTypeUnregistered)


def memGetInfo():
    return memory.TOTAL_BYTES - memory.used_bytes(), memory.TOTAL_BYTES


def getDeviceCount():
    return 1


def getDevice():
    return 0


def setDevice(device):
    if device != 0:
        raise CUDARuntimeError(101, "invalid device ordinal")


def getDeviceProperties(device):
    setDevice(device)
    return {
        "name": b"Emulated GPU",
        "major": 8,
        "minor": 0,
        "totalGlobalMem": memory.TOTAL_BYTES,
        "multiProcessorCount": 2,
        "sharedMemPerBlock": 48 * 1024,
        "sharedMemPerBlockOptin": 227 * 1024,
        "sharedMemPerMultiprocessor": 228 * 1024,
    }


def deviceGetAttribute(attribute, device):
    """An A100's."""
    setDevice(device)
    return {18: 0, 13: 1_410_000, 36: 1_215_000, 37: 5120}[attribute]


def runtimeGetVersion():
    return 13000


driverGetVersion = runtimeGetVersion


def eventQuery(event):
    return 0


def streamSynchronize(stream):
    ExternalStream(stream).synchronize()


def deviceSynchronize():
    pass
