"""What each reader makes of a model file, before labels and the user's settings are applied."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from ssdserve.errors import SetupError
from ssdserve.models.importers.labels.files import LabelFile
from ssdserve.models.importers.settings import Triple
from ssdserve.schema.model_spec import MAX_SIDE, Defaults, HeadSpec, InputSpec, ResizeSpec


@dataclass(frozen=True)
class Found:
    """A source's detections in one picture, after its own NMS."""

    boxes: np.ndarray  # [n, 4]: x1, y1, x2, y2 in 0 to 1 of the network's input
    scores: np.ndarray
    columns: np.ndarray  # of the score head
    keypoints: np.ndarray | None = None  # [n, keypoints, 2], in the same frame


@dataclass(frozen=True)
class Heads:
    """The outputs for one picture of a source that has no NMS, and how to read them."""

    boxes: np.ndarray  # [anchors, head.box_columns]
    scores: np.ndarray  # [anchors, columns]
    head: HeadSpec


# Takes a photo (uint8 [H, W, 3]), for sources that resize, and the same photo as the network's
# input (normalised float32 [3, h, w]), for those that do not; both in the source's channel order.
# That of a SourceNetwork may instead give the file's own outputs, as floats in its model's order
# and shapes, or one table with a row a detection: its corners, score, class and any keypoints.
RunSource = Callable[[np.ndarray, np.ndarray], Found | Heads | list[np.ndarray] | np.ndarray]


@dataclass(frozen=True)
class Reference:
    """The untouched file in its own runtime."""

    runtime: str
    start: Callable[[], RunSource]  # raises ModuleNotFoundError where the runtime is missing
    defaults: Defaults  # the options built into its NMS
    quantised: bool = False
    start_in_floats: Callable[[], RunSource] | None = None  # a quantised one, without its rounding
    rounded_anchors: np.ndarray | None = None  # the file's own, where the bundle's are exact


@dataclass(frozen=True)
class SourceNetwork:
    """A model file as one ONNX graph, with whatever else the file states. None: it does not say.

    `heads.find_heads` works out or asks for the rest, and lets the user's settings override this.
    """

    kind: str
    # Standard operators. One float32 input, [1, 3, h, w] or [1, h, w, 3], which takes
    # (pixel - mean) / std. Any outputs: flat or by level, activated or not, raw or decoded.
    model: onnx.ModelProto
    reference: Reference
    boxes: str | None = None  # the outputs that the file marks as these
    scores: str | None = None
    anchors: np.ndarray | None = None  # [anchors, 4]: cx, cy, w, h in 0 to 1
    # Fields of HeadSpec. `activation` is what the scores still need as they leave `model`.
    head: Mapping[str, Any] = field(default_factory=dict)
    mean: Triple | None = None  # as R, G, B, whatever order the network takes
    std: Triple | None = None
    bgr: bool | None = None
    resize: ResizeSpec | None = None
    photo_size: tuple[int, int] | None = None  # if its boxes may be in another size's pixels
    defaults: Defaults | None = None
    background: bool | None = None
    background_column: int = 0
    labels: LabelFile | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """A model with nothing left to ask."""

    kind: str
    network: onnx.ModelProto  # with a bundle's input and outputs, but for a batch of 1
    anchors: np.ndarray
    input: InputSpec
    head: HeadSpec
    defaults: Defaults
    background: bool | None  # whether it has such a score column; None: the labels decide
    reference: Reference
    labels: LabelFile | None = None  # that the file itself carries
    notes: tuple[str, ...] = ()  # for the user: where each fact came from
    bgr: bool = False  # `network` takes blue first; `input` is as R, G, B all the same
    background_column: int = 0


def check_input_size(width: int, height: int) -> None:
    if not 1 <= min(width, height) <= max(width, height) <= MAX_SIDE:
        raise SetupError(f"the model takes {width}×{height}; a side must be 1 to {MAX_SIDE} pixels")


def not_a_detector(cause: str) -> SetupError:
    return SetupError(f"this is not a detector that ssdserve can import: {cause}")
