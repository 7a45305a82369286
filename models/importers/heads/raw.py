"""Reads outputs that are the heads themselves: joined or by level, flat, activated or not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from math import gcd
from typing import Any

import msgspec
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers import structure
from ssdserve.models.importers.heads.tail import Reading, Tables, Tail
from ssdserve.models.importers.heads.tracing import ROOT, SOFTMAX, Trace, is_on_maps
from ssdserve.models.importers.source import Heads
from ssdserve.schema.model_spec import MAX_KEYPOINTS, HeadSpec

BINS = 8, 11, 16, 17  # of the published detectors that give distances as distributions
FACE_KEYPOINTS = 5  # an output of twice this many columns is taken as keypoints unasked
_SCORE_NAME = re.compile("score|conf|cls|class|logit|prob", re.IGNORECASE)


@dataclass(frozen=True)
class Hints:
    """What the file or the user has stated."""

    boxes: str | None
    scores: str | None
    anchors: int | None  # how many
    keypoints: int | None


@dataclass(frozen=True, eq=False)
class _Piece:
    """Some columns of an output, as places in the Trace, with no row across two cells."""

    output: str
    at: np.ndarray
    steps: int  # the activations that they have passed through
    grids: frozenset[tuple[int, int]]

    @property
    def cells(self) -> int:
        return sum(width * height for width, height in self.grids)


def read_raw(tail: Tail, hints: Hints) -> Reading | None:
    selected = structure.selected(tail.model)
    computed = [name for name in tail.outputs if name in tail.makers and name not in selected]
    on_maps = [name for name in computed if is_on_maps(tail, name)]
    stated = [name for name in (hints.boxes, hints.scores) if name]
    attempts = [on_maps] if set(stated) <= set(on_maps) else []
    for outputs in filter(None, [*attempts, stated if len(stated) == 2 else computed]):
        # A softmax that is not over the score columns has to stay in the network.
        for through_softmax in (True, False):
            trace = Trace(tail, outputs, through_softmax)
            if reading := _read(trace, hints):
                return reading
    return None


def _read(trace: Trace, hints: Hints) -> Reading | None:
    levels: dict[frozenset, list[_Piece]] = {}
    for output in trace.outputs.names:
        for piece in _pieces(trace, output, hints):
            levels.setdefault(piece.grids, []).append(piece)
    groups = sorted(levels.values(), key=lambda pieces: -pieces[0].cells)
    groups = [pieces for pieces in groups if len(pieces) > 1]
    found = [_assign(trace, pieces, hints, whole=len(groups) == 1) for pieces in groups]
    usable = [each for each in found if each]
    if len(usable) < len(found) or len({each.widths for each in usable}) != 1:
        return None
    at = Tables.joined(usable)
    steps = np.unique(trace.steps[at.scores])
    if len(steps) > 1 or (steps[0] & SOFTMAX and not trace.is_softmax(at.scores)):
        return None
    tables = Tables(*(trace.numbers[part] for part in at.parts))
    head: dict[str, Any] = {"bins": at.boxes.shape[1] // 4, "keypoints": at.widths[3] // 2}
    if steps[0]:
        head["activation"] = "softmax" if steps[0] & SOFTMAX else "sigmoid"
    if (partners := trace.partners[at.scores]).min() >= 0:
        tables = _with_inner_objectness(trace, tables, partners)
        head["objectness"] = "geometric_mean" if steps[0] & ROOT else "product"
    used = {
        trace.outputs.names[i] for part in at.parts for i in trace.outputs.tensors(part[:, :1]).flat
    }
    unused = [name for name in trace.tail.outputs if name in trace.tail.makers and name not in used]

    def answer(outputs: list[np.ndarray], spec: HeadSpec) -> Heads:
        values = trace.values_of(outputs)
        boxes, scores, objectness, keypoints = (values[part] for part in at.parts)
        if trace.steps[at.objectness].any():
            objectness = objectness.clip(1e-30, 1 - 1e-7)
            objectness = np.log(objectness) - np.log1p(-objectness)
        as_in_file = msgspec.structs.replace(
            spec,
            activation="none" if steps[0] else spec.activation,
            objectness=spec.objectness if at.widths[2] else "none",
        )
        return Heads(np.hstack([boxes, objectness, keypoints]), scores, as_in_file)

    notes = (f"Outputs that are left out: {', '.join(unused)}.",) if unused else ()
    by_level = len(groups) > 1
    return Reading(
        trace.origins, tables, answer, head, trace.on_maps, by_level=by_level, notes=notes
    )


def _pieces(trace: Trace, output: str, hints: Hints) -> Iterator[_Piece]:
    at = _as_rows(trace, trace.outputs.numbers(output).squeeze(), hints.anchors)
    grids: frozenset = frozenset()
    if trace.on_maps:
        maps = np.unique(trace.origins.tensors(trace.numbers[at[:, 0]]))
        grids = frozenset(trace.origins.shapes[index][2:] for index in maps)
    kinds = trace.origins.tensors(trace.numbers[at[0]]) * 8 + trace.steps[at[0]]
    whole = output in (hints.boxes, hints.scores) or not trace.on_maps
    for part in np.split(at, [] if whole else np.flatnonzero(np.diff(kinds)) + 1, axis=1):
        yield _Piece(output, part, int(trace.steps[part[0, 0]]), grids)


def _as_rows(trace: Trace, at: np.ndarray, anchors: int | None) -> np.ndarray:
    """Columns may come last or first. A flat output is one column."""
    for table in (at, np.moveaxis(at, 0, -1)) if at.ndim > 1 else ():
        rows = table.reshape(-1, table.shape[-1])
        if trace.on_maps:
            places = trace.origins.places(trace.numbers[rows[[0, -1]]])
            if (places == places[:, :1]).all():
                return rows
        elif len(rows) == anchors or (anchors not in at.shape and len(rows) >= rows.shape[1]):
            return rows
    single_cell = trace.on_maps and (trace.origins.places(trace.numbers[at])[..., 2:] == 1).all()
    return at.reshape(1, -1) if single_cell else at.reshape(-1, 1)


def _assign(trace: Trace, pieces: list[_Piece], hints: Hints, whole: bool) -> Tables | None:
    """Tells the boxes and scores of one level, or of all if `whole`, from its other outputs."""
    readings = []
    for boxes, scores in permutations(pieces, 2):
        stated = hints.boxes in (None, boxes.output) and hints.scores in (None, scores.output)
        rows = _count_rows(boxes, scores, hints, whole)
        if stated and rows and not boxes.steps and not scores.at.size % rows:
            width, columns = boxes.at.size // rows, scores.at.size // rows
            likelihood = (
                bool(scores.steps),
                bool(_SCORE_NAME.search(scores.output)) and not _SCORE_NAME.search(boxes.output),
                width == 4 or width / 4 in BINS,
                columns not in (1, 2 * FACE_KEYPOINTS),
                bool(scores.steps) and pieces.index(scores),  # objectness comes ahead of classes
            )
            readings.append(
                (likelihood, _lean(trace, scores) - _lean(trace, boxes), boxes, scores, rows)
            )
    if not readings:
        return None
    readings.sort(key=lambda each: each[:2])
    likelihood, lean, boxes, scores, rows = readings[-1]
    if len(readings) > 1 and readings[-2][0] == likelihood and lean - readings[-2][1] < 1:
        raise SetupError(
            f"cannot tell which of {boxes.output} and {scores.output} holds the scores: name them "
            "`boxes` and `scores`, or end the scores with their softmax or sigmoid"
        )
    table = boxes.at.reshape(rows, -1)
    anchor_free = not hints.anchors and rows == boxes.cells
    coded = table.shape[1] if anchor_free and table.shape[1] / 4 in BINS else 4
    others = [
        piece.at.reshape(rows, -1)
        for piece in pieces
        if piece not in (boxes, scores) and not piece.at.size % rows
    ]
    others = [
        each for each in others if trace.numbers[each[0, 0]] != trace.numbers[scores.at[0, 0]]
    ]
    objectness = [each for each in others if each.shape[1] == 1 and anchor_free]
    keypoints = table[:, coded:]
    wanted = FACE_KEYPOINTS if hints.keypoints is None else hints.keypoints
    if not keypoints.size:
        keypoints = next((each for each in others if each.shape[1] == 2 * wanted), keypoints)
    if hints.keypoints is not None:
        if keypoints.shape[1] < 2 * wanted:
            raise SetupError(f"no output has the {2 * wanted} columns of {wanted} keypoints")
        keypoints = keypoints[:, : 2 * wanted]
    if keypoints.shape[1] % 2 or keypoints.shape[1] > 2 * MAX_KEYPOINTS:
        return None
    return Tables(
        table[:, :coded], scores.at.reshape(rows, -1), (*objectness, table[:, :0])[0], keypoints
    )


def _count_rows(boxes: _Piece, scores: _Piece, hints: Hints, whole: bool) -> int:
    """How many anchors there are if these are the boxes and scores; 0 if they cannot be."""
    (count, width), size = boxes.at.shape, boxes.at.size
    if width == 1:
        rows = len(scores.at) if scores.at.shape[1] > 1 else size // 4
        stated = hints.anchors if whole and hints.boxes else None
        rows = stated or rows
    elif count == boxes.cells and not width % 4 and (hints.anchors or width // 4 not in BINS):
        rows = count * gcd(width // 4, scores.at.size // count)  # a cell's anchors side by side
    else:
        rows = count
    fits = rows and not size % rows and size // rows >= 4 and rows >= boxes.cells
    return rows if fits else 0


def _lean(trace: Trace, piece: _Piece) -> float:
    """Offsets lie around 0, and logits lean towards the background: the logarithm of how far."""
    return float(np.log(np.abs(trace.sample[piece.at].mean(axis=0)).mean() + 1e-9))


def _with_inner_objectness(trace: Trace, tables: Tables, partners: np.ndarray) -> Tables:
    """Each score is the product of two values, and a row shares one of them."""
    own = trace.origins.tensors(tables.scores)
    narrow = np.array([shape[1] for shape in trace.origins.shapes])
    swap = narrow[own] < narrow[trace.origins.tensors(partners)]
    scores, shared = (
        np.where(swap, partners, tables.scores),
        np.where(swap, tables.scores, partners),
    )
    return replace(tables, scores=scores, objectness=shared[:, :1])
