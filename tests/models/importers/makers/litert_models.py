"""Small seeded TFLite files that end as Ultralytics' do, made by the converter that it uses.

pip install litert-torch
python -m tests.models.importers.makers.litert_models tests/models/importers/recorded
"""

import json
import sys
import zipfile
from pathlib import Path

import litert_torch
import numpy as np
import torch
from ai_edge_quantizer import quantizer, recipe

from tests.models.importers.makers.recording import pictures
from tests.models.importers.publishers import Steps
from tests.models.importers.seeded_exports import SIZE, Detector
from tests.models.importers.seeded_ultralytics import FACTS, NETWORKS


def main(out):
    steps = Steps(None, None, 0, 255, fill=114)
    images = np.concatenate([steps.fitted(pixels, SIZE)[0] for _, pixels in pictures()])
    for name, quantised in (("end_to_end", False), ("normalised_pose", True)):
        torch.manual_seed(0)
        model = Detector(levels=3, **NETWORKS[name]).fit_to(torch.tensor(images))
        path = out / f"ultralytics_{name}.tflite"
        litert_torch.convert(model, (torch.tensor(images[:1]),)).export(str(path))
        if quantised:
            rounder = quantizer.Quantizer(str(path), recipe.static_wi8_ai8())
            samples = {"serving_default": [{"args_0": image[None]} for image in images]}
            rounder.quantize(rounder.calibrate(samples)).export_model(str(path), overwrite=True)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("metadata.json", json.dumps(FACTS))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
