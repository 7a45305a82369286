"""Weighted sums of bilinear samples of feature maps: deformable attention, or a GridSample."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer, Step
from ssdserve.models.engines.fused.tensors import Span, Tensor, ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")
MOST_POINTS = 64
_OWNED = 32  # heads of a block, so that a warp has one role


@dataclass(frozen=True)
class SampledMap:
    """Each head has its own run of chunks in it, and reads zeros outside it."""

    source: Span
    height: int  # it may see the tensor's pixels in another shape
    width: int
    first_pixel: int
    points: int  # for each query and head


@dataclass(frozen=True, eq=False)
class Sampling(Layer):
    """Its target has a pixel for each query, and the heads side by side. Its prologue is the
    columns, the rows and the weights of the points of all its maps, as [points, queries, heads]."""

    maps: tuple[SampledMap, ...]
    heads: int

    @property
    def inputs(self) -> list[Tensor]:
        return [each.source.tensor for each in self.maps]


class SamplingLauncher(Launcher):
    def __init__(self, step: Step) -> None:
        assert isinstance(step.layer, Sampling)
        self._layer = step.layer
        super().__init__(step, [each.source for each in step.layer.maps])

    def formula_macros(self) -> Macros:
        layer = self._layer
        points = sum(each.points for each in layer.maps)
        functions = [self.code.function(formula, points) for formula in layer.prologue]
        maps = (
            f"{{{each.height}, {each.width}, {each.first_pixel}, {each.points}, "
            f"{each.source.tensor.pixels}, {each.source.tensor.chunks}}}"
            for each in layer.maps
        )
        macros: Macros = {"HEADS": layer.heads, "POINTS": points, "MAPS": ", ".join(maps)}
        macros |= zip(("COLUMNS_OF", "ROWS_OF", "WEIGHTS_OF"), functions, strict=True)
        return macros | super().formula_macros()

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        target, heads = self._layer.target, self._layer.heads
        threads = 32 * min(max(target.chunks // heads, 3), 8)
        work = ceil_div(target.pixels * heads, _OWNED) * threads
        return self.by_image(_SOURCE, {"OWNED": _OWNED}, work, threads)
