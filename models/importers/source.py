"""What each reader makes of a model file, before labels and the user's settings are applied."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from ssdserve.errors import SetupError
from ssdserve.model_spec import MAX_SIDE, Defaults, HeadSpec, InputSpec
from ssdserve.models.importers.label_file import LabelFile


@dataclass(frozen=True)
class Found:
    """A source's detections in one picture, after its own NMS."""

    boxes: np.ndarray  # [n, 4]: x1, y1, x2, y2 in 0 to 1 of the network's input
    scores: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True)
class Heads:
    """The outputs for one picture of a source that has no NMS, and how to read them."""

    boxes: np.ndarray  # [anchors, 4]
    scores: np.ndarray  # [anchors, columns]
    head: HeadSpec


# Takes a photo (uint8 [H, W, 3]), for sources that resize, and the same photo as the network's
# input (float32 [3, h, w]), for those that do not.
RunSource = Callable[[np.ndarray, np.ndarray], Found | Heads]


@dataclass(frozen=True)
class Reference:
    """The untouched file in its own runtime."""

    runtime: str
    start: Callable[[], RunSource]  # raises ModuleNotFoundError where the runtime is missing
    defaults: Defaults  # the options built into its NMS
    quantised: bool = False


@dataclass(frozen=True)
class Source:
    kind: str
    network: onnx.ModelProto  # with a bundle's input and outputs, but for a batch of 1
    anchors: np.ndarray
    input: InputSpec
    head: HeadSpec
    defaults: Defaults
    background: bool | None  # whether score column 0 is one; None: the labels decide
    reference: Reference
    labels: LabelFile | None = None  # that the file itself carries
    notes: tuple[str, ...] = ()  # for the user: where each fact came from


def check_input_size(width: int, height: int) -> None:
    if not 1 <= min(width, height) <= max(width, height) <= MAX_SIDE:
        raise SetupError(f"the model takes {width}×{height}; a side must be 1 to {MAX_SIDE} pixels")


def not_an_ssd(cause: str) -> SetupError:
    return SetupError(f"this is not an SSD that ssdserve can import: {cause}")
