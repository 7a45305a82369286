"""Runs what follows a graph's heads on values of our choosing, and reads what comes out.

An anchor is given a score of its own, and is known again by that score in the outputs. So it does
not matter in what order the graph decodes, sorts, picks and suppresses.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ssdserve.errors import SetupError
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.graph import Session, floats
from ssdserve.models.importers.heads.tail import Numbering, Tables, Tail

SURE = 20.0  # a logit whose sigmoid is 1
_COMPANY = 0.99123  # a score that no experiment uses


class Postprocessing:
    """The graph from its heads' maps on; also without its clamps, which would hide the anchors."""

    def __init__(self, tail: Tail) -> None:
        self.maps = Numbering({name: tail.shapes[name] for name in tail.maps})
        inputs = [floats(name, tail.shapes[name]) for name in tail.maps]
        reached = {name for n in structure.downstream(tail.model, *tail.maps) for name in n.output}
        selected = structure.selected(tail.model)
        # An output that the picture reaches by another way than the maps is no head's.
        whole = graph.cut(tail.model, inputs, tail.outputs)
        other = {
            o for n in structure.downstream(whole, tail.model.graph.input[0].name) for o in n.output
        }
        outputs = [name for name in tail.outputs if name in reached - other]
        outputs = [name for name in outputs if name in selected] or outputs
        self.selects = bool(selected.intersection(outputs))
        self.places = [tail.outputs.index(name) for name in outputs]  # among the file's outputs
        self.model = graph.cut(tail.model, inputs, outputs)
        self.max_log_size: float | None = None
        if outputs:
            self.run, self.run_unclamped = Session(self.model), Session(self._unclamped(tail))

    def _unclamped(self, tail: Tail) -> onnx.ModelProto:
        model = graph.cut(
            self.model, self.model.graph.input, (v.name for v in self.model.graph.output)
        )
        exponents = {node.input[0] for node in model.graph.node if node.op_type == "Exp"}
        for node in model.graph.node:
            bounds = [tail.constants[name] for name in node.input if name in tail.constants]
            bounds += [np.array(each.f) for each in node.attribute]
            clamps = node.op_type in ("Clip", "Min", "Max") and bounds
            if clamps and all(each.dtype.kind == "f" for each in bounds):
                if node.output[0] in exponents:
                    self.max_log_size = float(f"{max(map(np.max, bounds)):.7g}")
                value = next(name for name in node.input if name not in tail.constants)
                node.CopyFrom(helper.make_node("Identity", [value], node.output))
        return model


@dataclass(frozen=True)
class Scoring:
    """A guess at how logits become the scores in the outputs."""

    activation: str  # "none": the outputs have the logits
    objectness: str = "none"
    background: int = 0  # the column that takes the rest of a softmax

    def logits(self, scores: np.ndarray) -> np.ndarray:
        scores = scores**2 if self.objectness == "geometric_mean" else scores
        return scores if self.activation == "none" else np.log(scores / (1 - scores))


class Probe:
    def __init__(self, after: Postprocessing, tables: Tables, scoring: Scoring) -> None:
        self.after, self.tables, self.scoring = after, tables, scoring
        self.anchors, self.columns = tables.scores.shape
        self._widths: list[int] = []
        self.blank = np.zeros(after.maps.size, np.float32)  # nothing scores
        self.blank[tables.scores] = -SURE
        self.blank[tables.objectness] = SURE
        if scoring.activation == "softmax":
            self.blank[tables.scores[:, scoring.background]] = 0

    def __call__(
        self,
        rows: Any,
        columns: Any,
        scores: Any,
        boxes: Any,
        changes: tuple[Any, Any] = ([], 0),
        clamped: bool = False,
    ) -> np.ndarray:
        """The outputs as a table, when these anchors have these scores and these box numbers.

        `changes` are any other values to set, and their numbers.
        """
        values = self.blank.copy()
        values[changes[0]] = changes[1]
        values[self.tables.boxes[rows]] = boxes
        if self.scoring.activation == "softmax" and np.any(columns == self.scoring.background):
            values[self.tables.scores[rows, columns - 1]] = 0
        values[self.tables.scores[rows, columns]] = self.scoring.logits(np.asarray(scores))
        run = self.after.run if clamped else self.after.run_unclamped
        with suppress(SetupError):
            return self.table(run(*self.after.maps.split(values)))
        # Some graphs fail on no boxes, and paddle2onnx's on exactly one, so it gets company.
        other = int(np.isin(0, rows)) * (self.anchors - 1)
        values[self.tables.boxes[other]] = 1
        values[self.tables.scores[other, np.max(columns)]] = self.scoring.logits(np.array(_COMPANY))
        with suppress(SetupError):
            table = self.table(run(*self.after.maps.split(values)))
            return table[(np.abs(table - _COMPANY) > 1e-5).all(axis=1)]
        return np.zeros((0, sum(self._widths)))

    def table(self, outputs: list[np.ndarray]) -> np.ndarray:
        """The outputs that have a row a box, side by side."""
        parts = [np.zeros((self.anchors, 0))]
        if not self.after.selects:
            for value in (each for each in outputs if self.anchors in each.shape):
                rows = np.moveaxis(value, value.shape.index(self.anchors), 0)
                parts.append(rows.reshape(self.anchors, -1))
            return np.hstack(parts)
        if not self._widths:
            counts = [
                v.size // v.shape[-1] for v in outputs if v.ndim > 1 and v.shape[-1] >= 4 and v.size
            ]
            lists = [v.size // v.shape[-1] for v in outputs if v.ndim > 1 and 4 <= v.shape[-1] <= 7]
            if not (count := max(lists or counts, default=0)):
                return np.zeros((0, 0))
            self._widths = [0 if value.size % count else value.size // count for value in outputs]
        parts = [v.reshape(-1, n) for v, n in zip(outputs, self._widths, strict=True) if n]
        count = len(max(parts, key=lambda part: part.shape[1]))
        # A count of the detections looks like a column while there is only one of them.
        return np.hstack([p if len(p) == count else np.zeros((count, p.shape[1])) for p in parts])
