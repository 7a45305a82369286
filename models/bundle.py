"""A model as the server knows it: a manifest, anchors, and a network that ends at the raw heads."""

from dataclasses import dataclass

import numpy as np

from ssdserve.models.manifest import Manifest

# The network's float32 tensors, with a free batch axis N.
INPUT = "images"  # [N, 3, height, width], normalised RGB
BOXES = "boxes"  # [N, anchors, 4]
SCORES = "scores"  # [N, anchors, len(manifest.classes)]


@dataclass(frozen=True, eq=False)
class Bundle:
    manifest: Manifest
    anchors: np.ndarray  # float32 [anchors, 4]: cx, cy, w, h in 0 to 1
    network: bytes  # ONNX
