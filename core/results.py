"""What a caller gets back: a batch of results as columns, and a view of each image in it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter
from struct import Struct
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from ssdserve.errors import DetectError, ErrorCode, bare
from ssdserve.schema.rows import NOWHERE, Classes, Place, keypoints_in, row_dtype

if TYPE_CHECKING:
    import PIL.Image

    from ssdserve.calls.sources import Source

_SCORE_DIGITS, _PIXEL_DIGITS = 5, 2  # in JSON
_tuple_of_kind: Any = tuple.__new__  # makes a named tuple without running any Python
_each_box, _OPAQUE_BOX = Struct("4f").iter_unpack, np.dtype("V16")


class Box(NamedTuple):
    """Pixel edges in the image as EXIF turns it upright."""

    x1: float
    y1: float
    x2: float
    y2: float


class Point(NamedTuple):
    x: float
    y: float


class _DetectionFields(msgspec.Struct, frozen=True, gc=False):
    label: str
    class_id: int
    score: float
    box: Box
    region: str | None = None
    keypoints: tuple[Point, ...] = ()  # in the same pixels as the box
    zones: tuple[str, ...] = ()


_stored_box = vars(_DetectionFields)["box"].__get__


class Detection(_DetectionFields, frozen=True):
    """A program may hold millions, so they are kept from the garbage collector, which would take
    three times as long to scan them as it takes to make them. It scans every named tuple but lets
    go of plain ones, so the box is stored as a plain tuple."""

    @property  # type: ignore[misc]
    def box(self) -> Box:
        return _tuple_of_kind(Box, _stored_box(self))

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. What is not set is left out."""
        return _detection_json(
            self.label,
            self.class_id,
            round(self.score, _SCORE_DIGITS),
            [round(edge, _PIXEL_DIGITS) for edge in self.box],
            Place(self.region, self.zones),
            [[round(at, _PIXEL_DIGITS) for at in point] for point in self.keypoints],
        )


def _detection_json(
    label: str, class_id: int, score: float, box: list[float], place: Place, keypoints: object
) -> dict[str, Any]:
    plain = {"label": label, "class_id": class_id, "score": score, "box": box}
    if place.region is not None:
        plain["region"] = place.region
    if keypoints:
        plain["keypoints"] = keypoints
    if place.zones:
        plain["zones"] = list(place.zones)
    return plain


