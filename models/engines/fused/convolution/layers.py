"""The layers that slide a window over a feature map."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ssdserve.models.engines.fused.formulas import SIGMOID, calls
from ssdserve.models.engines.fused.kernel.formula_code import as_clamp
from ssdserve.models.engines.fused.kernel.instructions import Operands
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import Span, Tensor


@dataclass(frozen=True)
class Window:
    """Each is for down, then across."""

    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0)  # top and left; the target's size implies the others
    dilations: tuple[int, ...] = (1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]


@dataclass(frozen=True, eq=False)
class Conv(Layer):
    """It reads its sources side by side, so a concatenation before it costs no copy."""

    sources: tuple[Span, ...]
    window: Window
    weights: np.ndarray  # [target channels, 8 × the sources' chunks, height, width]
    bias: np.ndarray
    gate: Tensor | None = None  # one pixel, which scales each channel of its one source
    # If the sources are in int8, so are the weights, and these turn each channel's sum to a float.
    scales: np.ndarray | None = None

    @property
    def operands(self) -> Operands:
        return "fp16" if self.scales is None else "int8"

    @property
    def lanes(self) -> int:
        """The channels of a source in 16 bytes."""
        return 8 if self.scales is None else 16

    @property
    def inputs(self) -> list[Tensor]:
        return [span.tensor for span in self.sources] + ([self.gate] if self.gate else [])

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel reads only itself."""
        return self.window == Window() and self.sources[0].tensor.shape[1:] == self.target.shape[1:]

    def weights_by_source(self) -> Iterator[tuple[Span, np.ndarray]]:
        starts = np.cumsum([8 * span.chunks for span in self.sources[:-1]], dtype=int)
        return zip(self.sources, np.split(self.weights, starts, axis=1), strict=True)


@dataclass(frozen=True, eq=False)
class Depthwise(Layer):
    """A window over each channel alone: a depthwise convolution, or pooling."""

    source: Tensor
    window: Window
    kind: Literal["filter", "max", "average"]  # pooling leaves the padding out
    filters: np.ndarray | None = None  # [taps + 1, channels]: the last row is the bias
    chunks: np.ndarray | None = None  # the source's that it filters, unless that is all of them

    @property
    def inputs(self) -> list[Tensor]:
        return [self.source]

    @property
    def float_sums(self) -> bool:
        """Sums in halves cost boxes before SiLU, and over more than nine taps."""
        return self.kind == "filter" and (max(self.window.size) > 3 or calls(self.formula, SIGMOID))

    @property
    def gives_shares(self) -> bool:
        """Whether its filter can give shares of an int8 target's range, which saves two steps of
        rounding. Its formula must do nothing that the ends of that range do not."""
        bounds, kind = as_clamp(self.formula), self.target.type
        if self.kind != "filter" or self.float_sums or not bounds or not kind.step:
            return False
        low, high = (bound / kind.step + kind.zero for bound in bounds)
        return low < 0.5 and high > 254.5
