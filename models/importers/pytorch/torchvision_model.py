"""Reads checkpoints of torchvision's ssd300_vgg16 and ssdlite320_mobilenet_v3_large."""

import argparse
import pickle
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models import detection, mobilenet_v3_large
from torchvision.models.detection import ssdlite
from torchvision.models.detection.image_list import ImageList

from ssdserve.errors import SetupError
from ssdserve.models.bundle import BOXES, SCORES
from ssdserve.models.importers.anchors import centre_form
from ssdserve.models.importers.pytorch.export import to_onnx
from ssdserve.models.importers.settings import ImportSettings
from ssdserve.models.importers.source import Found, Reference, RunSource, Source, not_a_detector
from ssdserve.schema.model_spec import Defaults, HeadSpec, InputSpec

_VGG, _LITE = "ssd300_vgg16", "ssdlite320_mobilenet_v3_large"
# The last convolution of each architecture's first class head, and its anchors a cell.
_CLASS_HEADS = {
    _VGG: ("head.classification_head.module_list.0.weight", 4),
    _LITE: ("head.classification_head.module_list.0.1.weight", 6),
}
_Weights = dict[str, torch.Tensor]


def read_torchvision(path: Path, settings: ImportSettings) -> Source:
    architecture, weights = _find_weights(_load(path))
    key, shapes = _CLASS_HEADS[architecture]
    columns = len(weights[key]) // shapes
    if settings.num_classes not in (None, columns):
        raise SetupError(
            f"--num-classes {settings.num_classes} does not fit: the checkpoint has {columns} "
            "classes, counting the background"
        )
    model = _build(architecture, weights, columns)
    transform, notes = model.transform, ["Anchors and NMS options are torchvision's defaults."]
    transform.fixed_size = width, height = settings.size or transform.fixed_size
    step = -1 if settings.bgr else 1
    if settings.mean and settings.std:
        transform.image_mean = [level / 255 for level in settings.mean[::step]]
        transform.image_std = [level / 255 for level in settings.std[::step]]
    else:
        notes.append("So are mean and std; if you trained with others, give --mean and --std.")
    mean: Any = tuple(round(255 * share, 4) for share in transform.image_mean[::step])
    std: Any = tuple(round(255 * share, 4) for share in transform.image_std[::step])
    defaults = Defaults(
        min_score=model.score_thresh,
        iou_threshold=model.nms_thresh,
        max_detections=model.detections_per_img,
        nms_topk=model.topk_candidates,
    )
    blank = torch.zeros(1, 3, height, width)
    return Source(
        kind=f"torchvision {architecture}",
        network=to_onnx(RawHeads(model), blank, [BOXES, SCORES]),
        anchors=_anchors(model, blank),
        input=InputSpec(width, height, mean, std),
        head=HeadSpec(
            activation="softmax",
            max_log_size=model.box_coder.bbox_xform_clip,
            clip_before_nms=True,
            keep_equal_score=False,
        ),
        defaults=defaults,
        background=True,
        bgr=bool(settings.bgr),
        reference=Reference("torchvision", partial(_start, model), defaults),
        notes=tuple(notes),
    )


def _load(path: Path) -> Any:
    try:
        # torchvision's training script stores its arguments, which are plain data.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SetupError(
            f"{path} holds more than weights, and loading the rest could run code. "
            "Save it with torch.save(model.state_dict(), FILE)."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise SetupError(
            f"{path} is damaged, or is not a checkpoint from torch.save(model.state_dict(), FILE)"
        ) from error


def _find_weights(checkpoint: Any) -> tuple[str, _Weights]:
    """Training scripts nest the weights under a key, and wrappers put a prefix on their names."""
    nested = checkpoint.values() if isinstance(checkpoint, Mapping) else ()
    for weights in (each for each in (checkpoint, *nested) if isinstance(each, Mapping)):
        for architecture, (key, _) in _CLASS_HEADS.items():
            if found := next((name for name in weights if str(name).endswith(key)), None):
                prefix = found.removesuffix(key)
                names = (name for name in weights if str(name).startswith(prefix))
                return architecture, {name.removeprefix(prefix): weights[name] for name in names}
    raise not_a_detector(
        f"the checkpoint is of neither torchvision's {_VGG} nor its {_LITE}. "
        "Export any other model to ONNX with its own code, and import that"
    )


def _build(architecture: str, weights: _Weights, columns: int) -> Any:
    model = getattr(detection, architecture)(weights_backbone=None, num_classes=columns)
    # Given ImageNet weights, torchvision builds SSDLite on a backbone with a wider end.
    if len(weights.get("head.regression_head.module_list.1.0.0.weight", ())) == 960:
        norm = partial(torch.nn.BatchNorm2d, eps=0.001)
        features = mobilenet_v3_large(norm_layer=norm).features
        model.backbone = ssdlite.SSDLiteFeatureExtractorMobileNet(features, 13, norm)
        model.head = ssdlite.SSDLiteHead([672, 960, 512, 256, 256, 128], [6] * 6, columns, norm)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:])[:300]
        raise SetupError(f"the checkpoint does not fit {architecture}: {cause}") from error
    return model.eval()


class RawHeads(torch.nn.Module):
    """A torchvision SSD as a function of normalised images."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        heads = self.head(list(self.backbone(images).values()))
        return heads["bbox_regression"], heads["cls_logits"]


@torch.no_grad()
def _anchors(model: Any, blank: torch.Tensor) -> np.ndarray:
    height, width = blank.shape[2:]
    features = list(model.backbone(blank).values())
    (corners,) = model.anchor_generator(ImageList(blank, [(height, width)]), features)
    return centre_form(corners.numpy() / [width, height, width, height])


def _start(model: Any) -> RunSource:
    @torch.no_grad()
    def run(photo: np.ndarray, _image: np.ndarray) -> Found:
        (found,) = model([torch.tensor(photo.transpose(2, 0, 1).copy()) / 255])
        boxes = found["boxes"].numpy() / np.tile(photo.shape[1::-1], 2)
        return Found(boxes, found["scores"].numpy(), found["labels"].numpy())

    return run
