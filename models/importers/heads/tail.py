"""The end of a graph: the feature maps where its heads start, with their values numbered.

A head is then a table of numbers with a row an anchor, whatever the exporter did to get there.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import onnx

from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.graph import Builder, Shape
from ssdserve.models.importers.source import Found, Heads
from ssdserve.schema.model_spec import Defaults, HeadSpec

_BY_CHANNEL = {"Add", "Sub", "Mul", "Div", "BatchNormalization", "Clip", "Relu"}


class Numbering:
    """Numbers the values of some tensors from 0, one tensor after another."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.names, self.shapes = list(shapes), list(shapes.values())
        self.starts = np.cumsum([0, *map(prod, self.shapes)])
        self.size = int(self.starts[-1])

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        parts = np.split(values, self.starts[1:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def numbers(self, name: str) -> np.ndarray:
        index = self.names.index(name)
        return np.arange(*self.starts[index : index + 2]).reshape(self.shapes[index])

    def tensors(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, numbers, side="right") - 1

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """[..., 4]: the column and row of each value's cell, and its map's width and height."""
        tensors = self.tensors(numbers)
        height, width = np.moveaxis(np.array([each[2:] for each in self.shapes])[tensors], -1, 0)
        row, column = np.divmod((numbers - self.starts[tensors]) % (height * width), width)
        return np.stack([column, row, width, height], axis=-1)

    def renamed(self, names: Mapping[str, str]) -> "Numbering":
        pairs = zip(self.names, self.shapes, strict=True)
        return Numbering({names.get(name, name): shape for name, shape in pairs})

    def gather(self, builder: Builder, table: np.ndarray) -> str:
        """Adds a tensor [1, *table.shape] that holds the values with these numbers."""
        tensors = self.tensors(table)
        used = np.unique(tensors)
        sizes = np.diff(self.starts)[used]
        if np.array_equal(table.ravel(), self.numbers(self.names[used[0]]).ravel()):
            shape = np.array([1, *table.shape], np.int64)
            return builder.add("Reshape", self.names[used[0]], shape)
        shifts = np.zeros(len(self.names), np.int64)
        shifts[used] = self.starts[used] - (np.cumsum(sizes) - sizes)
        flat = [builder.add("Reshape", self.names[i], np.array([1, -1], np.int64)) for i in used]
        return builder.add(
            "Gather", builder.add("Concat", *flat, axis=1), table - shifts[tensors], axis=1
        )


@dataclass(frozen=True)
class Tables:
    """Each part of the heads as [anchors, columns]. A part that is missing has no columns."""

    boxes: np.ndarray
    scores: np.ndarray
    objectness: np.ndarray
    keypoints: np.ndarray

    @staticmethod
    def joined(levels: list["Tables"]) -> "Tables":
        return Tables(*map(np.concatenate, zip(*(each.parts for each in levels), strict=True)))

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        return self.boxes, self.scores, self.objectness, self.keypoints

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.shape[1] for part in self.parts)


@dataclass(frozen=True)
class Reading:
    """What the graph itself shows about its heads."""

    numbering: Numbering
    tables: Tables
    # What the file's outputs come to, given the HeadSpec that the bundle ends up with.
    answer: Callable[[list[np.ndarray], HeadSpec], Found | Heads]
    head: Mapping[str, Any]  # fields of HeadSpec
    on_maps: bool = True  # the numbers are of convolutions' outputs, with no arithmetic after
    decoded: bool = False  # the graph has a box decoder, which gave the anchors
    by_level: bool = False  # each level has outputs of its own
    anchors: np.ndarray | None = None
    rounded_anchors: np.ndarray | None = None  # the graph's own, where `anchors` are better
    defaults: Defaults | None = None  # of the NMS in the graph
    keypoint_line: tuple[float, float] = 1, 0  # the gain and shift that keypoints still need
    unreported: tuple[int, ...] | None = None  # score columns that the graph leaves out
    notes: tuple[str, ...] = field(default=())

    @property
    def places(self) -> np.ndarray:
        """Of each anchor: see Numbering.places."""
        return self.numbering.places(self.tables.boxes[:, 0])

    @property
    def levels(self) -> int:
        return len(np.unique(self.places[:, 2:], axis=0))

    @property
    def anchors_a_cell(self) -> float:
        """0 where the cells are not known."""
        return self.on_maps and len(self.tables.boxes) / len(np.unique(self.places, axis=0))


class Tail:
    def __init__(self, model: onnx.ModelProto) -> None:
        """`model` is folded, and its input is of one size."""
        self.model = model
        self.makers = graph.producers(model.graph)
        self.constants = graph.constants(model.graph)
        self.outputs = [value.name for value in model.graph.output]
        self.image = graph.noise_for(model)
        self.shapes = graph.shapes(model, self.image)
        self.maps = self._find_maps()

    def run(self, names: list[str]) -> list[np.ndarray]:
        """The values of these tensors, for a picture of noise."""
        unique = list(dict.fromkeys(names))
        values = graph.Session(graph.cut(self.model, self.model.graph.input, unique))(self.image)
        return [values[unique.index(name)] for name in names]

    def _find_maps(self) -> list[str]:
        """The outputs of the last convolutions, after any scale, bias or clamp of their own."""
        nodes = self.model.graph.node
        layers = [n for n in nodes if n.op_type == "Conv" and not self._is_expectation(n)]
        inner = {
            n.output[0] for n in structure.upstream(self.makers, *(n.input[0] for n in layers))
        }
        readers: dict[str, list[onnx.NodeProto]] = {}
        for node in nodes:
            for name in graph.reads(node):
                readers.setdefault(name, []).append(node)
        maps = []
        for name in (node.output[0] for node in layers if node.output[0] not in inner):
            while name not in self.outputs and len(after := readers[name]) == 1:
                others = [
                    self.constants.get(each) for each in after[0].input if each not in ("", name)
                ]
                by_channel = all(
                    v is not None and v.size in (1, self.shapes[name][1]) for v in others
                )
                if after[0].op_type not in _BY_CHANNEL or not by_channel:
                    break
                name = after[0].output[0]
            if len(self.shapes[name]) == 4:
                maps.append(name)
        return maps

    def _is_expectation(self, conv: onnx.NodeProto) -> bool:
        """A convolution that only takes the mean of a distribution over distances."""
        before = self.makers.get(structure.origins(self.makers, conv.input[0])[0])
        return bool(before and before.op_type == "Softmax" and self.shapes[conv.output[0]][1] == 1)
