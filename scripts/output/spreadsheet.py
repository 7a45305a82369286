"""CSV, a row a box. A photo without boxes has one row, in which their columns are empty."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ssdserve.results import ResultBatch
from ssdserve.scripts.output.terminal import as_utf8

_BOX = ("label", "class_id", "score", "x1", "y1", "x2", "y2", "region", "zones", "keypoints")
_HEADER = ("id", "width", "height", *_BOX, "partial", "error", "model", "model_version")
_NO_BOX = ("",) * len(_BOX)


def write(path: Path, batches: Iterable[ResultBatch], **_: object) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # Quotes keep a name whole for a spreadsheet that also splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_HEADER)
        for batch in batches:
            writer.writerows(_rows(batch))


def _rows(batch: ResultBatch) -> Iterator[tuple[Any, ...]]:
    for photo, answered_by in zip(batch.to_dicts(), batch.models, strict=True):
        id, model = _text(as_utf8(photo["id"])), tuple(map(_text, answered_by))
        if error := photo.get("error"):
            cause = f"{error['code']}: {as_utf8(error['message'])}"
            yield id, "", "", *_NO_BOX, "", cause, *model
            continue
        for box in list(map(_cells, photo["detections"])) or [_NO_BOX]:
            yield id, photo["width"], photo["height"], *box, int(photo["partial"]), "", *model


def _cells(found: dict[str, Any]) -> tuple[Any, ...]:
    return (
        _text(found["label"]),
        found["class_id"],
        found["score"],
        *found["box"],
        _text(found["region"]) if "region" in found else "",
        json.dumps(found["zones"], ensure_ascii=False) if "zones" in found else "",
        json.dumps(found["keypoints"]) if "keypoints" in found else "",
    )


def _text(cell: str) -> str:
    """A spreadsheet would run it as a formula. One apostrophe less always gives the original."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@", "'")) else cell
