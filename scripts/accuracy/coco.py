"""COCO annotation and result files, and mAP by pycocotools."""

import io
import re
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ssdserve.errors import SetupError

Content = TypeVar("Content")
Bbox = tuple[float, float, float, float]  # x, y, width, height

# PASCAL VOC's spellings, and COCO's.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


class Photo(msgspec.Struct, frozen=True):
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


class Truth(msgspec.Struct, frozen=True):
    image_id: int | str
    category_id: int
    bbox: Bbox
    area: float | None = None
    iscrowd: int | bool = 0


class Category(msgspec.Struct, frozen=True):
    id: int
    name: str


class Annotations(msgspec.Struct, frozen=True):
    images: list[Photo]
    annotations: list[Truth]
    categories: list[Category]


class Found(msgspec.Struct, frozen=True):
    image_id: int | str
    category_id: int
    bbox: Bbox
    score: float


@dataclass(frozen=True)
class Scores:
    """In percent. None where the annotations have no such object."""

    summary: dict[str, float | None]
    by_class: dict[str, float | None]


def read_json(path: Path, shape: type[Content], what: str) -> Content:
    try:
        text = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        return msgspec.json.decode(text, type=shape)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(f"cannot read {path} as COCO {what}: {error}") from error


def match_categories(labels: Sequence[str], categories: Sequence[Category]) -> dict[str, int]:
    """The category id of each label that has one. By name: models number classes their own way."""
    ids = {_spelling(category.name): category.id for category in categories}
    exact = {category.name: category.id for category in categories}
    return {
        label: exact.get(label, ids[_spelling(label)])
        for label in labels
        if _spelling(label) in ids
    }


def score(truth: Annotations, photos: Sequence[Photo], found: Sequence[Found]) -> Scores:
    """Only `photos` count."""
    from pycocotools.cocoeval import COCOeval  # not needed to detect and save

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _index(truth, photos, truth.annotations), _index(truth, photos, found), "bbox"
        )
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    names = ("mAP", "AP50", "AP75", "AP small", "AP medium", "AP large")
    summary = {name: _percent(evaluation.stats[i : i + 1]) for i, name in enumerate(names)}
    # Indexed by IoU, recall, category, area (0: any) and boxes an image (-1: 100).
    precision = evaluation.eval["precision"]
    column = {int(category): k for k, category in enumerate(evaluation.params.catIds)}
    by_class = {c.name: _percent(precision[:, :, column[c.id], 0, -1]) for c in truth.categories}
    return Scores(summary, by_class)


def _index(truth: Annotations, photos: Sequence[Photo], boxes: Sequence[Truth | Found]) -> Any:
    """Numbers photos and boxes afresh, since pycocotools takes a box id of 0 for "no match"."""
    from pycocotools.coco import COCO

    ids = sorted({photo.id for photo in photos}, key=lambda id: (isinstance(id, str), id))
    numbers = {id: number for number, id in enumerate(ids)}
    rows = [msgspec.structs.asdict(box) for box in boxes if box.image_id in numbers]
    for number, row in enumerate(rows, 1):
        row.update(id=number, image_id=numbers[row["image_id"]], bbox=list(row["bbox"]))
        row["area"] = row.get("area") or row["bbox"][2] * row["bbox"][3]
    index = COCO()
    index.dataset = {
        "images": [{"id": number} for number in numbers.values()],
        "categories": msgspec.to_builtins(truth.categories),
        "annotations": rows,
    }
    index.createIndex()
    return index


def _percent(values: Any) -> float | None:
    known = values[values >= 0]
    return round(100 * float(known.mean()), 2) if known.size else None


def _spelling(name: str) -> str:
    letters = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(letters, letters)
