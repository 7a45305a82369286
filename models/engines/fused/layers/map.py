"""A formula alone, where no other layer could take it in."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer

_SOURCE = Path(__file__).with_suffix(".cu")


@dataclass(frozen=True, eq=False)
class Map(Layer):
    """Its formula does not use OWN."""


class MapLauncher(Launcher):
    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        target = self.step.layer.target
        return self.by_image(_SOURCE, {}, target.pixels * target.chunks)
