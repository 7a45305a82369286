"""The mean or the maximum of each channel, over all pixels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import Tensor, ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")
_BLOCK_CHUNKS = 4


@dataclass(frozen=True, eq=False)
class GlobalPool(Layer):
    source: Tensor
    kind: Literal["mean", "max"]

    @property
    def inputs(self) -> list[Tensor]:
        return [self.source]


class GlobalPoolLauncher(Launcher):
    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        layer = self.step.layer
        assert isinstance(layer, GlobalPool)
        source, threads = layer.source, 512 if layer.source.pixels > 512 else 128
        macros: Macros = {
            "PIXELS": source.pixels,
            "BLOCK_CHUNKS": _BLOCK_CHUNKS,
            "MAXIMUM": int(layer.kind == "max"),
        }
        work = ceil_div(source.chunks, _BLOCK_CHUNKS) * threads
        return self.by_image(_SOURCE, macros, work, threads)
