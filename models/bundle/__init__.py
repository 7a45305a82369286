"""A model as the server knows it: a manifest, anchors, and a network that ends at the raw heads."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np

from ssdserve.models.bundle.manifest import Manifest

# The network's float32 tensors, with a free batch axis N.
INPUT = "images"  # [N, 3, height, width], normalised RGB
BOXES = "boxes"  # [N, anchors, manifest.head.box_columns]
SCORES = "scores"  # [N, anchors, len(manifest.classes)]

# A field that came after format 1 enters the version only where it is not at its default, so that
# a stored bundle keeps its version in every release.
_FORMAT_1_FIELDS = {
    "Manifest": "format_version name input head classes defaults precision",
    "ClassLabel": "id label",
    "InputSpec": "width height mean std resize blur",
    "ResizeSpec": "filter antialias centres fit",
    "BlurSpec": "sigma window",
    "HeadSpec": "activation coding order variances max_log_size clip_before_nms "
    "keep_equal_score suppress_equal_iou max_per_class",
    "Defaults": "min_score max_detections iou_threshold nms force_suppress nms_topk",
}


@dataclass(frozen=True, eq=False)
class Bundle:
    manifest: Manifest
    # float32 [anchors, manifest.head.anchor_columns]: cx, cy, w, h in 0 to 1. A transformer has a
    # row with no columns for each of its queries.
    anchors: np.ndarray
    network: bytes  # ONNX

    @cached_property
    def version(self) -> str:
        """A hash of the content: it changes whenever the model's answers could."""
        parts = msgspec.json.encode(_hashed(self.manifest)), self.anchors.tobytes(), self.network
        return sha256(b"".join(sha256(part).digest() for part in parts)).hexdigest()[:16]


def _hashed(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_hashed(member) for member in value]
    if not isinstance(value, msgspec.Struct):
        return value
    always = _FORMAT_1_FIELDS.get(type(value).__name__, "").split()
    return {
        field.name: _hashed(getattr(value, field.name))
        for field in msgspec.structs.fields(value)
        if field.name in always or getattr(value, field.name) != field.default
    }
