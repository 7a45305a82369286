"""The parts of a bundle's manifest that tell the stages what a model expects."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ssdserve.options import NmsMode

MAX_SIDE = 4096  # of a network's input
MAX_KEYPOINTS = 32
NO_NMS = 1.0  # as an `iou_threshold`: no overlap exceeds it

Engine = Literal["auto", "fused", "onnxruntime"]  # what runs the network on the GPU
Filter = Literal["nearest", "linear", "triangular", "cubic", "lanczos3", "gaussian"]
# With t for the network's four numbers, each times its variance:
Coding = Literal[
    "centre_size",  # centre = anchor centre + t·anchor size, size = exp(t)·anchor size
    "linear",  # the same centre, size = t·anchor size
    "corners",  # already decoded, and with no variances
    "corner_offsets",  # corner = anchor corner + t
    "corner_size",  # corner = anchor corner + t·anchor size
    "distances",  # corner = anchor centre ∓ t·anchor size
    "bounded",  # s = 2·sigmoid(t); centre = anchor centre + (s - 1)·cell, size = s²·anchor size
    "queries",  # a transformer's: already the centre and size, with no anchors or variances
]
# As an import names them: `offsets` is centre_size.
BoxForm = Literal["offsets", "linear", "corners", "corner_offsets", "corner_size", "distances"]
Objectness = Literal["none", "product", "geometric_mean"]
Transform = Literal["identity", "log", "logit"]
Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
Level = Annotated[int, Meta(ge=0, le=255)]
Share = Annotated[float, Meta(ge=0, le=1)]
# Bounded, so that neither they nor their reciprocals overflow float32.
Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
Positive = Annotated[float, Meta(ge=1e-9, le=1e9)]
Window = Annotated[int, Meta(ge=0, le=8191)]  # the widest that a blur can be
Sigma = Annotated[float, Meta(ge=0, le=1365)]  # a sixth of that
Count = Annotated[int, Meta(ge=0, lt=2**31)]  # the kernels hold these as 32-bit integers


class Spec(Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt setting is an error, never a silent default."""


class ResizeSpec(Spec, frozen=True):
    filter: Filter = "linear"
    antialias: bool = False
    centres: Literal["half_pixel", "legacy"] = "half_pixel"
    fit: Literal["stretch", "letterbox"] = "stretch"
    fill: tuple[Level, Level, Level] = (0, 0, 0)  # a letterbox's colour, as RGB
    placement: Literal["centre", "top_left"] = "centre"  # of the image in a letterbox


class BlurSpec(Spec, frozen=True):
    """A Gaussian, as (vertical, horizontal). A 0 in one of the two is derived from the other."""

    sigma: tuple[Sigma, Sigma] = (0.0, 0.0)
    window: tuple[Window, Window] = (0, 0)


class InputSpec(Spec, frozen=True):
    """The network takes RGB as (pixel level - mean) / std."""

    width: Side
    height: Side
    mean: tuple[Number, Number, Number]
    std: tuple[Positive, Positive, Positive]
    resize: ResizeSpec = ResizeSpec()
    blur: BlurSpec | None = None


class Curve(Spec, frozen=True):
    """A score x becomes scale · sigmoid(slope · transform(x) + offset)."""

    scale: Annotated[float, Meta(ge=0, le=1e9)]
    slope: Number
    offset: Number
    min_score: Number | None = None  # an x up to this becomes the default score


class Calibration(Spec, frozen=True):
    curves: tuple[Curve | None, ...]  # one a score column; None always gives the default score
    transform: Transform = "identity"
    default_score: Number = 0.0


class HeadSpec(Spec, frozen=True):
    """How the raw heads become scored boxes. Anchors are (cx, cy, w, h) in 0 to 1.

    A row of the box head is the box, then its objectness if it has one, then its keypoints.
    """

    activation: Literal["none", "sigmoid", "softmax"]
    coding: Coding = "centre_size"
    order: Literal["xy", "yx"] = "xy"  # of each pair of the network's numbers
    variances: tuple[Positive, Positive, Positive, Positive] = (0.1, 0.1, 0.2, 0.2)  # x, y, w, h
    max_log_size: Number | None = None  # cap on the argument of exp
    clip_before_nms: bool = False  # boxes are always clipped to the image afterwards
    keep_equal_score: bool = True  # score >= min_score passes, rather than >
    suppress_equal_iou: bool = False  # IoU >= iou_threshold suppresses, rather than >
    max_per_class: Count = 0  # kept of one class in per_class mode; 0: all
    # Each is the anchor's centre + t·variance·anchor size, with the variances of x and y.
    keypoints: Annotated[int, Meta(ge=0, le=MAX_KEYPOINTS)] = 0
    # Above 1, each of a box's four numbers is the mean index under a softmax of this many logits.
    bins: Annotated[int, Meta(ge=1, le=64)] = 1
    # How a class's score is joined with the sigmoid of the row's objectness.
    objectness: Objectness = "none"
    calibration: Calibration | None = None

    @property
    def box_columns(self) -> int:
        return 4 * self.bins + (self.objectness != "none") + 2 * self.keypoints

    @property
    def anchor_columns(self) -> int:
        """The `bounded` coding also needs the width and height of each anchor's cell."""
        return {"bounded": 6, "queries": 0}.get(self.coding, 4)


class Defaults(Spec, frozen=True):
    """The options of a request that sets none."""

    min_score: Share = 0.3
    max_detections: Annotated[int, Meta(ge=1)] = 100
    iou_threshold: Share = 0.5
    nms: NmsMode = "per_class"
    force_suppress: bool = False
    nms_topk: Count = 0  # a class in per_class mode, else in all; 0: no cap
