"""Reads graphs that decode their boxes, and perhaps suppress them, by experiment.

Each guess at the heads is tried on one anchor. The guess that holds gives every anchor, and is then
proved on random values against the graph as it is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import msgspec
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers import graph
from ssdserve.models.importers.anchors import SWAP_AXES, centre_form
from ssdserve.models.importers.heads.guesses import guess_tables
from ssdserve.models.importers.heads.keypoints import Keypoints, Trial, find_keypoints
from ssdserve.models.importers.heads.nms_options import read_nms
from ssdserve.models.importers.heads.probe import Postprocessing, Probe, Scoring
from ssdserve.models.importers.heads.raw import FACE_KEYPOINTS
from ssdserve.models.importers.heads.tail import Reading, Tables, Tail
from ssdserve.models.importers.source import Found, Heads
from ssdserve.models.multibox.boxes import decode
from ssdserve.schema.model_spec import Defaults, HeadSpec

_SCORE = 0.87654  # unlike any other number in the outputs
_CLOSE = 1e-5
_UNIT = 1.0, 1.0, 1.0, 1.0  # as variances
# How far a decoder may be from ours, as a share of the box. A quantised one has rounded constants.
_SLACK, _QUANTISED_SLACK = 1e-3, 0.03
_MOST_BOXES = 1000  # that a request can have
_AT_A_TIME = 8000  # anchors, whose scores are then 4 times _CLOSE apart
_AT_A_TIME_THROUGH_NMS = 600


@dataclass(frozen=True)
class _DecodedOutputs:
    """What the columns of a Probe's table hold."""

    column: int  # the score column that is probed
    score: int  # where its score comes out
    listed: bool  # every class's score comes out there, beside a label
    label: int | None = None
    label_shift: int = 0  # from a label to its score column
    objectness: int | None = None
    boxes: tuple[int, ...] = ()  # x first
    centred: bool = False  # centre and size, not corners
    scale: tuple[float, float] = 1, 1

    def corners(self, table: np.ndarray) -> np.ndarray:
        boxes = table[:, self.boxes] / np.tile(self.scale, 2)
        first, second = boxes[:, :2], boxes[:, 2:]
        return np.hstack([first - second / 2, first + second / 2]) if self.centred else boxes


def read_decoded(
    tail: Tail, sizes: list[tuple[int, int]], keypoints: int | None, quantised: bool
) -> Reading | None:
    """Boxes that come out in pixels are in those of one of `sizes`."""
    if not tail.maps or not (after := Postprocessing(tail)).places:
        return None
    guesses = guess_tables(after.maps, keypoints)
    trials = [(tables, scoring) for tables in guesses for scoring in _scorings(tables)]
    # Any head that comes out unchanged, such as a mask's coefficients, would pass for logits.
    trials.sort(key=lambda trial: trial[1].activation == "none")
    for (tables, scoring), size in product(trials, sizes):
        if reading := _Experiment(Probe(after, tables, scoring), size, quantised).run(keypoints):
            return reading
    return None


def _scorings(tables: Tables) -> Iterator[Scoring]:
    if tables.objectness.size:
        yield from (Scoring("sigmoid", each) for each in ("product", "geometric_mean"))
        return
    yield Scoring("sigmoid")
    if (last := tables.scores.shape[1] - 1) > 0:
        yield from (Scoring("softmax", background=each) for each in (0, last))
    yield Scoring("none")


