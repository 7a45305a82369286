"""softmax(scale · Q Kᵀ) V, for many heads, in one kernel whose scores stay in registers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.instructions import warp_macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer, Step
from ssdserve.models.engines.fused.tensors import Tensor, ceil_div

_SOURCE = Path(__file__).with_suffix(".cu")
MOST_HEAD_CHUNKS = 32
_SHARED_BYTES = 48 * 1024  # which every card gives without being asked


@dataclass(frozen=True)
class TokenRows:
    """Where each head's queries, keys, values or results lie. A token is a run of whole chunks."""

    tensor: Tensor
    starts: tuple[tuple[int, int], ...]  # for each head, the pixel and chunk of its first token
    step: int  # in pixels, from one token to the next
    count: int
    chunks: int


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    """A window or an area counts as another head."""

    queries: TokenRows
    keys: TokenRows
    values: TokenRows
    results: TokenRows  # in a tensor of the target's shape
    scale: float  # positive

    @property
    def inputs(self) -> list[Tensor]:
        return [self.queries.tensor, self.keys.tensor, self.values.tensor]


class AttentionLauncher(Launcher):
    def __init__(self, step: Step) -> None:
        assert isinstance(step.layer, Attention)
        self._layer = step.layer
        super().__init__(step)

    def formula_macros(self) -> Macros:
        layer = self._layer
        macros: Macros = {
            "QUERIES": layer.queries.count,
            "KEYS": layer.keys.count,
            "KEY_CHUNKS": layer.keys.chunks,
            "VALUE_CHUNKS": layer.values.chunks,
            "LOG2_SCALE": f"{layer.scale * np.log2(np.e):.9e}f",
        }
        roles = {"QUERY": layer.queries, "KEY": layer.keys, "VALUE": layer.values}
        for role, tokens in (roles | {"RESULT": layer.results}).items():
            tensor = tokens.tensor
            starts = np.array(tokens.starts) @ (tensor.chunks, 1)
            macros[f"{role}_START"] = f"({self.code.index(starts, 'head')})"
            macros[f"{role}_PITCH"] = f"({tokens.step * tensor.chunks})"
            macros[f"{role}_IMAGE"] = tensor.pixels * tensor.chunks
        return macros | super().formula_macros()

    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        layer = self._layer
        fragments = images * len(layer.keys.starts) * ceil_div(layer.queries.count, 16)
        if fragments <= 8 * card.multiprocessors or layer.values.chunks + layer.keys.chunks > 16:
            return [self._kernel(card, 1, [4])]
        shapes = (1, [8, 7, 6, 5, 4]), (2, [4]), (2, [2])
        return [self._kernel(card, *each) for each in shapes[:most]]

    def _kernel(self, card: Card, tall: int, choices: list[int]) -> Kernel:
        """A warp has `tall` fragments of 16 queries, and `choices` are for the warps of a block.
        The keys in a tile bear on the bits, so they do not follow the batch."""
        keys, values = self._layer.keys, self._layer.values
        row_bytes = 16 * sum(each.chunks + each.chunks % 2 + 1 for each in (keys, values))
        tiles = [tile for tile in (80, 64, 48, 32, 16) if 2 * tile * row_bytes <= _SHARED_BYTES]
        tile = min(tiles, key=lambda tile: ceil_div(keys.count, tile) * (tile + 12))
        warps_a_head = ceil_div(self._layer.queries.count, 16 * tall)
        warps = min(choices, key=lambda warps: ceil_div(warps_a_head, warps) * (warps + 1))
        registers = min(tall * (tile // 2 + 4 * values.chunks + 2 * keys.chunks) + 40, 255)
        resident = max(512 // registers * 4 // warps, 1)
        macros: Macros = {"TILE": tile, "TALL": tall, "WARPS": warps, "RESIDENT_BLOCKS": resident}
        program = self.program(_SOURCE, macros | warp_macros("fp16", card.capability))
        blocks, heads = ceil_div(warps_a_head, warps), len(keys.starts)
        return Kernel(program, lambda images: (blocks, heads, images), 32 * warps)
