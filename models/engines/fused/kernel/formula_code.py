"""Writes a layer's formula as the macros that output.cuh and product.cuh expand."""

from collections.abc import Callable

import numpy as np

from ssdserve.models.engines.fused.formulas import (
    MAXIMUM,
    MINIMUM,
    OWN,
    PRODUCT,
    SIGMOID,
    Call,
    Constant,
    Formula,
)
from ssdserve.models.engines.fused.tensors import Operand, Span, Tensor, ceil_div

HALF_MAX = 65504.0  # as a bound of a clamp, no bound
Macros = dict[str, int | str]


def as_clamp(formula: Formula) -> tuple[float, float] | None:
    """The bounds, if it only clamps its layer's result, which is quickest done on halves."""
    if formula == OWN:
        return -HALF_MAX, HALF_MAX
    if not isinstance(formula, Call) or formula.code not in (MAXIMUM, MINIMUM):
        return None
    inner, bound = as_clamp(formula.arguments[0]), formula.arguments[1]
    if inner is None or not isinstance(bound, float):
        return None
    pick = max if formula.code == MAXIMUM else min
    return pick(inner[0], bound), pick(inner[1], bound)


def clamp_macros(formula: Formula, prefix: str = "") -> Macros:
    low, high = as_clamp(formula) or (-HALF_MAX, HALF_MAX)
    return {f"{prefix}LOW": _literal(low), f"{prefix}HIGH": _literal(high)}


class FormulaCode:
    """Collects a kernel's `inputs` as it goes: first its sources, then what formulas read."""

    def __init__(self, sources: list[Span]) -> None:
        self.inputs: list[Span | np.ndarray] = list(sources)
        self._tables: dict[str, str] = {}  # names, by content

    def activation(self, formula: Formula) -> Macros:
        """For a formula of a value and its channel alone."""

        def read(leaf: Constant | Operand) -> str:
            assert isinstance(leaf, Constant)
            return f"floats(inputs.at[{self._slot(_lanes(leaf))}])[channel]"

        return {} if as_clamp(formula) else {"ACTIVATION": _expression(formula, read)}

    def finish(self, formula: Formula, target: Tensor) -> Macros:
        """For any formula. Call it last."""
        reads: dict[str, int] = {}
        slots: dict[Tensor | Constant, int] = {}

        def read(leaf: Constant | Operand) -> str:
            key = leaf.tensor if isinstance(leaf, Operand) else leaf
            if key not in slots:
                whole = Span(key, 0, key.chunks) if isinstance(key, Tensor) else _lanes(key)
                slots[key] = self._slot(whole)
            code = self._read(leaf, f"inputs.at[{slots[key]}]")
            return f"terms[{reads.setdefault(code, len(reads))}].lanes[lane]"

        macros: Macros = {}
        if formula != OWN:
            macros = {"FORMULA": _expression(formula, read), "TERMS": ", ".join(reads) or "{}"}
            macros["CHANNELS"] = target.channels
        tables = (f"__device__ const short {n}[] = {{{v}}};" for v, n in self._tables.items())
        return macros | {"TABLES": " ".join(tables), "INPUTS": max(len(self.inputs), 1)}

    def _slot(self, array: Span | np.ndarray) -> int:
        self.inputs.append(array)
        return len(self.inputs) - 1

    def _read(self, leaf: Constant | Operand, address: str) -> str:
        if isinstance(leaf, Constant):
            channels, height, width = leaf.values.shape
            return f"read_constant<{height}, {width}, {ceil_div(channels, 8)}>({address}, at)"
        tensor, channels = leaf.tensor, leaf.channels
        shape = f"<{tensor.height}, {tensor.width}, {tensor.chunks}>"
        pixel = f"{self._index(leaf.rows, 'at.y')}, {self._index(leaf.columns, 'at.x')}"
        chunks = channels[::8] // 8
        whole_chunks = (8 * chunks[:, None] + np.arange(8)).clip(-1).ravel()[: len(channels)]
        if (whole_chunks == channels).all():
            chunk = self._index(chunks, "at.chunk")
            return f"read_chunk{shape}({address}, at.image, {pixel}, {chunk})"
        channel = self._index(np.pad(channels, (0, -len(channels) % 8), "edge"), "channel")
        lanes = f"at.chunk, [](int channel) {{ return {channel}; }}"
        return f"read_lanes{shape}({address}, at.image, {pixel}, {lanes})"

    def _index(self, table: np.ndarray, variable: str) -> str:
        """`table[variable]`, by arithmetic where that gives the same."""
        places, first = np.arange(len(table)), table[0]
        repeats = int((table == first).sum())
        step = table[repeats % len(table)] - first
        if (first + places // repeats * step == table).all():
            return f"{first} + int(unsigned({variable}) / {repeats}) * {step}"
        content = ",".join(map(str, table))
        return f"{self._tables.setdefault(content, f'table{len(self._tables)}')}[{variable}]"


def _expression(formula: Formula, read: Callable[[Constant | Operand], str]) -> str:
    if isinstance(formula, float):
        return _literal(formula)
    if isinstance(formula, Constant | Operand):
        return read(formula)
    if not isinstance(formula, Call):
        return "own"
    terms = [_expression(each, read) for each in formula.arguments]
    if formula.code == PRODUCT:
        for value, gate in (terms, terms[::-1]):
            if gate == SIGMOID.format(value):
                return f"silu({value})"
    return formula.code.format(*terms)


def _literal(value: float) -> str:
    return f"({np.nan_to_num(np.float32(value)):.9e}f)"


def _lanes(constant: Constant) -> np.ndarray:
    """float32 [height, width, whole chunks of channels]."""
    values = constant.values.transpose(1, 2, 0).astype(np.float32)
    return np.ascontiguousarray(np.pad(values, ((0, 0), (0, 0), (0, -values.shape[2] % 8)), "edge"))
