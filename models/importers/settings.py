"""What the user tells an import. Each field is the `ssdserve import` flag of the same name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ssdserve.errors import SetupError
from ssdserve.options import NmsMode
from ssdserve.schema.model_spec import BoxForm

Triple = tuple[float, float, float]
# The usual normalisations, each as its mean and std.
PIXEL_LEVELS = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
UNIT_LEVELS = (0.0, 0.0, 0.0), (255.0, 255.0, 255.0)
IMAGENET_LEVELS = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
HEAD_FLAGS = "anchors", "boxes", "box_order", "variances", "activation", "keypoints"


@dataclass(frozen=True)
class ImportSettings:
    """`None` means "as the file says"; where the file cannot say, the import asks for the flag."""

    name: str | None = None
    graph: Path | None = None  # where the graph is a file apart from the weights
    labels: Path | tuple[str, ...] | None = None  # a label file, or its rows
    mean: Triple | None = None  # in pixel levels, in the order R, G, B
    std: Triple | None = None
    bgr: bool | None = None
    size: tuple[int, int] | None = None  # width, height
    fit: Literal["stretch", "letterbox"] | None = None
    fill: tuple[int, int, int] | None = None  # a letterbox's colour, as R, G, B
    placement: Literal["centre", "top_left"] | None = None  # of the photo in a letterbox
    anchors: Path | None = None  # a table of anchors, or a prior-box specification
    boxes: BoxForm | None = None
    box_order: Literal["xy", "yx"] | None = None
    variances: tuple[float, float, float, float] | None = None
    activation: Literal["none", "sigmoid", "softmax"] | None = None
    keypoints: int | None = None
    num_classes: int | None = None  # with the background, as torchvision counts
    min_score: float | None = None
    iou_threshold: float | None = None
    max_detections: int | None = None
    nms: NmsMode | None = None
    nms_topk: int | None = None
    precision: Literal["fp16", "fp32"] | None = None

    def refuse(self, reason: str, *fields: str) -> None:
        """A setting that would have no effect is an error."""
        for field in fields:
            if getattr(self, field) is not None:
                flag = "--" + field.replace("_", "-")
                raise SetupError(f"{flag} does not apply to this model: {reason}")


def ask_for(*questions: str) -> SetupError:
    """Each question names a flag. They are asked together, so that one more try is enough."""
    return SetupError("\n  ".join(["the model file does not say everything. Add:", *questions]))


ASK_NORMALISATION = (
    "--mean and --std: the input's normalisation, (pixel - mean) / std, in pixel levels. "
    "For example --mean 127 --std 128, or --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375"
)
ASK_LABELS = "--labels FILE: the names of its classes (or --labels coco)"


def check_name(name: str) -> None:
    if not name.isprintable():
        raise SetupError(f"{name!r} cannot be a model's name; give another with --name")
