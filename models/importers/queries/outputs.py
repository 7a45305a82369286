"""Finds a transformer's boxes and logits among its last tensors, by their values.

The graph runs once. Its outputs, side by side, are a table with a row a query or a row a
detection. The right two tensors are those that explain the table's columns exactly, so it does not
matter how the exporter spelt the decoding, or whether there is any.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from ssdserve.models.importers import structure
from ssdserve.models.importers.heads.tail import Numbering, Reading, Tables, Tail
from ssdserve.models.importers.source import Found, Heads
from ssdserve.models.multibox.boxes import activate, corners_of
from ssdserve.options import MOST_DETECTIONS, NmsMode
from ssdserve.schema.model_spec import NO_NMS, Defaults, HeadSpec

_CLOSE = 1e-5
_BOX_NAME = re.compile("box|dets", re.IGNORECASE)


@dataclass(frozen=True)
class _Boxes:
    """The tensor of cx, cy, w, h, and the four columns of the table that come from it."""

    tensor: str
    first: int
    as_corners: bool
    scale: np.ndarray
    queries: np.ndarray  # bool [rows, queries]: which queries have each row's box

    def corners(self, table: np.ndarray) -> np.ndarray:
        boxes = table[:, self.first : self.first + 4] / self.scale
        return boxes if self.as_corners else corners_of(boxes)


@dataclass(frozen=True)
class _ScoreOutput:
    """The tensor of logits, and the columns of the table that come from it."""

    tensor: str
    activation: str  # that the graph applies
    error: float  # the largest difference between the table and what the tensor gives
    first: int
    count: int = 1
    label: int | None = None  # the column of each row's class, if the rows are detections
    nms: NmsMode | None = None  # which says whether a query gives one detection or several


def read_queries(tail: Tail, sizes: list[tuple[int, int]]) -> Reading | None:
    """Boxes that come out in pixels are in those of one of `sizes`."""
    names = _last_tensors(tail)
    values = dict(zip([*names, *tail.outputs], tail.run([*names, *tail.outputs]), strict=True))
    tensors = {
        name: values[name].reshape(-1, tail.shapes[name][-1])
        for name in names
        if values[name].dtype == np.float32
    }
    for places in _groups(tail):
        table = _table([values[name] for name in tail.outputs], places)
        for boxes in _find_boxes(table, tensors, sizes):
            if scores := _find_scores(table, tensors, boxes):
                return _reading(tail, places, boxes, scores, len(table))
    return None


def _last_tensors(tail: Tail) -> list[str]:
    """The matrices that no layer with weights reads, in running order."""
    nodes, computed = tail.model.graph.node, structure.computed(tail.model)
    layers = [
        node.input[0]
        for node in nodes
        if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in tail.constants
    ]
    inner = {name for node in structure.upstream(tail.makers, *layers) for name in node.output}
    shapes = {name: tail.shapes.get(name, ()) for node in nodes for name in node.output}
    return [
        name
        for name, shape in shapes.items()
        if name in computed and name not in inner and sum(side > 1 for side in shape[:-1]) == 1
    ]


def _groups(tail: Tail) -> list[list[int]]:
    """The places of the outputs that have the same number of rows, those named as boxes first."""
    groups: dict[int, list[int]] = {}
    named = sorted(enumerate(tail.outputs), key=lambda each: not _BOX_NAME.search(each[1]))
    for place, name in named:
        if 1 <= len(sides := [side for side in tail.shapes[name] if side != 1]) <= 2 and all(sides):
            groups.setdefault(sides[0], []).append(place)
    return list(groups.values())


def _table(outputs: list[np.ndarray], places: list[int]) -> np.ndarray:
    return np.column_stack([np.squeeze(outputs[place]) for place in places]).astype(np.float64)


def _find_boxes(
    table: np.ndarray, tensors: dict[str, np.ndarray], sizes: list[tuple[int, int]]
) -> Iterator[_Boxes]:
    """Corners are tried first, since any tensor of corners would pass for its own source."""
    scales = dict.fromkeys([(1, 1), *sizes, *(size[::-1] for size in sizes)])
    candidates = {name: value for name, value in tensors.items() if _could_be_boxes(value)}
    for as_corners, first, scale in product((True, False), range(table.shape[1] - 3), scales):
        given = (table[:, first : first + 4] / np.tile(scale, 2)).clip(0, 1)
        errors = {}
        for name, value in candidates.items():
            own = (corners_of(value) if as_corners else value).clip(0, 1)
            if np.abs(given[0] - own).max(axis=1).min() < _CLOSE:  # which turns most guesses away
                errors[name] = np.abs(given[:, None] - own).max(axis=2)
        # The decoder's earlier layers may come close, and the first of equals is the least work.
        for name in sorted(errors, key=lambda name: errors[name].min(axis=1).max())[:1]:
            if (queries := errors[name] < _CLOSE).any(axis=1).all():
                yield _Boxes(name, first, as_corners, np.tile(scale, 2), queries)


def _could_be_boxes(value: np.ndarray) -> bool:
    """Centres and sizes in 0 to 1. Decoders that add distances may overshoot a little."""
    if value.shape[1] != 4 or not ((value > -0.5) & (value < 2)).all():
        return False
    return bool((value[:, 2:] > 0).mean() > 0.9 > (value[:, 2:] > value[:, :2]).all(axis=1).mean())


def _find_scores(
    table: np.ndarray, tensors: dict[str, np.ndarray], boxes: _Boxes
) -> _ScoreOutput | None:
    """Activations are tried first, since their results would pass for logits."""
    count = boxes.queries.shape[1]
    rest = [at for at in range(table.shape[1]) if not boxes.first <= at < boxes.first + 4]
    in_order = len(table) == count and boxes.queries.diagonal().all()
    for activation in ("sigmoid", "softmax", "none"):
        guesses: list[_ScoreOutput] = []
        for name, logits in tensors.items():
            scores = activate(activation, logits.astype(np.float64))
            scores = scores[:, :-1] if activation == "softmax" else scores
            if len(scores) == count and scores.size:
                guess = partial(_ScoreOutput, name, activation)
                guesses += _by_query(table, rest, scores, guess) if in_order else ()
                if activation != "none":
                    guesses += _by_detection(table, rest, scores, guess, boxes)
        if found := [each for each in guesses if each.error < _CLOSE]:
            # Auxiliary outputs come after the real ones.
            return min(found, key=lambda each: (each.first, each.error))
    return None


def _by_query(
    table: np.ndarray, rest: list[int], scores: np.ndarray, guess: Callable[..., _ScoreOutput]
) -> Iterator[_ScoreOutput]:
    """The table may hold all of `scores`, row for row."""
    width = scores.shape[1]
    for first in rest:
        if set(range(first, first + width)) <= set(rest):
            yield guess(np.abs(table[:, first : first + width] - scores).max(), first, width)


def _by_detection(
    table: np.ndarray,
    rest: list[int],
    scores: np.ndarray,
    guess: Callable[..., _ScoreOutput],
    boxes: _Boxes,
) -> Iterator[_ScoreOutput]:
    """Or its rows may have been chosen by score, each with a class and that class's score."""
    labels = [at for at in rest if np.isin(table[:, at], np.arange(scores.shape[1])).all()]
    best = np.sort(scores, axis=None)[-len(table) :]
    for label, first in product(labels, rest):
        errors = np.abs(table[:, [first]] - scores[:, table[:, label].astype(int)].T)
        error = errors.min(axis=1, initial=np.inf, where=boxes.queries).max()
        of_all = len(best) == len(table) and np.abs(np.sort(table[:, first]) - best).max() < _CLOSE
        yield guess(error, first, 1, label, "per_class" if of_all else "best_class")


