"""What a graph does after its last layers, found before any of it is translated.

A graph that ends by choosing its best boxes spells that with whole numbers and tensors of any
length, and every converter does so differently. The server makes that choice itself, so only the
tensors that the graph chooses from are translated.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ssdserve.models.importers.source import not_a_detector
from ssdserve.models.importers.translation.priors import tidy
from ssdserve.models.importers.translation.tracer import Operand, Value, constant
from ssdserve.options import MOST_DETECTIONS
from ssdserve.schema.model_spec import NO_NMS, Defaults

# A layer has weights. An NMS operator takes its IoU threshold as its fourth input in every format.
Role = Literal["", "layer", "softmax", "shape", "best", "comparison", "nms"]
_CHOOSING = "best", "comparison", "nms"
_PARTS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Gather", "ReduceMax"}


@dataclass(frozen=True, eq=False)
class GraphStep:
    """An operator of any format, with its tensors. Lists of them are in running order."""

    role: Role
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]


def needed_for(steps: Sequence[GraphStep], tensors: Sequence[Hashable]) -> set[GraphStep]:
    wanted, needed = set(tensors), set()
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            needed.add(step)
            wanted.update(step.inputs)
    return needed


def after_last_layers(steps: Sequence[GraphStep]) -> set[GraphStep]:
    """The steps that arrange, decode and choose from the heads."""
    reached, after = {tensor for layer in _last_layers(steps) for tensor in layer.outputs}, set()
    for step in steps:
        if step.role != "shape" and reached.intersection(step.inputs):
            after.add(step)
            reached.update(step.outputs)
    return after


def _last_layers(steps: Sequence[GraphStep]) -> list[GraphStep]:
    """The layers that no other reads.

    A layer straight after a softmax only takes the mean of a distribution over distances.
    """
    shares: set[Hashable] = set()
    layers = []
    for step in steps:
        follows = bool(shares.intersection(step.inputs))
        if step.role == "layer" and not follows:
            layers.append(step)
        elif step.role == "softmax" or (follows and step.role not in ("layer", "shape")):
            shares.update(step.outputs)
    moving = [step for step in steps if step.role != "shape"]
    inner = needed_for(moving, [tensor for layer in layers for tensor in layer.inputs])
    return [layer for layer in layers if layer not in inner]


@dataclass(frozen=True)
class Choice:
    """The end of a graph, where it chooses detections among its decoded boxes."""

    candidates: tuple[Hashable, ...]  # the tensors that it chooses from, or by
    iou: tuple[Hashable, ...]  # of its NMS, if it has one
    thresholds: tuple[Hashable, ...]  # the constants that scores are compared with

    @property
    def tensors(self) -> list[Hashable]:
        return [*self.candidates, *self.iou, *self.thresholds]

    def outputs(self, value_of: Callable[..., Operand]) -> list[Operand]:
        """The whole tensors that the candidates are parts of."""
        return list(dict.fromkeys(_whole(value_of(each)) for each in self.candidates))

    def defaults(
        self, value_of: Callable[..., Operand], shapes: Sequence[Sequence[int]]
    ) -> Defaults:
        """`shapes` are those of the file's outputs."""
        rows = shapes[place_of_list(shapes)][1]  # 0 or 1 where the list may have any length
        rows = rows if 1 < rows < MOST_DETECTIONS else MOST_DETECTIONS
        if not self.iou:
            return Defaults(0.0, rows, NO_NMS)
        iou, *others = (constant(value_of(each)) for each in (*self.iou, *self.thresholds))
        least = max([0.0, *(each.item() for each in others if each.size == 1 and each.item() < 1)])
        return Defaults(tidy(least), rows, tidy(iou.item()), "best_class")


def find_choice(steps: Sequence[GraphStep], image: Hashable) -> Choice | None:
    """None if the graph chooses nothing, or goes on to more layers as a transformer does."""
    ending = after_last_layers(steps)
    computed: set[Hashable] = {image}
    chosen: set[Hashable] = set()
    candidates, choosers = [], []
    for step in steps:
        later = bool(chosen.intersection(step.inputs))
        if later or (step.role != "shape" and computed.intersection(step.inputs)):
            computed.update(step.outputs)
        if later or (step.role in _CHOOSING and step in ending):
            candidates += [each for each in step.inputs if each in computed and each not in chosen]
            chosen.update(step.outputs)
            choosers.append(step)
    if any(step.role == "layer" for step in choosers):
        return None
    if not any(step.role in ("best", "nms") for step in choosers):
        return None
    iou = [step.inputs[3] for step in choosers if step.role == "nms"]
    compared = (x for step in choosers if step.role == "comparison" for x in step.inputs)
    thresholds = [each for each in compared if each not in computed]
    return Choice(tuple(candidates), tuple(iou[:1]), tuple(thresholds[:1] if iou else ()))


def place_of_list(shapes: Sequence[Sequence[int]]) -> int:
    """Of the output with a row a detection: its corners, its score, its class and any extras."""
    for place, shape in enumerate(shapes):
        if len(shape) == 3 and shape[2] >= 6:
            return place
    raise not_a_detector(
        f"it ends by choosing boxes, but gives {[list(shape) for shape in shapes]} and not rows of "
        "a box, a score and a class. Export it without that step"
    )


def listed_rows(outputs: list[np.ndarray]) -> np.ndarray:
    return outputs[place_of_list([each.shape for each in outputs])][0]


def _whole(x: Operand) -> Operand:
    """The table that it is a part of. A stack of tables, one for each of some layers, is none."""
    while isinstance(x, Value) and x.kind in _PARTS and sum(n > 1 for n in x.inputs[0].shape) <= 2:
        x = x.inputs[0]
    return x
