"""Hands a list of buffers to C as one array of addresses and sizes."""

import ctypes
from pathlib import Path
from typing import Any

from ssdserve.gpu.structs import CStruct
from ssdserve.native.library import Library

SPAN = CStruct("Span", address="u8", size="i8")

_PYTHON = (ctypes.c_void_p * 3)(
    *(
        ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p)
        for name in ("PyList_GetItem", "PyObject_GetBuffer", "PyBuffer_Release")
    )
)
_find_spans = Library(Path(__file__).with_suffix(".c"), [SPAN]).function(
    "find_spans", "poip", brief=True
)


def spans_of(buffers: list[Any]) -> bytes:
    """A SPAN for each, valid for as long as the caller keeps the buffers."""
    spans = bytes(len(buffers) * SPAN.size)  # nobody has seen it yet, so C may fill it
    _find_spans(_PYTHON, buffers, len(buffers), spans)
    return spans


def address_of(buffer: Any) -> int:
    address: int = SPAN.flat.unpack(spans_of([buffer]))[0]
    return address
