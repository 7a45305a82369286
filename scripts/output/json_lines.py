"""JSON Lines, a line a photo: `Result.to_dict`'s content, written a batch at a time."""

import json
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii as quoted
from pathlib import Path
from typing import Any

import msgspec

from ssdserve.errors import DetectError
from ssdserve.info import ModelInfo
from ssdserve.results import ResultBatch
from ssdserve.scripts.output.batch import Batch, Detections


def write(path: Path, batches: Iterable[Batch], _model: ModelInfo) -> None:
    with path.open("w", encoding="ascii") as file:
        file.writelines(map(lines_of, batches))


def lines_of(batch: Batch) -> str:
    entries = _entries(batch.detections)
    model = f'"model": {quoted(batch.model)}, "model_version": {quoted(batch.model_version)}'
    photos = zip(batch.ids, batch.widths, batch.heights, batch.partial, batch.spans(), strict=True)
    lines = [
        f'{{"id": {quoted(id)}, "width": {width}, "height": {height}, {model}, "partial": '
        f'{"true" if partial else "false"}, "detections": [{", ".join(entries[start:end])}]}}\n'
        for id, width, height, partial, (start, end) in photos
    ]
    for place, error in batch.errors.items():
        failed = ResultBatch.failed([batch.ids[place]], DetectError(*error))[0]
        lines[place] = f"{json.dumps(failed.to_dict())}\n"
    return "".join(lines)


def _entries(found: Detections) -> list[str]:
    if not found.labels:
        return []
    # msgspec prints a float in a tenth of Python's time.
    scores, boxes = (msgspec.json.encode(each).decode() for each in found.rounded())
    columns = (
        map(quoted, found.labels),
        found.class_ids,
        scores[1:-1].split(","),
        boxes[2:-2].replace(",", ", ").split("], ["),
        _optional_fields(found),
    )
    return [
        f'{{"label": {label}, "class_id": {class_id}, "score": {score}, "box": [{box}]{rest}}}'
        for label, class_id, score, box, rest in zip(*columns, strict=True)
    ]


def _optional_fields(found: Detections) -> list[str]:
    texts = [""] * len(found.labels)
    columns: list[list[Any]] = [found.regions, found.rounded_points(), found.zones]
    for name, values in zip(("region", "keypoints", "zones"), columns, strict=True):
        for place, value in enumerate(values):
            if value:
                texts[place] += f', "{name}": {json.dumps(value)}'
    return texts
