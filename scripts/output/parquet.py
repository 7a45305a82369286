"""Arrow tables and Parquet, a row a photo."""

from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.info import ModelInfo
from ssdserve.scripts.output.batch import Batch, Detections

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise SetupError("Parquet and Arrow need pyarrow: pip install 'ssdserve[parquet]'") from error

pa.array([])  # the first also imports pandas, if installed, which belongs with the start

_GROUP_BYTES = 16 << 20
_FLOATS = pa.list_(pa.float32())
_ERROR = pa.struct({"code": pa.string(), "message": pa.string()})
_DETECTION = pa.struct(
    {
        "label": pa.string(),
        "class_id": pa.int32(),
        "score": pa.float32(),
        "box": _FLOATS,
        "region": pa.string(),
        "zones": pa.list_(pa.string()),
        "keypoints": pa.list_(_FLOATS),
    }
)
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "partial": pa.bool_(),
        "error": _ERROR,
        "detections": pa.list_(_DETECTION),
        "model": pa.string(),
        "model_version": pa.string(),
    }
)


def write(path: Path, batches: Iterable[Batch], _model: ModelInfo) -> None:
    # Compressing floats, or seeking repeats among them, costs time and saves nothing.
    repeating = ["model", "model_version", "width", "height", "detections.list.element.label"]
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, SCHEMA, use_dictionary=repeating) as writer,
    ):
        group, size = [], 0
        for part in map(record_batch, batches):
            group.append(part)
            if (size := size + part.get_total_buffer_size()) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def record_batch(batch: Batch) -> pa.RecordBatch:
    """A failed photo's detections are null, so that it never passes for an empty scene."""
    count = len(batch.ids)
    failed = np.zeros(count, bool)
    failed[list(batch.errors)] = True
    errors: list[Any] = [None] * count
    for place, (code, message) in batch.errors.items():
        errors[place] = (code.value, message)
    offsets = pa.array(list(accumulate(batch.counts, initial=0)), pa.int32())
    columns = [
        pa.array(batch.text_ids(), pa.string()),
        pa.array(np.array(batch.widths, "i4"), mask=failed),
        pa.array(np.array(batch.heights, "i4"), mask=failed),
        pa.array(batch.partial, pa.bool_()),
        pa.array(errors, _ERROR),
        pa.ListArray.from_arrays(offsets, _structs(batch.detections), mask=pa.array(failed)),
        pa.repeat(pa.scalar(batch.model, pa.string()), count),
        pa.repeat(pa.scalar(batch.model_version, pa.string()), count),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=SCHEMA)


def _structs(found: Detections) -> pa.StructArray:
    count = len(found.labels)
    starts = np.arange(count + 1, dtype="i4") * 4

    def lists(name: str, values: list[Any]) -> pa.Array:
        kind = _DETECTION.field(name).type
        if values:
            return pa.array(values, kind)
        return pa.ListArray.from_arrays(starts * 0, pa.array([], kind.value_type))

    columns = [
        pa.array(found.labels, pa.string()),
        pa.array(found.class_ids, pa.int32()),
        pa.array(np.frombuffer(found.scores, "f4")),
        pa.ListArray.from_arrays(starts, np.frombuffer(found.boxes, "f4")),
        pa.array(found.regions, pa.string()) if found.regions else pa.nulls(count, pa.string()),
        lists("zones", found.zones),
        lists("keypoints", found.keypoints),
    ]
    return pa.StructArray.from_arrays(columns, fields=list(_DETECTION))
