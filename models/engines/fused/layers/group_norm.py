"""Group normalisation, up to its scale and bias, which are its formula."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import Tensor, ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")
MOST_GROUP_CHUNKS = 32


@dataclass(frozen=True, eq=False)
class GroupNorm(Layer):
    source: Tensor
    group_channels: int
    epsilon: float

    @property
    def inputs(self) -> list[Tensor]:
        return [self.source]


class GroupNormLauncher(Launcher):
    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        layer = self.step.layer
        assert isinstance(layer, GroupNorm)
        chunks = int(np.lcm(layer.group_channels, 16)) // 8  # whole groups, and whole sectors
        threads = 512 if layer.source.pixels * chunks > 1024 else 128
        macros: Macros = {
            "GROUP": layer.group_channels,
            "BLOCK_CHUNKS": chunks,
            "EPSILON": f"{layer.epsilon:.9e}f",
        }
        work = ceil_div(layer.source.chunks, chunks) * threads
        return self.by_image(_SOURCE, macros, work, threads)
