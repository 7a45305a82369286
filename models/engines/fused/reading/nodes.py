"""An ONNX node, with the values of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ssdserve.models.engines.fused.reading.views import Value, Views, shape_of
from ssdserve.models.engines.fused.tensors import NotCovered


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    inputs: list[Value]
    given: list[bool]  # false for an optional input that is left out
    attributes: dict[str, Any]
    output_count: int
    opset: int
    makers: list["Node | None"]  # of its inputs, where they are computed

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its first input, for one image."""
        return shape_of(self.inputs[0])

    def get(self, name: str, default: Any = None, index: int | None = None) -> Any:
        """An attribute, or else the constant input at `index` that later opsets made of it."""
        if name in self.attributes or index is None or not any(self.given[index : index + 1]):
            value = self.attributes.get(name, default)
            return value.decode() if isinstance(value, bytes) else value
        if not isinstance(self.inputs[index], np.ndarray):
            raise NotCovered(f"its {name} input is not a constant")
        return self.inputs[index]


Operator: TypeAlias = Callable[[Views, Node], Value | list[Value]]  # reads a node as its outputs
