"""CSV, a row a box. A photo without boxes has one row, in which their columns are empty."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ssdserve.info import ModelInfo
from ssdserve.scripts.output.batch import Batch

_BOX = ("label", "class_id", "score", "x1", "y1", "x2", "y2", "region", "zones", "keypoints")
_HEADER = ("id", "width", "height", *_BOX, "partial", "error", "model", "model_version")
_NO_BOX = ("",) * len(_BOX)


def write(path: Path, batches: Iterable[Batch], _model: ModelInfo) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # Quotes keep a name whole for a spreadsheet that also splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_HEADER)
        for batch in batches:
            writer.writerows(_rows(batch))


def _rows(batch: Batch) -> Iterator[tuple[Any, ...]]:
    found, model = batch.detections, (_text(batch.model), _text(batch.model_version))
    scores, boxes = found.rounded()
    blank = [""] * len(scores)
    columns = (
        map(_text, found.labels),
        found.class_ids,
        scores,
        *(zip(*boxes, strict=True) if boxes else [()] * 4),
        [_text(region or "") for region in found.regions] or blank,
        [json.dumps(each, ensure_ascii=False) if each else "" for each in found.zones] or blank,
        [json.dumps(each) if each else "" for each in found.rounded_points()] or blank,
    )
    cells = list(zip(*columns, strict=True))
    for place, (id, (start, end)) in enumerate(zip(batch.text_ids(), batch.spans(), strict=True)):
        if error := batch.errors.get(place):
            yield (_text(id), "", "", *_NO_BOX, "", ": ".join(error), *model)
            continue
        photo = (_text(id), batch.widths[place], batch.heights[place])
        for box in cells[start:end] or [_NO_BOX]:
            yield (*photo, *box, int(batch.partial[place]), "", *model)


def _text(cell: str) -> str:
    """A spreadsheet would run it as a formula. One apostrophe less always gives the original."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@", "'")) else cell
