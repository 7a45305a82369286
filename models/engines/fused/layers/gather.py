"""Rows that are picked by computed indices."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True, eq=False)
class Gather(Layer):
    """Its prologue is an index for each pixel of the target, and the table, one pixel wide."""

    table_rows: int


class GatherLauncher(Launcher):
    def formula_macros(self) -> Macros:
        layer = self.step.layer
        assert isinstance(layer, Gather)
        indices, table = layer.prologue
        macros: Macros = {
            "TABLE_ROWS": layer.table_rows,
            "INDEX_OF": self.code.function(indices, 1),
            "ROW_OF": self.code.function(table, layer.target.channels),
        }
        return macros | super().formula_macros()

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        target = self.step.layer.target
        return self.by_image(_SOURCE, {}, target.pixels * target.chunks)
