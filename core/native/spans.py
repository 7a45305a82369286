"""Hands a list of buffers to C as one array of addresses and sizes."""

import ctypes
from pathlib import Path
from typing import Any

from ssdserve.gpu.structs import CStruct
from ssdserve.native.library import Library

SPAN = CStruct("Span", address="u8", size="i8")

_LIST_ITEM, _READ_BUFFER = (
    ctypes.cast(function, ctypes.c_void_p)
    for function in (ctypes.pythonapi.PyList_GetItem, ctypes.pythonapi.PyObject_AsReadBuffer)
)
_LIBRARY = Library(Path(__file__).with_suffix(".c"), [SPAN])
_find_spans = _LIBRARY.function("find_spans", "ppoib", brief=True)


def spans_of(buffers: list[Any]) -> bytearray:
    """A SPAN for each, valid for as long as the caller keeps the buffers."""
    spans = bytearray(len(buffers) * SPAN.size)
    _find_spans(_LIST_ITEM, _READ_BUFFER, buffers, len(buffers), spans)
    return spans
