"""Bytes to network input: decoding, resize, flip, blur and the decoder cache.

The operators load on first use, so their CPU twins work where there is no CuPy.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ssdserve.errors import SetupError

if TYPE_CHECKING:
    from ssdserve.preprocess.decoding.cpu import decode_cpu
    from ssdserve.preprocess.decoding.files import DecodeError
    from ssdserve.preprocess.decoding.gpu import decode
    from ssdserve.preprocess.operators.blur import gaussian_blur
    from ssdserve.preprocess.operators.cpu import flip_cpu, gaussian_blur_cpu, resize_cpu
    from ssdserve.preprocess.operators.flip import flip
    from ssdserve.preprocess.operators.resize import resize

__all__ = [
    "DecodeError",
    "decode",
    "decode_cpu",
    "flip",
    "flip_cpu",
    "gaussian_blur",
    "gaussian_blur_cpu",
    "resize",
    "resize_cpu",
]

_GPU_HOMES = {
    "decode": "decoding.gpu",
    "flip": "operators.flip",
    "gaussian_blur": "operators.blur",
    "resize": "operators.resize",
}
_HOMES = {**_GPU_HOMES, "decode_cpu": "decoding.cpu", "DecodeError": "decoding.files"}


def no_gpu(operator: str) -> SetupError:
    return SetupError(
        f"{operator} needs an NVIDIA GPU, and none can be used: `ssdserve doctor` says why, unless "
        "this process was forked from one that had used CUDA (start it with 'spawn'). "
        f"ssdserve.preprocess.{operator}_cpu does the same on the CPU."
    )


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _GPU_HOMES and not find_spec("cupy"):

        def refuse(*_: object, **__: object) -> None:
            raise no_gpu(name)

        return refuse
    home = import_module(f"{__name__}.{_HOMES.get(name, 'operators.cpu')}")
    # Kept, since importing again would cost a small batch more than its kernel does.
    globals()[name] = operator = getattr(home, name)
    return operator