class _Experiment:
    def __init__(self, probe: Probe, size: tuple[int, int], quantised: bool) -> None:
        self.probe, self.size, self.quantised = probe, size, quantised
        self.slack = _QUANTISED_SLACK if quantised else _SLACK
        self.random = np.random.default_rng(0)
        self.places = probe.after.maps.places(probe.tables.boxes[:, 0])
        centres = (self.places[:, :2] + 0.5) / self.places[:, 2:]
        finest = (self.places[:, 2:] == self.places[0, 2:]).all(axis=1)
        # Off the diagonal, so that x and y cannot be taken for each other.
        self.row = int(np.abs(centres - (0.75, 0.25)).sum(axis=1)[finest].argmin())
        self.centre = centres[self.row]
        self.bins = probe.tables.boxes.shape[1] // 4

    def run(self, keypoints: int | None) -> Reading | None:
        if not (scored := self._find_scores()):
            return None
        for outputs, head in self._find_decoders(scored):
            anchors = self._find_anchors(outputs, head)
            if anchors is not None and (proved := self._prove(outputs, head, anchors)):
                points = self._keypoints(outputs, proved, anchors, keypoints or FACE_KEYPOINTS)
                if keypoints and not points:
                    raise SetupError(f"none of its heads holds {keypoints} keypoints")
                return self._reading(outputs, proved, anchors, points)
        return None

    def _one(self, column: int, boxes: Any = 1, changes: Any = ([], 0)) -> np.ndarray | None:
        """The row that one anchor comes out as, if it does."""
        table = self.probe(self.row, column, _SCORE, boxes, changes)
        rows = table[(np.abs(table - _SCORE) < _CLOSE).any(axis=1)]
        return rows[0] if len(rows) else None

    def _find_scores(self) -> _DecodedOutputs | None:
        probe = self.probe
        column = 0 if probe.scoring.background or probe.columns == 1 else 1
        table = probe(self.row, column, _SCORE, 1)
        if not len(hits := np.argwhere(np.abs(table - _SCORE) < _CLOSE)):
            return None
        row, score = table[hits[0, 0]], int(hits[0, 1])
        if (table[:, score] > 0.1).sum() > 1:
            return None
        outputs = _DecodedOutputs(column, score, listed=probe.after.selects)
        for other in {0, min(2, probe.columns - 1), min(1, probe.columns - 1)} - {column}:
            if (moved := self._one(other)) is not None and abs(moved[score] - _SCORE) < _CLOSE:
                if not len(labels := np.flatnonzero(moved - row == other - column)):
                    return None
                label = int(labels[0])
                outputs = replace(
                    outputs, listed=True, label=label, label_shift=column - int(row[label])
                )
        if probe.tables.objectness.size:
            table = probe(self.row, column, _SCORE, 1, (probe.tables.objectness[self.row], 2))
            share = 1 / (1 + np.exp(-2))
            joined = _SCORE * share ** (1 if probe.scoring.objectness == "product" else 0.5)
            if not (np.abs(table[:, score] - joined) < _CLOSE).any():
                if not len(apart := np.argwhere(np.abs(table - share) < _CLOSE)):
                    return None
                outputs = replace(outputs, objectness=int(apart[0, 1]))
        return outputs

    def _find_decoders(self, scored: _DecodedOutputs) -> Iterator[tuple[_DecodedOutputs, HeadSpec]]:
        """The ways to read the boxes in which one anchor's behave as one of our codings."""
        trials = [np.zeros(4 * self.bins), np.ones(4 * self.bins)]
        trials += list(self.random.uniform(0.3, 1.5, (2, 4 * self.bins)))
        answers = [self._one(scored.column, trial) for trial in trials]
        if any(answer is None for answer in answers[1:]):
            return
        rows = np.array([answers[1] if answer is None else answer for answer in answers])
        changing = np.flatnonzero(rows[2] != rows[3])
        for start, swapped, centred in product(
            range(0, len(changing) - 3, 4), (False, True), (False, True)
        ):
            columns = changing[start : start + 4][SWAP_AXES if swapped else slice(None)]
            scale = self.size if np.abs(rows[1, columns]).max() > 3 else (1, 1)
            outputs = replace(scored, boxes=tuple(columns), centred=centred, scale=scale)
            corners = outputs.corners(rows)
            for head in self._codings(corners):
                anchor = self._anchors(head, corners[[_neutral(head)]], [self.row])
                expected = decode(head, np.repeat(anchor, 2, axis=0), np.array(trials[2:]))
                cells_away = (np.abs(anchor[0, :2] - self.centre) * self.places[0, 2:]).max()
                if cells_away < 1.1 and self._is_near(corners[2:], expected):
                    yield outputs, head

    def _is_near(self, found: np.ndarray, expected: np.ndarray) -> bool:
        sides = np.tile(expected[:, 2:] - expected[:, :2], 2)
        return bool((np.abs(found - expected) <= self.slack * sides + 1e-6).all())

    def _codings(self, corners: np.ndarray) -> Iterator[HeadSpec]:
        """`corners` are from box numbers that are all 0, and all 1."""
        yield HeadSpec("none", "distances", variances=_UNIT, bins=self.bins)
        anchor, moved = centre_form(corners[:2])
        if self.bins == 1 and min(*anchor[2:], *moved[2:]) > 0:
            yield HeadSpec("none", "bounded", variances=_UNIT)
            steps = *(moved[:2] - anchor[:2]) / anchor[2:], *np.log(moved[2:] / anchor[2:])
            variances: Any = tuple(float(f"{step:.4g}") for step in steps)
            if min(variances) > 0:
                cap = self.probe.after.max_log_size
                yield HeadSpec("none", variances=variances, max_log_size=cap)
                yield HeadSpec("none", order="yx", variances=variances, max_log_size=cap)

    def _anchors(self, head: HeadSpec, corners: np.ndarray, rows: Any) -> np.ndarray:
        """From the boxes that these rows have when their numbers are all `_neutral(head)`."""
        anchors = centre_form(corners)
        if head.coding == "distances":
            anchors[:, 2:] /= head.bins - 1 or 2
        return np.hstack([anchors, 1 / self.places[rows, 2:]])[:, : head.anchor_columns]

    def _many(
        self, outputs: _DecodedOutputs, rows: np.ndarray, boxes: Any, **more: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which of these rows come out, and as what."""
        low, step = 0.65, 0.32 / len(rows)
        table = self.probe(rows, outputs.column, low + step * np.arange(len(rows)), boxes, **more)
        table = table[table[:, outputs.score] > low - _CLOSE]
        which = np.rint((table[:, outputs.score] - low) / step).astype(int)
        return which.clip(0, len(rows) - 1), table

    def _find_anchors(self, outputs: _DecodedOutputs, head: HeadSpec) -> np.ndarray | None:
        corners = np.full((self.probe.anchors, 4), np.nan)
        count = _AT_A_TIME_THROUGH_NMS if self.probe.after.selects else _AT_A_TIME
        while len(missing := np.flatnonzero(np.isnan(corners[:, 0]))):
            rows = self.random.permutation(missing)[:count]
            which, table = self._many(outputs, rows, _neutral(head))
            if not (len(table) and np.isfinite(table).all()):
                return None
            corners[rows[which]] = outputs.corners(table)
        return self._anchors(head, corners, slice(None))

    def _prove(
        self, outputs: _DecodedOutputs, head: HeadSpec, anchors: np.ndarray
    ) -> HeadSpec | None:
        """With its clamps, and with noise in every map that the guess has no use for."""
        tables = self.probe.tables
        unused = np.ones(len(self.probe.blank), bool)
        unused[tables.scores] = unused[tables.objectness] = False
        rows = self.random.permutation(len(anchors))[:_AT_A_TIME_THROUGH_NMS]
        boxes = self.random.uniform(0.1, 1, (len(rows), 4 * self.bins)) / np.repeat(
            head.variances, self.bins
        )
        noise = unused, self.random.normal(size=unused.sum())
        which, table = self._many(outputs, rows, boxes, changes=noise, clamped=True)
        found, expected = outputs.corners(table), decode(head, anchors[rows], boxes)[which]
        if len(found) and self._is_near(found, expected):
            return head
        # Some clip to the last pixel's near edge.
        if len(found) and np.allclose(found, expected.clip(0, 1), atol=1.01 / min(self.size)):
            return msgspec.structs.replace(head, clip_before_nms=True)
        return None

    def _unrounded(self, head: HeadSpec, anchors: np.ndarray) -> np.ndarray | None:
        """A quantiser rounds the decoder's table of cells, but training used the cells as such.

        In 8 bits that moves YOLO11n's boxes by up to 5 pixels, and costs it 4 points of mAP.
        """
        if not (self.quantised and head.coding == "distances"):
            return None
        strides = 2 ** np.log2(anchors[:, 2:] * self.size).round()
        offsets = anchors[:, :2] / anchors[:, 2:] - self.places[:, :2]  # in cells
        offset = round(2 * np.median(offsets)) / 2
        exact = np.hstack([(self.places[:, :2] + offset) * strides, strides]) / (self.size * 2)
        close = np.allclose(offsets, offset, atol=0.45) and np.allclose(
            anchors[:, 2:], exact[:, 2:], rtol=0.15
        )
        return exact if close and not np.allclose(anchors, exact, atol=1e-5) else None

    def _keypoints(
        self, outputs: _DecodedOutputs, head: HeadSpec, anchors: np.ndarray, expected: int
    ) -> Keypoints | None:
        slack = 1 / self.places[self.row, 2:].min() if self.quantised else 1e-4
        trial = Trial(self.row, anchors[self.row], partial(self._one, outputs.column, 1), slack)
        return find_keypoints(self.probe.tables.keypoints, trial, head, self.size, expected)

    def _defaults(self, outputs: _DecodedOutputs, head: HeadSpec, reported: list[int]) -> Defaults:
        low, high = 0.0, 0.65
        for _ in range(14):
            table = self.probe(self.row, outputs.column, middle := (low + high) / 2, 1)
            passes = (np.abs(table[:, outputs.score] - middle) < _CLOSE).any()
            low, high = (low, middle) if passes else (middle, high)
        # So many small boxes, of every class, that only the graph's own cap holds them back.
        rows = self.random.permutation(self.probe.anchors)[:_AT_A_TIME]
        table = self.probe(rows, np.resize(reported, len(rows)), 0.9, _sized(head, -1))
        most = min(int((table[:, outputs.score] > 0.8).sum()), _MOST_BOXES)
        found = Defaults(min_score=round(high, 3), max_detections=most, iou_threshold=1)
        model = self.probe.after.model
        if not any(node.op_type == "NonMaxSuppression" for node in graph.all_nodes(model.graph)):
            return found
        options = read_nms(model)
        # A graph that picks the best of each class has a TopK for each.
        top_k = options.top_ks[0] if len(options.top_ks) == len(reported) else 0
        nms = self._nms_mode(outputs, head, reported[:2]) if len(reported) > 1 else "per_class"
        return msgspec.structs.replace(
            found, iou_threshold=options.iou_threshold, nms=nms, nms_topk=top_k
        )

    def _nms_mode(self, outputs: _DecodedOutputs, head: HeadSpec, columns: list[int]) -> str:
        """Two classes in one anchor, and then in two neighbours that are all but the same box."""
        step = int((self.places == self.places[self.row]).all(axis=1).sum())
        for mode, second in (("per_class", self.row), ("best_class", self.row - step)):
            table = self.probe([self.row, second], np.array(columns), [0.9, 0.89], _sized(head, 1))
            if (table[:, outputs.score] > 0.4).sum() > 1:
                return mode
        return "agnostic"

    def _reading(
        self,
        outputs: _DecodedOutputs,
        head: HeadSpec,
        anchors: np.ndarray,
        points: Keypoints | None,
    ) -> Reading:
        probe, tables, scoring = self.probe, self.probe.tables, self.probe.scoring
        ends = {0, probe.columns - 1} - {outputs.column}
        unreported = tuple(column for column in ends if self._one(column) is None)
        reported = [column for column in range(probe.columns) if column not in unreported]
        left_out = len(probe.blank) > sum(part.size for part in tables.parts[: 4 if points else 3])
        points = points or Keypoints(tables.keypoints[:, :0])
        tables = replace(tables, keypoints=points.numbers)
        head = msgspec.structs.replace(
            head, objectness=scoring.objectness, keypoints=tables.widths[3] // 2
        )

        def answer(values: list[np.ndarray], spec: HeadSpec) -> Found | Heads:
            table = probe.table([values[place] for place in probe.after.places])
            corners, scores = outputs.corners(table), np.zeros((len(table), probe.columns))
            if outputs.listed:
                labels = np.full(len(table), outputs.column)
                if outputs.label is not None:
                    labels = table[:, outputs.label].astype(int) + outputs.label_shift
                if probe.after.selects:
                    real = table[:, outputs.score] > 0
                    best, places = table[real, outputs.score], points.decoded(table[real])
                    return Found(corners[real], best, labels[real], places)
                scores[np.arange(len(table)), labels] = table[:, outputs.score]
            else:
                scores[:, reported] = table[:, np.add(reported, outputs.score - outputs.column)]
            if outputs.objectness is not None:
                scores *= table[:, [outputs.objectness]]
            activation = spec.activation if scoring.activation == "none" else "none"
            if (places := points.decoded(table)) is None:
                return Heads(corners, scores, HeadSpec(activation, "corners"))
            steps = (places - anchors[:, None, :2]) / anchors[:, None, 2:4]
            as_steps = HeadSpec(activation, "corners", variances=_UNIT, keypoints=head.keypoints)
            return Heads(np.hstack([corners, steps.reshape(len(table), -1)]), scores, as_steps)

        found = msgspec.structs.asdict(head) | {"activation": scoring.activation}
        if scoring.activation == "none":
            del found["activation"]
        what = (
            "Anchors, box decoding and NMS options"
            if probe.after.selects
            else "Anchors and box decoding"
        )
        exact = self._unrounded(head, anchors)
        return Reading(
            probe.after.maps,
            tables,
            answer,
            found,
            decoded=True,
            anchors=anchors if exact is None else exact,
            rounded_anchors=None if exact is None else anchors,
            defaults=self._defaults(outputs, head, reported) if probe.after.selects else None,
            keypoint_line=points.line,
            unreported=unreported if unreported or probe.after.selects else None,
            notes=(
                f"{what} are recovered from the graph.",
                *["Its quantiser rounded the anchors; the bundle has them exact."]
                * (exact is not None),
                *["Its other heads are left out: the bundle gives boxes."] * left_out,
            ),
        )


def _neutral(head: HeadSpec) -> int:
    """The box numbers at which a box shows its anchor. Distances of 0 would show no size."""
    return int(head.coding == "distances")


def _sized(head: HeadSpec, sign: int) -> np.ndarray:
    """The box numbers of a box many times larger than its anchor, or with -1, smaller."""
    if head.coding != "distances":
        return np.array([0, 0, 2.5, 2.5]) * sign / head.variances
    return np.tile(np.arange(head.bins) * 2.0 * sign if head.bins > 1 else 12.0**sign, 4)
