"""Bytes to network input: JPEG decoding, resize, flip, blur and the decoder cache.

The operators load on first use, so their CPU twins work where there is no CuPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssdserve.preprocess.operators.blur import gaussian_blur
    from ssdserve.preprocess.operators.cpu import flip_cpu, gaussian_blur_cpu, resize_cpu
    from ssdserve.preprocess.operators.flip import flip
    from ssdserve.preprocess.operators.resize import resize

__all__ = ["flip", "flip_cpu", "gaussian_blur", "gaussian_blur_cpu", "resize", "resize_cpu"]

_GPU_HOMES = {"flip": "flip", "gaussian_blur": "blur", "resize": "resize"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = import_module(f"{__name__}.operators.{_GPU_HOMES.get(name, 'cpu')}")
    # Kept, since importing again would cost a small batch more than its kernel does.
    globals()[name] = operator = getattr(home, name)
    return operator
