"""From a reply to output tensors."""

import json
import struct
from collections.abc import Callable, Container, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ssdserve.errors import DetectError, invalid, quoted
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Classes, Place, keypoints_in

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
_EMPTY = LENGTH.pack(0)
_NUMPY_TYPES = {"FP32": "<f4", "INT32": "<i4", "BOOL": "?"}
_ALL = tuple(OUTPUTS)


def wanted_outputs(outputs: Iterable[tuple[str, Container[str]]]) -> tuple[str, ...]:
    """From the name and the parameters of each that was asked for."""
    names = {}
    for name, parameters in outputs:
        if name not in OUTPUTS:
            raise invalid(f"unknown output {quoted(name)}; there are {', '.join(OUTPUTS)}")
        if "classification" in parameters:
            raise invalid("Triton's classification is not supported; ask for `labels` and `scores`")
        refuse_shared_memory(parameters)
        names[name] = True
    return tuple(names) or _ALL


def refuse_shared_memory(parameters: Container[str]) -> None:
    if "shared_memory_region" in parameters:
        raise invalid("Triton's shared memory is not supported; send the tensors in the request")


class Outputs:
    """A call's results as tensors, each padded to the image with the most detections. The padding
    is zeros, class -1 and empty text. A method for each output gives its raw form."""

    def __init__(self, results: ResultBatch, wanted: tuple[str, ...]) -> None:
        """Raises an image's error if those outputs would hide it, or have nothing else to tell."""
        errors = results.errors
        if errors and (len(errors) == len(results) or not {"counts", "errors"} & {*wanted}):
            image = min(errors)
            raise DetectError(errors[image].code, f"image {image}: {errors[image].message}")
        self._results, self._wanted = results, wanted
        self._spans = list(pairwise(results.offsets.tolist()))
        self._counts = [end - start for start, end in self._spans]
        self._longest = max(self._counts, default=0)
        self._rows = results.rows
        if len(self._rows) < len(results) * self._longest:
            self._rows = self._padded_rows()
        self._class_ids, self._labels = _tables(results.classes)
        self._keypoints = keypoints_in(self._rows.dtype)
        # What `described` needs. Replies repeat it, so a protocol can cache its own form of that.
        self.shape = wanted, len(results), self._longest, self._keypoints

    def raw(self) -> list[bytes]:
        return [getattr(self, name)() for name in self._wanted]

    def boxes(self) -> bytes:
        return self._rows["box"].tobytes()

    def scores(self) -> bytes:
        return self._rows["score"].tobytes()

    def classes(self) -> bytes:
        return self._class_ids.take(self._rows["column"], mode="clip").tobytes()

    def labels(self) -> bytes:
        return b"".join(self._labels.take(self._rows["column"], mode="clip").tolist())

    def counts(self) -> bytes:
        errors = self._results.errors
        counts = [-1 if index in errors else count for index, count in enumerate(self._counts)]
        return struct.pack(f"<{len(counts)}i", *counts)

    def errors(self) -> bytes:
        texts = [_EMPTY] * len(self._counts)
        for index, error in self._results.errors.items():
            texts[index] = _element(f"{error.code}: {error.message}")
        return b"".join(texts)

    def sizes(self) -> bytes:
        return self._results.sizes.tobytes()

    def regions(self) -> bytes:
        return self._of_places(lambda place: place.region or "")

    def partial(self) -> bytes:
        return bytes(map(self._results.partial.__contains__, range(len(self._counts))))

    def keypoints(self) -> bytes:
        return self._rows["keypoints"].tobytes() if self._keypoints else b""

    def zones(self) -> bytes:
        return self._of_places(lambda p: json.dumps(p.zones, ensure_ascii=False) if p.zones else "")

    def _padded_rows(self) -> np.ndarray:
        data, dtype = self._rows.tobytes(), self._rows.dtype
        size, padding = dtype.itemsize, _padding_row(dtype)
        lines = [
            data[start * size : end * size] + padding * (self._longest - end + start)
            for start, end in self._spans
        ]
        return np.frombuffer(b"".join(lines), dtype)

    def _of_places(self, text_of: Callable[[Place], str]) -> bytes:
        if not (places := self._results.places):
            return _EMPTY * len(self._rows)
        known = {place: _element(text_of(place)) for place in set(places)}
        texts = list(map(known.__getitem__, places))
        return b"".join(
            b"".join(texts[start:end]) + _EMPTY * (self._longest - end + start)
            for start, end in self._spans
        )


def described(
    wanted: tuple[str, ...], images: int, longest: int, keypoints: int
) -> list[dict[str, Any]]:
    """Each output's name, datatype and shape, from `Outputs.shape`."""
    outputs = []
    for name in wanted:
        (datatype, shape), free = OUTPUTS[name], iter((images, longest, keypoints))
        sizes = [next(free) if size == -1 else size for size in shape]
        outputs.append({"name": name, "datatype": datatype, "shape": sizes})
    return outputs


def listed_form(raw: bytes, datatype: str) -> list[Any]:
    if datatype != "BYTES":
        return list(np.frombuffer(raw, _NUMPY_TYPES[datatype]).tolist())
    texts, end = [], 0
    while end < len(raw):
        start = end + LENGTH.size
        texts.append(raw[start : (end := start + LENGTH.unpack_from(raw, end)[0])].decode())
    return texts


@lru_cache(maxsize=64)
def _tables(classes: Classes) -> tuple[np.ndarray, np.ndarray]:
    """Each column's class id and raw label, and last those of the padding."""
    labels = np.array([*map(_element, classes.labels), _EMPTY], object)
    return np.append(classes.ids, -1).astype("<i4"), labels


@lru_cache(maxsize=64)
def _padding_row(dtype: np.dtype) -> bytes:
    row = np.zeros(1, dtype)
    row["column"] = np.iinfo(dtype["column"]).max
    return row.tobytes()


def _element(text: str) -> bytes:
    data = text.encode()
    return LENGTH.pack(len(data)) + data
