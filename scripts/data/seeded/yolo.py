"""Ultralytics' detectors, from the descriptions in its package."""

import os
from pathlib import Path
from typing import Any

import torch

from ssdserve.models.importers.settings import UNIT_LEVELS
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.data.seeded.calibration import calibrate


def seeded_yolo(name: str, folder: Path, side: int = 640) -> Any:
    """An `ultralytics.YOLO`, whose exports go to `folder`."""
    # Offline, Ultralytics sends no analytics and installs nothing.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo: Any = YOLO(f"{name}.yaml")
    head = yolo.model.model[-1]
    scorers = [level[-1] for level in (*head.cv3, *getattr(head, "one2one_cv3", ()))]
    calibrate(yolo.model.eval(), InputSpec(side, side, *UNIT_LEVELS), scorers)
    yolo.model.pt_path = str(folder / f"{name}.pt")
    return yolo


def as_exported(yolo: Any) -> torch.nn.Module:
    """With its batch norms folded, and with the one output of its export."""
    head = yolo.model.model[-1]
    head.export = True
    if hasattr(head, "one2one_cv3"):
        head.end2end = True
    return yolo.model.fuse(verbose=False)
