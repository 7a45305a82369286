"""The check at load: a GPU engine against float32 on the CPU, on generated pictures."""

import numpy as np
from PIL import Image

from ssdserve.model_spec import InputSpec
from ssdserve.models.bundle import Bundle
from ssdserve.models.runners.cpu import CpuRunner

# The largest error allowed, as a share of the largest output. Half precision stays well within it,
# and a wrong or overflowing layer does not.
TOLERANCE = 0.03


class Sample:
    def __init__(self, bundle: Bundle) -> None:
        self.images = sample_images(bundle.manifest.input, 2)
        self._expected = CpuRunner(bundle, threads=2).run(self.images)

    def disagreement(self, boxes: np.ndarray, scores: np.ndarray) -> str | None:
        """What is wrong with an engine's outputs for the first len(boxes) images, if anything."""
        for name, found, expected in zip(
            ("boxes", "scores"), (boxes, scores), self._expected, strict=True
        ):
            if not np.isfinite(found).all():
                return f"its {name} overflow on a sample"
            error, scale = np.abs(found - expected[: len(found)]).max(), np.abs(expected).max()
            if not error <= TOLERANCE * scale:
                return f"its {name} on a sample are up to {error:.3g} off, in values to {scale:.3g}"
        return None


def sample_images(spec: InputSpec, count: int) -> np.ndarray:
    """Normalised float32 [count, 3, height, width] with detail at every scale, as photos have."""
    random = np.random.default_rng(0)
    levels = np.full((count, spec.height, spec.width, 3), 128, np.float32)
    for picture in levels:
        for cells in (3, 8, 24, 96):
            noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
            layer = np.asarray(noise.resize((spec.width, spec.height)), np.float32)
            picture += (layer - 128) * cells**-0.3
    normalised = (levels.clip(0, 255) - spec.mean) / spec.std
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)
