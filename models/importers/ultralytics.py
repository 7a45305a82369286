"""What Ultralytics' exports say of themselves, which is the same in ONNX, OpenVINO and TFLite."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ssdserve.models.importers.heads import families
from ssdserve.models.importers.labels.files import label_rows
from ssdserve.models.importers.queries.families import has_queries
from ssdserve.models.importers.source import SourceNetwork, not_a_detector
from ssdserve.schema.model_spec import ResizeSpec


class ExportFacts:
    """Any of the facts may be missing, as all are in a file from elsewhere."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._facts = facts
        if facts.get("task", "detect") not in ("detect", "segment", "pose"):
            raise not_a_detector(f"its task is {facts['task']!r}, not detection")

    @property
    def size(self) -> tuple[int, int] | None:
        match self._value("imgsz"):
            case [int(height), int(width)]:
                return width, height
        return None

    def added_to(self, network: SourceNetwork) -> SourceNetwork:
        """The exports carry their class names, and all take the same input."""
        names = self._value("names")
        if isinstance(names, dict) and set(map(str, names)) == set(map(str, range(len(names)))):
            names = [names[key] for key in sorted(names, key=int)]
        if not (isinstance(names, list) and names):
            return network
        network = replace(network, labels=label_rows(map(str, names), "the model's own labels"))
        if "stride" not in self._facts:
            return network
        family = families.ultralytics(anchor_based=False)
        mean, std = (network.mean, network.std) if network.mean else family.normalisation
        network = replace(network, mean=mean, std=std, bgr=False, background=False)
        if has_queries(network.model):  # its RT-DETR is the one that takes no letterbox
            return replace(network, resize=ResizeSpec())
        return replace(
            network,
            resize=network.resize or family.resize,
            # YOLOv5's exports name no task, and their NMS differs.
            defaults=network.defaults or (family.defaults if "task" in self._facts else None),
        )

    def _value(self, key: str) -> Any:
        """ONNX holds each as Python would print it."""
        if not isinstance(value := self._facts.get(key), str):
            return value
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(value)
        return None
