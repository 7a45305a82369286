"""A product of two computed matrices that is no part of an attention. It is plain and slow."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True, eq=False)
class MatMul(Layer):
    """Each row of the target is one product. Its prologue is the left matrices, as
    [depth, products, rows], and the right ones, as [columns, products, depth]."""

    depth: int


class MatMulLauncher(Launcher):
    def formula_macros(self) -> Macros:
        layer = self.step.layer
        assert isinstance(layer, MatMul)
        left, right = layer.prologue
        macros: Macros = {
            "DEPTH": layer.depth,
            "LEFT_OF": self.code.function(left, layer.depth),
            "RIGHT_OF": self.code.function(right, layer.target.channels),
        }
        return macros | super().formula_macros()

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        target = self.step.layer.target
        return self.by_image(_SOURCE, {}, target.pixels * target.chunks)
