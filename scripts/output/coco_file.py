"""A COCO instances file, with a score on each annotation."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ssdserve.info import ModelInfo
from ssdserve.scripts.output.batch import Batch


def write(path: Path, batches: Iterable[Batch], model: ModelInfo) -> None:
    """Goes through `batches` three times, and so never holds them all."""
    names = dict(zip(model.class_ids, model.labels, strict=True))
    head = {
        "info": {"model": model.name, "model_version": model.version},
        "licenses": [],
        "categories": [{"id": id, "name": name} for id, name in names.items()],
    }
    with path.open("w", encoding="ascii") as file:
        file.write(json.dumps(head)[:-1])
        for name, entries in ("images", _images), ("annotations", _boxes), ("errors", _errors):
            file.write(f',\n"{name}": [')
            for index, entry in enumerate(entries(batches)):
                file.write(f"{',' if index else ''}\n{json.dumps(entry)}")
            file.write("]")
        file.write("}\n")


def _images(batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
    """Not the failed photos, which a reader would take for empty scenes."""
    number = 0
    for batch in batches:
        for place, photo in enumerate(zip(batch.ids, batch.widths, batch.heights, strict=True)):
            number += 1
            if place not in batch.errors:
                yield {"id": number, "file_name": photo[0], "width": photo[1], "height": photo[2]}


def _boxes(batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
    photos = boxes = 0
    for batch in batches:
        found = batch.detections
        (scores, edges), points = found.rounded(), found.rounded_points()
        for start, end in batch.spans():
            photos += 1
            for at in range(start, end):
                x1, y1, x2, y2 = edges[at]
                entry = {
                    "id": boxes + at + 1,
                    "image_id": photos,
                    "category_id": found.class_ids[at],
                    "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                    "area": round((x2 - x1) * (y2 - y1), 2),
                    "iscrowd": 0,
                    "score": scores[at],
                }
                if found.regions:
                    entry["region"] = found.regions[at]
                if found.zones and found.zones[at]:
                    entry["zones"] = found.zones[at]
                if points:
                    entry["keypoints"] = [n for x, y in points[at] for n in (x, y, 2)]  # 2: visible
                    entry["num_keypoints"] = len(points[at])
                yield entry
        boxes += len(scores)


def _errors(batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for place, (code, message) in batch.errors.items():
            yield {"file_name": batch.ids[place], "code": code, "message": message}
