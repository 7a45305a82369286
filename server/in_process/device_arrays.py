"""Images that a `Detector`'s caller has on the GPU already, as CuPy's or PyTorch's arrays."""

import sys
from typing import Any

from ssdserve.errors import invalid
from ssdserve.server.frontend.call import DevicePixels

_ON_HOST = 1, 3  # DLPack's device types: ordinary and pinned memory


def is_on_device(value: Any) -> bool:
    if _is_cupy(value):
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _ON_HOST
    return hasattr(value, "__cuda_array_interface__")


def device_pixels(given: Any, gpu: int | None, lasting: bool) -> DevicePixels:
    """Call `wait_for_writers` before they are read. A dense and lasting CuPy array costs no call
    to CUDA here, since each would queue behind other threads'."""
    if gpu is None:
        raise invalid("the array is on a GPU, and this Detector runs on the CPU")
    array = given if _is_cupy(given) else _as_cupy(given, gpu)
    if array.dtype.char != "B" or array.shape[2:] != (3,) or not array.size:
        raise invalid(
            f"a device array of {array.dtype} shaped {array.shape} is not an image; "
            "pass uint8 shaped (height, width, 3) in RGB order"
        )
    if (card := array.data.device_id) != gpu:
        raise invalid(f"the array is on GPU {card}, and this Detector on GPU {gpu}")
    if not (lasting and array.strides[1:] == (3, 1) and 0 < array.strides[0] < 2**31):
        with array.device:
            array = array.copy(order="C")
        wait_for_writers(gpu)  # before the caller writes the original again
    height, width, _ = array.shape
    return DevicePixels(array, array.data.ptr, width, height, array.strides[0])


def wait_for_writers(gpu: int) -> None:
    """Taking another library's array makes CuPy's current stream wait for that library's."""
    import cupy

    with cupy.cuda.Device(gpu):
        cupy.cuda.get_current_stream().synchronize()


def _is_cupy(value: Any) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def _as_cupy(given: Any, gpu: int) -> Any:
    import cupy

    try:
        with cupy.cuda.Device(gpu):
            return cupy.from_dlpack(given) if hasattr(given, "__dlpack__") else cupy.asarray(given)
    except Exception as error:  # each library refuses in its own way
        raise invalid(f"cannot use this {type(given).__name__}: {error}") from error
