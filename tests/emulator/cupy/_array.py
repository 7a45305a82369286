"""Device arrays: storage, views and copies, but no arithmetic."""

import numpy as np
from cupy.cuda import memory
from cupy.cuda.stream import get_current_stream


def _shared_with_numpy(name):
    return property(lambda self: getattr(self._values, name))


def _deriving(name):
    return lambda self, *args, **kwargs: self._derive(getattr(self._values, name)(*args, **kwargs))


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.data = memory.alloc(size) if memptr is None else memptr
        block = self.data.mem
        storage = memory.bytes_at(block.ptr, block.size)
        self._values = np.ndarray(shape, dtype, storage, self.data.ptr - block.ptr, strides, order)

    shape, strides, dtype, ndim, size, itemsize, nbytes, flags = map(
        _shared_with_numpy,
        ["shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags"],
    )
    view, reshape, ravel, transpose, squeeze, swapaxes, astype, copy = map(
        _deriving,
        ["view", "reshape", "ravel", "transpose", "squeeze", "swapaxes", "astype", "copy"],
    )
    T = property(lambda self: self.transpose())

    def _derive(self, values):
        block = self.data.mem
        offset = values.ctypes.data - block.ptr
        if not 0 <= offset <= block.size:
            return array(values)
        derived = object.__new__(ndarray)
        derived.data, derived._values = memory.MemoryPointer(block, offset), values
        return derived

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        return self._derive(np.asarray(self._values[_unwrap(key)]))

    def __setitem__(self, key, value):
        if isinstance(value, np.ndarray) and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        get_current_stream().enqueue(lambda: self._values.__setitem__(_unwrap(key), _unwrap(value)))

    def __dlpack__(self, *, stream=None, **options):
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def fill(self, value):
        self[...] = value

    def get(self, stream=None, order="C", out=None, blocking=True):
        (stream or get_current_stream()).synchronize()
        if out is None:
            return self._values.copy(order)
        self._check_matches(out)
        out[...] = self._values
        return out

    def set(self, arr, stream=None):
        self._check_matches(arr)
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        (stream or get_current_stream()).enqueue(lambda: np.copyto(self._values, arr))

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def _check_matches(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"needs a numpy.ndarray of {self.dtype}")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {host.shape}")


def _unwrap(value):
    return value._values if isinstance(value, ndarray) else value


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    result = empty(shape, np.array(fill_value).dtype if dtype is None else dtype, order)
    result.fill(fill_value)
    return result


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, dtype, order)


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, dtype, order)


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, prototype.dtype if dtype is None else dtype)


def zeros_like(prototype, dtype=None):
    return zeros(prototype.shape, prototype.dtype if dtype is None else dtype)


def array(obj, dtype=None):
    values = np.asarray(_unwrap(obj), dtype)
    result = empty(values.shape, values.dtype, "F" if values.flags.fnc else "C")
    result._values[...] = values
    return result


def asarray(a, dtype=None):
    if isinstance(a, ndarray) and (dtype is None or a.dtype == dtype):
        return a
    return array(a, dtype)


def ascontiguousarray(a, dtype=None):
    return asarray(a if a.flags.c_contiguous else a._values.copy("C"), dtype)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def from_dlpack(array):
    values = np.from_dlpack(array)
    low, high = np.lib.array_utils.byte_bounds(values)
    pointer = memory.MemoryPointer(memory.UnownedMemory(low, high - low, values), 0)
    return ndarray(values.shape, values.dtype, pointer, values.strides)
