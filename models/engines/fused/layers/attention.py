"""softmax(scale · Q Kᵀ) V, for many heads, in one kernel whose scores stay in registers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.instructions import warp_macros
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel, Launcher
from ssdserve.models.engines.fused.network import Layer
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
    def formula_macros(self) -> Macros:
        layer = self.step.layer
        assert isinstance(layer, Attention)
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
        """The keys in a tile bear on the bits, so only the warps follow the batch."""
        layer = self.step.layer
        assert isinstance(layer, Attention)
        heads, keys, warps_a_head = (
            len(layer.keys.starts),
            layer.keys,
            ceil_div(layer.queries.count, 16),
        )
        row_bytes = 16 * sum(each.chunks + each.chunks % 2 + 1 for each in (keys, layer.values))
        tiles = [tile for tile in (80, 64, 48, 32, 16) if 2 * tile * row_bytes <= _SHARED_BYTES]
        tile = min(tiles, key=lambda tile: ceil_div(keys.count, tile) * (tile + 12))
        is_busy = images * heads * warps_a_head > 8 * card.multiprocessors
        choices = (8, 7, 6, 5, 4) if is_busy and layer.values.chunks <= 8 else (4,)
        warps = min(choices, key=lambda warps: ceil_div(warps_a_head, warps) * (warps + 1))
        program = self.program(
            _SOURCE, {"TILE": tile, "WARPS": warps} | warp_macros("fp16", card.capability)
        )
        blocks = ceil_div(warps_a_head, warps)
        return [Kernel(program, lambda images: (blocks, heads, images), 32 * warps)]
