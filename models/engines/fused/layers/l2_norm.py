"""The L2 norm of each pixel."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import Tensor

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True, eq=False)
class L2Norm(Layer):
    source: Tensor

    @property
    def inputs(self) -> list[Tensor]:
        return [self.source]


class L2NormLauncher(Launcher):
    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        (source,) = self.step.layer.inputs
        macros: Macros = {"PIXELS": source.pixels, "IN_CHANNELS": source.channels}
        return self.by_image(_SOURCE, macros, 8 * source.pixels)
