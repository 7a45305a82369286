"""From a reply to output tensors."""

import json
import struct
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ssdserve.errors import DetectError, invalid, quoted
from ssdserve.results import Result
from ssdserve.schema.rows import Rows, RowTable
from ssdserve.server.frontend.call import Reply

# Datatype and shape. The first axis is the images, and a second -1 is their longest answer.
OUTPUTS = {
    "boxes": ("FP32", (-1, -1, 4)),
    "scores": ("FP32", (-1, -1)),
    "classes": ("INT32", (-1, -1)),
    "labels": ("BYTES", (-1, -1)),
    "counts": ("INT32", (-1,)),
    "errors": ("BYTES", (-1,)),
    "sizes": ("INT32", (-1, 2)),
    "regions": ("BYTES", (-1, -1)),
    "partial": ("BOOL", (-1,)),
    "keypoints": ("FP32", (-1, -1, -1, 2)),
    "zones": ("BYTES", (-1, -1)),
}

LENGTH = struct.Struct("<I")  # before each element of a raw BYTES tensor
_NO_ROWS = Rows(b"", RowTable((), 0, ()))


def wanted_outputs(outputs: Iterable[tuple[str, Container[str]]]) -> list[str]:
    """From the name and the parameters of each that was asked for."""
    names = {}
    for name, parameters in outputs:
        if name not in OUTPUTS:
            raise invalid(f"unknown output {quoted(name)}; there are {', '.join(OUTPUTS)}")
        if "classification" in parameters:
            raise invalid("Triton's classification is not supported; ask for `labels` and `scores`")
        refuse_shared_memory(parameters)
        names[name] = True
    return list(names or OUTPUTS)


def refuse_shared_memory(parameters: Container[str]) -> None:
    if "shared_memory_region" in parameters:
        raise invalid("Triton's shared memory is not supported; send the tensors in the request")


def response_of(
    request_id: str, wanted: list[str], reply: Reply
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The message, and the data of its outputs. Raises an image's error if those would hide it, or
    have nothing else to tell."""
    results, model = reply.results(), reply.model
    failed = [(result.id, result.error) for result in results if result.error is not None]
    if failed and (len(failed) == len(results) or not {"counts", "errors"} & {*wanted}):
        image, error = failed[0]
        raise DetectError(error.code, f"image {image}: {error.message}")
    tensors = _Tensors(results)
    data = [getattr(tensors, name)() for name in wanted]
    outputs = [
        {"name": name, "datatype": OUTPUTS[name][0], "shape": tensor.shape}
        for name, tensor in zip(wanted, data, strict=True)
    ]
    head = {"id": request_id, "model_name": model.manifest.name, "model_version": model.version}
    return head | {"outputs": outputs}, data


def raw_form(tensor: np.ndarray) -> bytes:
    return b"".join(tensor.ravel().tolist()) if tensor.dtype == object else tensor.tobytes()


def listed_form(tensor: np.ndarray) -> list[object]:
    flat = tensor.ravel().tolist()
    return [text[LENGTH.size :].decode() for text in flat] if tensor.dtype == object else flat


class _Tensors:
    """A method for each output. The padding is zeros, class -1 and empty text. BYTES elements
    already bear their lengths."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._results = results
        self._each = [
            r._detections if isinstance(r._detections, Rows) else _NO_ROWS for r in results
        ]
        # A request has one model and one set of options, so one table.
        self._table = next((e for e in self._each if e is not _NO_ROWS), _NO_ROWS).table
        self._rows = np.frombuffer(b"".join([e.data for e in self._each]), self._table.dtype)
        self._counts = np.array([len(each) for each in self._each], "<i4")
        self._filled = np.arange(self._counts.max(initial=0)) < self._counts[:, None]

    def boxes(self) -> np.ndarray:
        return self._padded(self._rows["box"], 0)

    def scores(self) -> np.ndarray:
        return self._padded(self._rows["score"], 0)

    def classes(self) -> np.ndarray:
        return self._padded(self._table.class_ids[self._rows["column"]], -1)

    def labels(self) -> np.ndarray:
        return self._padded(_labels(self._table)[self._rows["column"]], _EMPTY)

    def counts(self) -> np.ndarray:
        return np.where([r.error is None for r in self._results], self._counts, np.int32(-1))

    def errors(self) -> np.ndarray:
        errors = [result.error for result in self._results]
        return _texts(f"{error.code}: {error.message}" if error else "" for error in errors)

    def sizes(self) -> np.ndarray:
        return np.array([(r.width, r.height) for r in self._results], "<i4").reshape(-1, 2)

    def regions(self) -> np.ndarray:
        if not self._table.regions:
            return np.full(self._filled.shape, _EMPTY)
        return self._padded(_texts(self._table.regions)[self._rows["crop"]], _EMPTY)

    def partial(self) -> np.ndarray:
        return np.array([result.partial for result in self._results], bool)

    def keypoints(self) -> np.ndarray:
        if "keypoints" not in (self._table.dtype.names or ()):
            return np.zeros((*self._filled.shape, 0, 2), "<f4")
        return self._padded(self._rows["keypoints"], 0)

    def zones(self) -> np.ndarray:
        tensor = np.full(self._filled.shape, _EMPTY)
        for row, each in zip(tensor, self._each, strict=True):
            if each.zones:
                row[: len(each)] = _texts(
                    json.dumps(n, ensure_ascii=False) if n else "" for n in each.zones
                )
        return tensor

    def _padded(self, values: np.ndarray, padding: object) -> np.ndarray:
        tensor = np.full(self._filled.shape + values.shape[1:], padding, values.dtype)
        tensor[self._filled] = values
        return tensor


@lru_cache(maxsize=64)
def _labels(table: RowTable) -> np.ndarray:
    return _texts(label for label, _ in table.classes)


def _texts(texts: Iterable[str]) -> np.ndarray:
    return np.array([LENGTH.pack(len(data)) + data for data in map(str.encode, texts)], object)


_EMPTY = _texts([""]).reshape(())  # as bytes, NumPy would strip its zeros
