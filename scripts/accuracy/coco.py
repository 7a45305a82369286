"""COCO annotation and result files, and mAP by pycocotools."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from ssdserve.errors import SetupError

Id = int | str
Side = Annotated[float, msgspec.Meta(ge=0)]
Bbox = tuple[float, float, Side, Side]  # x, y, width, height

COCO_MAX_DETECTIONS = 100
# PASCAL VOC's spellings, and COCO's.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


class Photo(msgspec.Struct, frozen=True):
    id: Id
    file_name: str
    width: float = 0
    height: float = 0


class Truth(msgspec.Struct, frozen=True):
    image_id: Id
    category_id: Id
    bbox: Bbox
    area: Side | None = None
    iscrowd: int | bool = 0


class ScoredBox(msgspec.Struct, frozen=True):
    image_id: Id
    category_id: Id
    bbox: Bbox
    score: float


class Category(msgspec.Struct, frozen=True):
    id: Id
    name: str


class FailedPhoto(msgspec.Struct, frozen=True):
    file_name: str


Box = TypeVar("Box", Truth, ScoredBox)


class Instances(msgspec.Struct, Generic[Box], frozen=True):
    """A COCO instances file. One that `ssdserve detect` wrote has scores, and lists its errors."""

    images: list[Photo]
    annotations: list[Box]
    categories: list[Category]
    errors: list[FailedPhoto] = []


Annotations = Instances[Truth]


@dataclass(frozen=True)
class AveragePrecisions:
    """In percent. None where the annotations have no such object."""

    summary: dict[str, float | None]
    by_class: dict[str, float | None]


def read_json(path: Path, shape: Any, what: str) -> Any:
    try:
        data = path.read_bytes()
        return msgspec.json.decode(
            data.decode(json.detect_encoding(data)), type=shape, strict=False
        )
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(f"cannot read {path} as COCO {what}: {error}") from error


def read_annotations(path: Path) -> Annotations:
    truth: Annotations = read_json(path, Annotations, "annotations")
    if not truth.images or not truth.categories:
        raise SetupError(f"{path} lists no photos, or no categories")
    boxes = with_listed_ids(truth.annotations, truth, path)
    used = {box.category_id for box in boxes}
    if (name := _repeated(each.name for each in truth.categories if each.id in used)) is not None:
        raise SetupError(f"{path} has two categories named {name!r}")
    # Roboflow adds an unused parent category, often under the name of a real one.
    names = {each.name for each in truth.categories if each.id in used}
    categories = [each for each in truth.categories if each.id in used or each.name not in names]
    return replace(truth, annotations=boxes, categories=categories)


def with_listed_ids(boxes: Sequence[Box], lists: Instances[Any], path: Path) -> list[Box]:
    """Spells each id as `lists` does, since 7 and "7" are one id. pycocotools would silently drop a
    box with an unlisted id, so that is an error here."""
    photos = _listed(lists.images, [box.image_id for box in boxes], "image", path)
    categories = _listed(lists.categories, [box.category_id for box in boxes], "category", path)
    return [
        replace(box, image_id=photo, category_id=category)
        for box, photo, category in zip(boxes, photos, categories, strict=True)
    ]


def match_categories(labels: Sequence[str], categories: Sequence[Category]) -> dict[str, Any]:
    """The category id of each label that has one. By name: models number classes their own way."""
    ids = {_spelling(category.name): category.id for category in categories}
    exact = {category.name: category.id for category in categories}
    return {
        label: exact.get(label, ids[_spelling(label)])
        for label in labels
        if _spelling(label) in ids
    }


def score(
    truth: Annotations,
    photos: Sequence[Photo],
    found: Sequence[ScoredBox],
    max_detections: int = COCO_MAX_DETECTIONS,
) -> AveragePrecisions:
    """Only `photos` count, and in each the best `max_detections` boxes of each class."""
    from pycocotools.cocoeval import COCOeval  # not needed to detect and save

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _index(truth, photos, truth.annotations), _index(truth, photos, found), "bbox"
        )
        evaluation.params.maxDets = [max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    # Its own summary knows only 100 boxes. The axes are IoU (0.5 to 0.95), recall, category and
    # area (any, small, medium, large).
    precision = evaluation.eval["precision"][..., 0]
    any_area = precision[..., 0]
    parts = {"mAP": any_area, "AP50": any_area[0], "AP75": any_area[5]}
    for area, name in enumerate(("small", "medium", "large"), 1):
        parts[f"AP {name}"] = precision[..., area]
    by_class = {each.name: _percent(any_area[..., k]) for k, each in enumerate(truth.categories)}
    return AveragePrecisions({name: _percent(values) for name, values in parts.items()}, by_class)


def _listed(entries: Sequence[Photo | Category], used: list[Id], what: str, path: Path) -> list[Id]:
    if (twice := _repeated(str(entry.id) for entry in entries)) is not None:
        raise SetupError(f"{path} lists {what} id {twice} twice")
    ids = {str(entry.id): entry.id for entry in entries}
    if unknown := [id for id in used if str(id) not in ids]:
        raise SetupError(
            f"{len(unknown):,} of the {len(used):,} boxes in {path} have {what} ids that are not "
            f"listed in the annotations, such as {unknown[0]!r}"
        )
    return [ids[str(id)] for id in used]


def _repeated(values: Iterable[str]) -> str | None:
    return next((value for value, times in Counter(values).items() if times > 1), None)


def _index(truth: Annotations, photos: Sequence[Photo], boxes: Sequence[Truth | ScoredBox]) -> Any:
    """Numbers everything afresh: pycocotools takes a box id of 0 for "no match", and cannot mix
    numbers with text."""
    from pycocotools.coco import COCO

    ids = sorted({photo.id for photo in photos}, key=lambda id: (isinstance(id, str), id))
    numbers = {id: number for number, id in enumerate(ids)}
    columns = {category.id: number for number, category in enumerate(truth.categories)}
    rows = [msgspec.structs.asdict(box) for box in boxes if box.image_id in numbers]
    for number, row in enumerate(rows, 1):
        row.update(id=number, image_id=numbers[row["image_id"]], bbox=list(row["bbox"]))
        row["category_id"] = columns[row["category_id"]]
        row["area"] = row.get("area") or row["bbox"][2] * row["bbox"][3]
    index = COCO()
    index.dataset = {
        "images": [{"id": number} for number in numbers.values()],
        "categories": [{"id": number} for number in columns.values()],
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
