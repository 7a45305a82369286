"""Launches a convolution, and the depthwise layer that it may feed."""

from functools import partial
from pathlib import Path

import numpy as np

from ssdserve.models.engines.fused.convolution.cost import AnyTile, choose_tiles
from ssdserve.models.engines.fused.convolution.depthwise import (
    depthwise_macros,
    window_macros,
)
from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise
from ssdserve.models.engines.fused.convolution.tiles import Shape, Tile
from ssdserve.models.engines.fused.convolution.weights import (
    conv_biases,
    conv_weights,
    depth_group,
    depthwise_filters,
    sum_start,
)
from ssdserve.models.engines.fused.formulas import OWN, is_activation
from ssdserve.models.engines.fused.kernel.formula_code import Macros, clamp_macros
from ssdserve.models.engines.fused.kernel.instructions import (
    warp_macros,
    warpgroup_macros,
)
from ssdserve.models.engines.fused.kernel.launcher import Argument, Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.tensors import FLOAT32, Span

_SOURCE = Path(__file__).with_suffix(".cu")
_STATIONARY = Path(__file__).with_name("stationary") / "stationary.cu"


class ConvLauncher(Launcher):
    def __init__(self, step: Step) -> None:
        assert isinstance(step.layer, Conv)
        assert step.then is None or isinstance(step.then, Depthwise)
        self._layer, self._then = step.layer, step.then
        gates = [Span.of(step.layer.gate)] if step.layer.gate else []
        super().__init__(step, [*step.layer.sources, *gates])

    def formula_macros(self) -> Macros:
        layer, code = self._layer, self.code
        is_early = is_activation(layer.formula) and layer.target.type is not FLOAT32
        early = layer.formula if is_early else OWN
        macros = _conv_macros(self.step, layer) | clamp_macros(early) | code.activation(early)
        if self._then:
            return macros | depthwise_macros(self._then, code)
        return macros | code.finish(OWN if early is layer.formula else layer.formula, layer.target)

    def arguments(self) -> list[Argument]:
        """The last is where it stores a result that it also filters."""
        layer = self._layer
        return [
            conv_weights(layer),
            conv_biases(layer),
            depthwise_filters(self._then) if self._then else None,
            Span.of(layer.target) if self.step.stores_both else None,
        ]

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        return [self.kernel(tile, card) for tile in choose_tiles(self.step, images, card, most)]

    def kernel(self, tile: AnyTile, card: Card) -> Kernel:
        shape = Shape.of(self.step)
        if isinstance(tile, Tile):
            source, macros = _SOURCE, _tile_macros(tile, shape, card)
        else:
            source, macros = _STATIONARY, tile.macros(shape)
            macros |= warpgroup_macros(shape.operands, card.capability, 8 * tile.chunks)
        blocks = partial(tile.grid, shape)
        return Kernel(self.program(source, macros), blocks, tile.threads, tile.shared_bytes)


def _conv_macros(step: Step, layer: Conv) -> Macros:
    """The kernel counts its input in chunks of 16 bytes, which in int8 are two of a tensor's."""
    sources, pairs = layer.sources, layer.lanes // 8
    zeros = [span.tensor.type.zero for span in sources]
    return window_macros(layer.window) | {
        "IN_HEIGHT": sources[0].tensor.height,
        "IN_WIDTH": sources[0].tensor.width,
        "IN_CHUNKS": sum(span.chunks for span in sources) // pairs,
        "SOURCES": len(sources),
        "SOURCE_CHUNKS": ", ".join(str(span.chunks // pairs) for span in sources),
        "SOURCE_PITCHES": ", ".join(str(span.tensor.pitch // pairs) for span in sources),
        "SOURCE_ZEROS": ", ".join(hex(0x01010101 * zero) for zero in zeros),
        "ZERO_POINTS": int(any(zeros)),
        "INT8": int(layer.operands == "int8"),
        "FLOAT_RESULTS": int(layer.target.type is FLOAT32),
        "GATED": int(layer.gate is not None),
        "DEPTH_GROUP": depth_group(layer),
        "SUM_START": int(sum_start(layer).view(np.int32)),
        "HEIGHT": layer.target.height,
        "WIDTH": layer.target.width,
        "DEPTHWISE": int(step.then is not None),
        "STORE_BOTH": int(step.stores_both),
    }


def _tile_macros(tile: Tile, shape: Shape, card: Card) -> Macros:
    macros: Macros = {
        "WARPS_DOWN": tile.warps_down,
        "WARPS_ACROSS": tile.warps_across,
        "WARP_ROWS": tile.warp_rows,
        "WARP_CHUNKS": tile.warp_chunks,
        "SLICE": tile.slice,
        "STAGES": tile.stages,
        "AHEAD": tile.ahead,
        "SHARED_BYTES": tile.shared_bytes,
        "RESIDENT_BLOCKS": tile.resident,
        "STORE_BATCH": 4 if shape.terms and not shape.axes else 1,
        "PERSISTENT": int(tile.persistent),
        "WARPGROUPS": int(tile.warpgroups),
        "ASYNC_COPIES": int(card.async_copies),
    }
    if tile.warpgroups:
        macros |= warpgroup_macros(shape.operands, card.capability, 8 * tile.warp_chunks)
    else:
        macros |= warp_macros(shape.operands, card.capability)
    return macros | (tile.patch.macros() if tile.patch else {})