@dataclass(eq=False, repr=False)
class ResultBatch:
    """The results of many images. Indexing or iterating gives each one's `Result`.

    Image `i` has the detections `rows[offsets[i]:offsets[i + 1]]`, best first. A failed image has
    none, and is in `errors`.
    """

    ids: Sequence[str]
    sizes: np.ndarray  # int32 [images, 2]: the upright width and height
    offsets: np.ndarray  # integers [images + 1]
    rows: np.ndarray  # of `row_dtype`
    classes: Classes
    models: Sequence[tuple[str, str]]  # the name and version that answered each image
    errors: Mapping[int, DetectError] = field(default_factory=dict)  # by the image's index
    partial: Collection[int] = ()  # the images that were cut short, and allowed to be
    places: Sequence[Place] = ()  # each row's; empty if the options had no regions or zones

    @staticmethod
    def failed(ids: Sequence[str], errors: DetectError | Sequence[DetectError]) -> "ResultBatch":
        """Images that all failed, with one error or with one each."""
        count = len(ids)
        each = [errors] * count if isinstance(errors, DetectError) else errors
        sizes, offsets = np.zeros((count, 2), np.int32), np.zeros(count + 1, np.intp)
        rows, models = np.empty(0, row_dtype(0)), [("", "")] * count
        return ResultBatch(ids, sizes, offsets, rows, Classes(), models, dict(enumerate(each)))

    @staticmethod
    def join(batches: Sequence["ResultBatch"]) -> "ResultBatch":
        """One after another. There must be at least one."""
        if len(batches) == 1:
            return batches[0]
        rows, classes = _joined_rows([batch for batch in batches if len(batch.rows)] or batches[:1])
        firsts = list(zip(accumulate(map(len, batches), initial=0), batches, strict=False))
        placed = batches if any(batch.places for batch in batches) else ()
        return ResultBatch(
            [*chain.from_iterable(batch.ids for batch in batches)],
            np.concatenate([batch.sizes for batch in batches]),
            np.concatenate([[0], *(batch.counts for batch in batches)]).cumsum(),
            rows,
            classes,
            [*chain.from_iterable(batch.models for batch in batches)],
            {first + i: error for first, batch in firsts for i, error in batch.errors.items()},
            {first + i for first, batch in firsts for i in batch.partial},
            [*chain.from_iterable(batch.places or [NOWHERE] * len(batch.rows) for batch in placed)],
        )

    def take(self, indexes: Sequence[int]) -> "ResultBatch":
        """A copy of these images' results, in this order."""
        chosen = np.asarray(indexes, np.intp)
        starts = self.offsets[chosen]
        counts = self.offsets[chosen + 1] - starts
        offsets = np.concatenate([[0], counts.cumsum()])
        rows = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
        return ResultBatch(
            [self.ids[index] for index in indexes],
            self.sizes[chosen],
            offsets,
            self.rows.take(rows),
            self.classes,
            [self.models[index] for index in indexes],
            {new: self.errors[old] for new, old in enumerate(indexes) if old in self.errors},
            {new for new, old in enumerate(indexes) if old in self.partial},
            [self.places[row] for row in rows.tolist()] if self.places else (),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> "Result":
        return Result(self, range(len(self.ids))[index])

    def __iter__(self) -> Iterator["Result"]:
        return map(Result, repeat(self), range(len(self.ids)))

    def __repr__(self) -> str:
        return f"<ResultBatch: {len(self)} images, {len(self.errors)} failed>"

    @property
    def counts(self) -> np.ndarray:
        """Each image's number of detections."""
        return self.offsets[1:] - self.offsets[:-1]

    # One entry a detection, for all images end to end.

    @cached_property
    def boxes(self) -> np.ndarray:
        # As 16 opaque bytes, which NumPy copies several times as fast as four floats.
        return self.rows.getfield(_OPAQUE_BOX).copy().view(np.float32).reshape(-1, 4)

    @cached_property
    def scores(self) -> np.ndarray:
        return self.rows["score"].copy()

    @cached_property
    def class_ids(self) -> np.ndarray:
        return self.classes.ids.take(self.rows["column"])

    @cached_property
    def labels(self) -> list[str]:
        return list(self.classes.labels.take(self.rows["column"]).tolist())

    @cached_property
    def keypoints(self) -> np.ndarray:
        """float32 [detections, keypoints, 2]. A model without landmarks has no keypoints."""
        if keypoints_in(self.rows.dtype):
            return self.rows["keypoints"]
        return np.empty((len(self.rows), 0, 2), np.float32)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Each image's `Result.to_dict()`, in a fraction of the time."""
        return self._dicts(0, len(self))

    def _dicts(self, first: int, end: int) -> list[dict[str, Any]]:
        edges = self._edges[first : end + 1]
        base, rows = edges[0], slice(edges[0], edges[-1])
        found = list(
            map(
                _detection_json,
                self.labels[rows],
                self.class_ids[rows].tolist(),
                _rounded(self.scores[rows], _SCORE_DIGITS),
                _rounded(self.boxes[rows], _PIXEL_DIGITS),
                self.places[rows] or repeat(NOWHERE),
                _rounded(self.keypoints[rows], _PIXEL_DIGITS) if self.keypoints.size else repeat(0),
            )
        )
        images = zip(
            range(first, end), self.sizes[first:end].tolist(), pairwise(edges), strict=True
        )
        return [
            {"id": self.ids[index], "error": self.errors[index].to_dict()}
            if index in self.errors
            else {
                "id": self.ids[index],
                "width": width,
                "height": height,
                "model": self.models[index][0],
                "model_version": self.models[index][1],
                "partial": index in self.partial,
                "detections": found[start - base : stop - base],
            }
            for index, (width, height), (start, stop) in images
        ]

    @cached_property
    def _edges(self) -> list[int]:
        return list(self.offsets.tolist())

    @cached_property
    def _detections(self) -> list[Detection]:
        ids, scores = self.class_ids.tolist(), self.scores.tolist()
        columns: list[Any] = [self.labels, ids, scores, _each_box(self.boxes.tobytes())]
        if self.places or self.keypoints.size:
            places, points = self.places or [NOWHERE] * len(ids), self.keypoints.tolist()
            columns += (
                map(attrgetter("region"), places),
                [tuple(map(_tuple_of_kind, repeat(Point), each)) for each in points],
                map(attrgetter("zones"), places),
            )
        return list(map(Detection, *columns))


def _rounded(values: np.ndarray, digits: int) -> Any:
    return values.astype(np.float64).round(digits).tolist()


def _joined_rows(batches: Sequence[ResultBatch]) -> tuple[np.ndarray, Classes]:
    """The batches may number their classes differently."""
    if len({batch.rows.dtype for batch in batches}) > 1:
        raise DetectError(ErrorCode.UNAVAILABLE, "the model was replaced during the call")
    rows, classes = np.concatenate([batch.rows for batch in batches]), batches[0].classes
    if all(batch.classes.pairs == classes.pairs for batch in batches):
        return rows, classes
    numbers: dict[tuple[str, int], int] = {}
    spans = pairwise(accumulate((len(batch.rows) for batch in batches), initial=0))
    for batch, (start, stop) in zip(batches, spans, strict=True):
        renumbered = [numbers.setdefault(pair, len(numbers)) for pair in batch.classes.pairs]
        rows["column"][start:stop] = np.take(renumbered, batch.rows["column"])
    return rows, Classes(numbers)


_DESCRIPTION = "id", "width", "height", "partial", "model", "model_version"


class Result(msgspec.Struct, frozen=True, eq=False, gc=False):
    """One image's answer. `detections` and the arrays raise its `error`, if it has one, so that a
    failure never passes for an empty scene."""

    _batch: ResultBatch
    _index: int

    @property
    def id(self) -> str:
        return self._batch.ids[self._index]

    @property
    def width(self) -> int:
        return int(self._batch.sizes[self._index, 0])

    @property
    def height(self) -> int:
        return int(self._batch.sizes[self._index, 1])

    @property
    def error(self) -> DetectError | None:
        return self._batch.errors.get(self._index)

    @property
    def partial(self) -> bool:
        return self._index in self._batch.partial

    @property
    def model(self) -> str:
        return self._batch.models[self._index][0]

    @property
    def model_version(self) -> str:
        return self._batch.models[self._index][1]

    @property
    def detections(self) -> list[Detection]:
        """Best first."""
        return self._batch._detections[self._rows()]

    @property
    def boxes(self) -> np.ndarray:
        """float32 [n, 4]: x1, y1, x2, y2."""
        return self._batch.boxes[self._rows()].copy()

    @property
    def scores(self) -> np.ndarray:
        return self._batch.scores[self._rows()].copy()

    @property
    def class_ids(self) -> np.ndarray:
        return self._batch.class_ids[self._rows()].copy()

    @property
    def labels(self) -> list[str]:
        return self._batch.labels[self._rows()]

    def to_coco(
        self, image_id: int | str, categories: Mapping[str, int] | None = None
    ) -> list[dict[str, Any]]:
        """Rows of a COCO results file.

        `categories` gives each label's category id, and labels it lacks are left out. Without it
        the ids are the model's own, which need not be a data set's.
        """
        return [
            {
                "image_id": image_id,
                "category_id": found.class_id if categories is None else categories[found.label],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": found.score,
            }
            for found in self.detections
            for x1, y1, x2, y2 in [found.box]
            if categories is None or found.label in categories
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with either `error` or `detections`."""
        return self._batch._dicts(self._index, self._index + 1)[0]

    def draw(self, image: "Source") -> "PIL.Image.Image":
        """An upright copy of the image that this result is for, with its boxes drawn."""
        from ssdserve.drawing.photo import drawn  # only here: a client needs no Pillow

        return drawn(image, self)

    def _rows(self) -> slice:
        batch, index = self._batch, self._index
        if index in batch.errors:
            raise bare(batch.errors[index])
        edges = batch._edges
        return slice(edges[index], edges[index + 1])

    def _value(self) -> tuple[object, ...]:
        outcome = (self.error.code, self.error.message) if self.error else self.detections
        return *attrgetter(*_DESCRIPTION)(self), *outcome

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def __repr__(self) -> str:
        names = ("id", "error") if self.error else ("id", "width", "height", "detections")
        return f"Result({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the rest of its batch."""
        return Result, (self._batch.take([self._index]), 0)
