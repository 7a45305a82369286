"""Launches a depthwise layer that no convolution could take in."""

from pathlib import Path

from ssdserve.models.engines.fused.convolution.layers import Depthwise, Window
from ssdserve.models.engines.fused.convolution.weights import depthwise_filters
from ssdserve.models.engines.fused.formulas import OWN
from ssdserve.models.engines.fused.kernel.formula_code import (
    FormulaCode,
    Macros,
    as_clamp,
    clamp_macros,
)
from ssdserve.models.engines.fused.kernel.launcher import Argument, Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.tensors import ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")
_FEW_THREADS = 512  # on a multiprocessor; with fewer, each takes one pixel


class DepthwiseLauncher(Launcher):
    def __init__(self, step: Step) -> None:
        assert isinstance(step.layer, Depthwise)
        self._layer = step.layer
        super().__init__(step)

    def formula_macros(self) -> Macros:
        chunks = self._layer.chunks
        chunk = "at.chunk" if chunks is None else self.code.index(chunks, "at.chunk")
        return {"SOURCE_CHUNK": f"({chunk})"} | depthwise_macros(self._layer, self.code)

    def arguments(self) -> list[Argument]:
        return [depthwise_filters(self._layer)]

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        target = self._layer.target
        strip = min(2 if self._layer.window.size[0] <= 3 else 4, target.height)
        if images * target.pixels * target.chunks < _FEW_THREADS * card.multiprocessors:
            strip = 1
        work = ceil_div(target.height, strip) * target.width * target.chunks
        return self.by_image(_SOURCE, {"STRIP": strip}, work)


def depthwise_macros(layer: Depthwise, code: FormulaCode) -> Macros:
    macros: Macros = window_macros(layer.window, "DW_") | {
        "HEIGHT": layer.source.height,
        "WIDTH": layer.source.width,
        "UNFILTERED_TYPE": layer.source.type.name,
        "UNFILTERED_PITCH": layer.source.pitch,
        "DW_KIND": layer.kind.upper(),
        "DW_SHARES": int(layer.gives_shares),
    }
    if layer.float_sums:
        macros["FLOAT_SUMS"] = 1
    rest = OWN if as_clamp(layer.formula) else layer.formula
    return macros | clamp_macros(layer.formula, "DW_") | code.finish(rest, layer.target)


def window_macros(window: Window, prefix: str = "") -> Macros:
    names = "KERNEL_HEIGHT KERNEL_WIDTH STRIDE_Y STRIDE_X PAD_TOP PAD_LEFT DILATION_Y DILATION_X"
    values = window.size + window.strides + window.pads + window.dilations
    return {prefix + name: f"({value})" for name, value in zip(names.split(), values, strict=True)}