def _reading(
    tail: Tail, places: list[int], boxes: _Boxes, scores: _ScoreOutput, rows: int
) -> Reading:
    numbering = Numbering({name: tail.shapes[name] for name in (boxes.tensor, scores.tensor)})
    count = boxes.queries.shape[1]
    box_numbers, score_numbers = (numbering.numbers(n).reshape(count, -1) for n in numbering.names)

    def answer(outputs: list[np.ndarray], spec: HeadSpec) -> Found | Heads:
        table = _table(outputs, places)
        corners, given = boxes.corners(table), table[:, scores.first :][:, : scores.count]
        if scores.label is not None:
            return Found(corners, given[:, 0], table[:, scores.label].astype(int))
        given = np.pad(given, [(0, 0), (0, score_numbers.shape[1] - scores.count)])
        activation = spec.activation if scores.activation == "none" else "none"
        return Heads(corners, given, HeadSpec(activation, "corners"))

    head = {"coding": "queries", "order": "xy", "variances": (1.0, 1.0, 1.0, 1.0)}
    if scores.activation != "none":
        head["activation"] = scores.activation
    most = min(rows, MOST_DETECTIONS)
    nms: NmsMode | None = "best_class" if scores.activation == "softmax" else scores.nms
    return Reading(
        numbering,
        Tables(box_numbers, score_numbers, box_numbers[:, :0], box_numbers[:, :0]),
        answer,
        head,
        on_maps=False,
        decoded=True,
        anchors=np.zeros((count, 0)),
        defaults=Defaults(0.0, most, NO_NMS, nms) if nms else None,
    )
