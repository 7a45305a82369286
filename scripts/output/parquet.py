"""Arrow tables and Parquet, a row a photo."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.results import ResultBatch
from ssdserve.scripts.output.terminal import as_utf8

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    advice = "in the clone, run pip install '.[parquet]'"
    raise SetupError(f"Parquet and Arrow need pyarrow: {advice}") from error

pa.array([])  # the first also imports pandas, if installed, which belongs with the start

_GROUP_BYTES = 16 << 20
_JOINED_PHOTOS = 1024  # each call to Arrow costs as much as dozens of photos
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


def write(path: Path, batches: Iterable[ResultBatch], **_: object) -> None:
    # Compressing floats, or seeking repeats among them, costs time and saves nothing.
    repeating = ["model", "model_version", "width", "height", "detections.list.element.label"]
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, SCHEMA, use_dictionary=repeating) as writer,
    ):
        group, size = [], 0
        for part in map(record_batch, _joined(batches)):
            group.append(part)
            if (size := size + part.get_total_buffer_size()) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def record_batch(batch: ResultBatch) -> pa.RecordBatch:
    """A failed photo's detections are null, so that it never passes for an empty scene."""
    failed, partial = np.zeros((2, len(batch)), bool)
    failed[list(batch.errors)], partial[list(batch.partial)] = True, True
    errors: list[Any] = [None] * len(batch)
    for index, error in batch.errors.items():
        errors[index] = error.code.value, as_utf8(error.message)
    offsets = batch.offsets.astype(np.int32)
    columns = [
        list(map(as_utf8, batch.ids)),
        *(pa.array(side, mask=failed) for side in batch.sizes.T),
        partial,
        errors,
        pa.ListArray.from_arrays(offsets, _structs(batch), mask=pa.array(failed)),
        [name for name, _ in batch.models],
        [version for _, version in batch.models],
    ]
    return pa.record_batch(columns, SCHEMA)


def _structs(batch: ResultBatch) -> pa.StructArray:
    count, points = batch.keypoints.shape[:2]
    regions, zones = pa.nulls(count, pa.string()), _lists(pa.array([], pa.string()), count, 0)
    if batch.places:
        regions = pa.array([place.region for place in batch.places], regions.type)
        zones = pa.array([place.zones for place in batch.places], zones.type)
    columns = [
        pa.array(batch.classes.labels, pa.string()).take(batch.rows["column"]),
        pa.array(batch.class_ids),
        pa.array(batch.scores),
        _lists(batch.boxes.ravel(), count, 4),
        regions,
        zones,
        _lists(_lists(batch.keypoints.ravel(), count * points, 2), count, points),
    ]
    return pa.StructArray.from_arrays(columns, fields=list(_DETECTION))


def _lists(values: Any, count: int, each: int) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * each, values)


def _joined(batches: Iterable[ResultBatch]) -> Iterator[ResultBatch]:
    waiting, photos = [], 0
    for batch in batches:
        waiting.append(batch)
        if (photos := photos + len(batch)) >= _JOINED_PHOTOS:
            yield ResultBatch.join(waiting)
            waiting, photos = [], 0
    if waiting:
        yield ResultBatch.join(waiting)
