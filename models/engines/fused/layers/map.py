"""A formula alone, where no other layer could take it in."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.engines.fused.formulas import OWN, reductions
from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True, eq=False)
class Map(Layer):
    """Its formula does not use OWN, and may have reductions."""


class MapLauncher(Launcher):
    def formula_macros(self) -> Macros:
        layer = self.step.layer
        widths = [each.width for each in reductions(layer.formula)]
        chunks = ceil_div(max([layer.target.channels, *widths]), 8)
        # Without reductions a thread owns one chunk, and with them about two.
        self._team = min(1 << max(chunks.bit_length() - 2, 0), 32) if widths else chunks
        function = self.code.function(layer.formula, layer.target.channels, self._team)
        macros: Macros = {"PIXEL_OF": function, "TEAM": self._team}
        return macros | self.code.finish(OWN, layer.target)

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        return self.by_image(_SOURCE, {}, self.step.layer.target.pixels * self._team)
