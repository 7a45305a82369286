"""MXNet's two files as plain data."""

import json
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssdserve.models.importers.translation.nodes import Port, SourceNode
from ssdserve.models.importers.translation.tracer import check_size, plain

MAGIC = struct.pack("<QQ", 0x112, 0)
_ARRAY_V1, _ARRAY_V2, _ARRAY_V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DTYPES = dict(enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8"]))
_LOSSES = "SoftmaxOutput", "Softmax"  # their second input is a label, for training only


@dataclass(frozen=True)
class Symbol:
    nodes: dict[Any, SourceNode]
    outputs: list[Port]


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise ValueError("it ends too soon")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def numbers(self, code: str, count: int) -> tuple[int, ...]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]


def read_params(data: bytes) -> dict[str, np.ndarray]:
    cursor = _Cursor(data)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise ValueError("it does not start as a .params file does")
    arrays = [_array(cursor) for _ in range(cursor.number("Q"))]
    names = [bytes(cursor.take(cursor.number("Q"))).decode() for _ in range(cursor.number("Q"))]
    if len(names) != len(arrays):
        raise ValueError(f"it has {len(arrays)} arrays and {len(names)} names")
    bare = (name.removeprefix("arg:").removeprefix("aux:") for name in names)
    return dict(zip(bare, arrays, strict=True))


def read_symbol(data: bytes) -> Symbol:
    symbol = json.loads(data)
    nodes: dict[Any, SourceNode] = {}
    for key, node in enumerate(symbol["nodes"]):
        kind, name = node["op"].removeprefix("_contrib_"), str(node["name"])
        inputs: list[Port] = [(int(source), int(port)) for source, port, *_ in node["inputs"]]
        if kind == "BatchNorm" and len(inputs) == 3:  # before 0.9, its statistics were implied
            for part in (f"{name}_moving_mean", f"{name}_moving_var"):
                nodes[part] = SourceNode("null", part, ())
                inputs.append((part, 0))
        given = node.get("param", {}) | node.get("attr", {}) | node.get("attrs", {})
        attributes = {field: str(value) for field, value in given.items()}
        nodes[key] = SourceNode(
            kind, name, tuple(inputs[: 1 if kind in _LOSSES else None]), attributes
        )
    return Symbol(nodes, [(int(key), int(port)) for key, port, *_ in symbol["heads"]])


def _array(cursor: _Cursor) -> np.ndarray:
    version = cursor.number("I")
    if version in (_ARRAY_V2, _ARRAY_V3) and cursor.number("i"):
        raise ValueError("it has a sparse array, which is not supported")
    if version in (_ARRAY_V1, _ARRAY_V2, _ARRAY_V3):
        shape = cursor.numbers("q", cursor.number("i"))
    else:
        shape = cursor.numbers("I", version)  # the first format starts with the rank
    if not shape and version != _ARRAY_V3:
        return np.zeros(0, np.float32)
    *_device, code = cursor.numbers("i", 3)
    if code not in _DTYPES or len(shape) > 8:
        raise ValueError(f"it has an array of type {code} with {len(shape)} axes")
    dtype = np.dtype(_DTYPES[code])
    data = cursor.take(check_size(shape) * dtype.itemsize)
    return plain(np.frombuffer(data, dtype).reshape(shape))
