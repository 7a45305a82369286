"""From a reply to output tensors."""

import json
import struct
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ssdserve.errors import DetectError, invalid, quoted
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Classes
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

    def __init__(self, results: ResultBatch) -> None:
        self._results, self._rows = results, results.rows
        self._counts = results.counts.astype("<i4")
        self._filled = np.arange(self._counts.max(initial=0)) < self._counts[:, None]

    def boxes(self) -> np.ndarray:
        return self._padded(self._rows["box"], 0)

    def scores(self) -> np.ndarray:
        return self._padded(self._rows["score"], 0)

    def classes(self) -> np.ndarray:
        return self._padded(self._results.class_ids, -1)

    def labels(self) -> np.ndarray:
        return self._padded(_labels(self._results.classes)[self._rows["column"]], _EMPTY)

    def counts(self) -> np.ndarray:
        return np.where([r.error is None for r in self._results], self._counts, np.int32(-1))

    def errors(self) -> np.ndarray:
        errors = [result.error for result in self._results]
        return _texts(f"{error.code}: {error.message}" if error else "" for error in errors)

    def sizes(self) -> np.ndarray:
        return np.array([(r.width, r.height) for r in self._results], "<i4").reshape(-1, 2)

    def regions(self) -> np.ndarray:
        if not self._results.places:
            return np.full(self._filled.shape, _EMPTY)
        return self._padded(_texts(p.region or "" for p in self._results.places), _EMPTY)

    def partial(self) -> np.ndarray:
        return np.array([result.partial for result in self._results], bool)

    def keypoints(self) -> np.ndarray:
        return self._padded(self._results.keypoints, 0)

    def zones(self) -> np.ndarray:
        if not (places := self._results.places):
            return np.full(self._filled.shape, _EMPTY)
        texts = (json.dumps(p.zones, ensure_ascii=False) if p.zones else "" for p in places)
        return self._padded(_texts(texts), _EMPTY)

    def _padded(self, values: np.ndarray, padding: object) -> np.ndarray:
        tensor = np.full(self._filled.shape + values.shape[1:], padding, values.dtype)
        tensor[self._filled] = values
        return tensor


@lru_cache(maxsize=64)
def _labels(classes: Classes) -> np.ndarray:
    return _texts(classes.labels)


def _texts(texts: Iterable[str]) -> np.ndarray:
    return np.array([LENGTH.pack(len(data)) + data for data in map(str.encode, texts)], object)


_EMPTY = _texts([""]).reshape(())  # as bytes, NumPy would strip its zeros
