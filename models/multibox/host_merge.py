"""One image's answer from those of its regions or tiles, on the host."""

import numpy as np

from ssdserve.models.descriptors import Nms
from ssdserve.models.multibox.boxes import ious


def merge(found: list[np.ndarray], rules: np.ndarray, tiled: bool) -> np.ndarray:
    """`found[i]` is what `detect` gave under `rules[i]`. Tiles follow the whole frame."""
    if len(found) == 1:
        return found[0]
    merged = np.concatenate(found)
    merged["crop"] = np.repeat(np.arange(len(found)), [len(part) for part in found])
    merged = merged[np.argsort(-merged["score"], kind="stable")]
    rule = rules[0]
    if tiled:
        alive = np.ones(len(merged), bool)
        for i in range(len(merged)):
            if alive[i]:
                rest = merged[i + 1 :]
                same = ious(merged["box"][i : i + 1], rest["box"])[0] > rule["iou_threshold"]
                if rule["nms"] in (Nms.PER_CLASS, Nms.BEST_CLASS):
                    same &= rest["column"] == merged["column"][i]
                alive[i + 1 :] &= ~same
        merged = merged[alive]
    return merged[: rule["max_detections"]]
