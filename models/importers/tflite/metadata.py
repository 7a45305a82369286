"""What a TFLite file's metadata says, and the files that it packs in a zip archive at its end."""

import ast
import io
import json
import struct
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from flatbuffers.table import Table

from ssdserve.errors import SetupError
from ssdserve.models.importers.labels.files import LabelFile, parse_labels
from ssdserve.models.importers.translation.priors import tidy
from ssdserve.schema.model_spec import Calibration, Curve

_LABEL_FILES, _CALIBRATION_FILES = (2, 3), (4,)
_NORMALISATION, _CALIBRATION, _THRESHOLD = 1, 2, 3
_MOST_PACKED_BYTES = 2**24


class _Fields:
    """A flatbuffer's table, read by slot. A table that is absent reads as empty."""

    def __init__(self, data: bytes = b"", at: int | None = None) -> None:
        self._data = data
        self._table = Table(data, int.from_bytes(data[:4], "little") if at is None else at)

    def number(self, slot: int, code: str, default: Any = 0) -> Any:
        at = self._find(slot)
        return struct.unpack_from(f"<{code}", self._data, at)[0] if at else default

    def table(self, slot: int) -> "_Fields":
        at = self._find(slot)
        return _Fields(self._data, self._table.Indirect(at)) if at else _Fields()

    def tables(self, slot: int) -> list["_Fields"]:
        return [_Fields(self._data, self._table.Indirect(at)) for at in self._vector(slot, 4)]

    def first(self, slot: int) -> "_Fields":
        return next(iter(self.tables(slot)), _Fields())

    def bytes(self, slot: int, size: int = 1) -> bytes:
        span = self._vector(slot, size)
        return self._data[span.start : span.stop]

    def _find(self, slot: int) -> int:
        offset = self._table.Offset(4 + 2 * slot) if self._data else 0
        return offset and self._table.Pos + offset

    def _vector(self, slot: int, size: int) -> range:
        if not (at := self._find(slot)):
            return range(0)
        start = self._table.Indirect(at) + 4
        stop = start + size * struct.unpack_from("<I", self._data, start - 4)[0]
        if stop > len(self._data):
            raise ValueError("its metadata ends too soon")
        return range(start, stop, size)


@dataclass(frozen=True)
class BoxDecoding:
    """MediaPipe's DETECTOR_METADATA, for a model without the post-processing operator."""

    anchors: np.ndarray
    head: dict[str, Any]  # fields of HeadSpec


class Metadata:
    def __init__(self, flatbuffer: bytes, whole_file: bytes) -> None:
        self._whole_file = whole_file
        self._subgraph = _Fields(flatbuffer).first(3)
        self._outputs = self._subgraph.tables(3)

    def normalisation(self) -> tuple[np.ndarray, np.ndarray] | None:
        for unit in _units(self._subgraph.tables(2), _NORMALISATION):
            return np.frombuffer(unit.bytes(0, 4), "<f4"), np.frombuffer(unit.bytes(1, 4), "<f4")
        return None

    def output_names(self) -> list[bytes]:
        return [output.bytes(0) for output in self._outputs]

    def min_score(self) -> float | None:
        return next((tidy(unit.number(0, "f")) for unit in _units(self._outputs, _THRESHOLD)), None)

    def labels(self) -> LabelFile | None:
        """The first label file holds the names, and any others translate them."""
        names = self._file_names(_LABEL_FILES)
        if not names and len(packed := self._packed_names()) == 1:
            names = [name for name in packed if not name.endswith(".json")]
        return (
            parse_labels(self._packed(names[0]), f"{names[0]} inside the model") if names else None
        )

    def export_facts(self) -> dict[str, Any]:
        """Ultralytics packs them as JSON, and formerly as a dictionary that Python printed."""
        for name in {"metadata.json", "temp_meta.txt"}.intersection(self._packed_names()):
            parse = json.loads if name.endswith(".json") else ast.literal_eval
            if isinstance(facts := parse(self._packed(name).decode()), dict):
                return facts
        return {}

    def calibration(self, columns: int) -> Calibration | None:
        for unit in _units(self._outputs, _CALIBRATION):
            names = self._file_names(_CALIBRATION_FILES)
            if not names:
                raise SetupError("the model's metadata asks for a score calibration, but has none")
            curves = list(map(_curve, self._packed(names[0]).decode().splitlines()))
            transform: Any = ("identity", "log", "logit")[unit.number(0, "b")]
            curves = (curves + [None] * columns)[:columns]  # a last empty line may be missing
            return Calibration(tuple(curves), transform, tidy(unit.number(1, "f")))
        return None

    def decoding(self) -> BoxDecoding | None:
        for entry in self._subgraph.tables(9):
            if entry.bytes(0) != b"DETECTOR_METADATA":
                continue
            root = _Fields(entry.bytes(1))
            anchors, options = root.table(1).table(0).tables(0), root.table(2)
            offset, keypoints, width = (options.number(slot, "i") for slot in (3, 4, 5))
            head = {
                "activation": "sigmoid" if options.number(11, "?") else "none",
                "coding": "centre_size" if options.number(10, "?") else "linear",
                "order": "yx",
                "variances": tuple(tidy(1 / options.number(slot, "f")) for slot in range(6, 10)),
                "keypoints": keypoints if (offset, width) == (4, 2) else 0,
            }
            table = [[anchor.number(slot, "f") for slot in range(4)] for anchor in anchors]
            return BoxDecoding(np.array(table).reshape(-1, 4), head)
        return None

    def _file_names(self, types: tuple[int, ...]) -> list[str]:
        files = (file for output in self._outputs for file in output.tables(6))
        return [file.bytes(0).decode() for file in files if file.number(2, "b") in types]

    def _packed_names(self) -> list[str]:
        try:
            return zipfile.ZipFile(io.BytesIO(self._whole_file)).namelist()
        except (zipfile.BadZipFile, OSError):
            return []

    def _packed(self, name: str) -> bytes:
        try:
            with zipfile.ZipFile(io.BytesIO(self._whole_file)).open(name) as file:
                return file.read(_MOST_PACKED_BYTES)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError) as error:
            raise SetupError(
                f"the model should hold {name!r}, but that is missing, damaged or cut short"
            ) from error


def _units(tensors: list[_Fields], kind: int) -> list[_Fields]:
    units = (unit for tensor in tensors for unit in tensor.tables(4))
    return [unit.table(1) for unit in units if unit.number(0, "B") == kind]


def _curve(line: str) -> Curve | None:
    return Curve(*map(float, line.split(","))) if line.strip() else None
