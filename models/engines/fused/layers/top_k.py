"""The largest of each pixel's channels, in falling order. Of equal ones, the first wins."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")
MOST_CANDIDATES, MOST_PICKED = 65536, 2048  # by registers, and by shared memory


@dataclass(frozen=True, eq=False)
class TopK(Layer):
    """Its prologue is the candidates. Its target is the values, and then from the next whole
    chunk on, their indices."""

    candidates: int
    picked: int


class TopKLauncher(Launcher):
    def formula_macros(self) -> Macros:
        layer = self.step.layer
        assert isinstance(layer, TopK)
        chunks = ceil_div(layer.candidates, 8)
        # In a short row each thread ranks a chunk. A long one has a block to itself.
        if chunks <= 16:
            self._team, self._threads = chunks, 128 // chunks * chunks
        else:
            wanted = max(chunks, layer.picked + layer.picked // 8)  # a thread for each finalist
            self._team = self._threads = 32 * ceil_div(wanted, 32 * ceil_div(wanted, 1024))
        macros: Macros = {
            "CANDIDATES": layer.candidates,
            "PICKED": layer.picked,
            "TEAM": self._team,
            "CANDIDATES_OF": self.code.function(layer.prologue[0], layer.candidates),
        }
        return macros | super().formula_macros()

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        return self.by_image(_SOURCE, {}, self.step.layer.target.pixels * self._team, self._threads)
