"""A model as the server knows it: a manifest, anchors, and a network that ends at the raw heads."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import msgspec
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

    @cached_property
    def version(self) -> str:
        """A hash of the content: it changes whenever the model's answers could."""
        parts = msgspec.json.encode(self.manifest), self.anchors.tobytes(), self.network
        return sha256(b"".join(sha256(part).digest() for part in parts)).hexdigest()[:16]
