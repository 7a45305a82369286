"""Writes a layer's formula as the macros that output.cuh and product.cuh expand."""

from collections.abc import Callable
from functools import cache
from itertools import permutations

import numpy as np

from ssdserve.models.engines.fused.formulas import (
    ERF,
    GELU,
    MAXIMUM,
    MINIMUM,
    OWN,
    PRODUCT,
    SIGMOID,
    SUM,
    Constant,
    Formula,
    Operation,
    Own,
    Reduction,
    reductions,
)
from ssdserve.models.engines.fused.tensors import (
    Operand,
    Read,
    Span,
    Tensor,
    ceil_div,
    whole_chunks,
)

HALF_MAX = 65504.0  # as a bound of a clamp, no bound
Macros = dict[str, int | str]


def as_clamp(formula: Formula) -> tuple[float, float] | None:
    """The bounds, if it only clamps its layer's result, which is quickest done on halves."""
    if formula == OWN:
        return -HALF_MAX, HALF_MAX
    if not isinstance(formula, Operation) or formula.code not in (MAXIMUM, MINIMUM):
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
        self._addresses: dict[object, str] = {}
        self._tables: dict[str, str] = {}  # names, by content

    def activation(self, formula: Formula) -> Macros:
        """For a formula of a value and its channel alone."""

        def read(leaf: Formula) -> str:
            assert isinstance(leaf, Constant)
            return f"floats({self._address(leaf, _lanes(leaf))})[channel]"

        return {} if as_clamp(formula) else {"ACTIVATION": _expression(formula, read)}

    def function(self, formula: Formula, channels: int, threads_a_pixel: int = 1) -> str:
        """For a prologue, or a formula with reductions: a lambda that takes an image, a row and a
        column, does the reductions, and returns a lambda from a chunk to its Lanes."""
        names: dict[Formula, str] = {}
        statements: dict[str, str] = {}  # names, by content

        def by_chunk(part: Formula, width: int) -> str:
            terms, value = self._terms(part, names)
            return (
                "[=, &inputs](int chunk) { const Position at{image, y, x, chunk}; "
                f"const Lanes terms[] = {{{terms}}}; "
                f"return each_lane<{width}>(chunk, [&](int lane) {{ return {value}; }}); }}"
            )

        for each in reductions(formula):
            settings = f"{int(each.kind == 'max')}, {each.width}, {threads_a_pixel}"
            code = f"reduce_channels<{settings}>({by_chunk(each.argument, each.width)})"
            names[each] = statements.setdefault(code, f"reduced{len(statements)}")
        body = "".join(f"const float {name} = {code}; " for code, name in statements.items())
        return f"[&](int image, int y, int x) {{ {body}return {by_chunk(formula, channels)}; }}"

    def finish(self, formula: Formula, target: Tensor) -> Macros:
        """For the formula that ends a layer, which has no reductions. Call it last."""
        macros: Macros = {}
        if formula != OWN:
            terms, value = self._terms(formula, {})
            macros = {"FORMULA": value, "TERMS": terms, "CHANNELS": target.channels}
        return macros | {"TABLES": " ".join(self._declarations()), "INPUTS": len(self.inputs) or 1}

    def index(self, table: np.ndarray, variable: str) -> str:
        """`table[variable]`, by arithmetic where that gives the same."""
        if line := _arithmetic(table, variable):
            return line
        start, last = np.flatnonzero(table >= 0)[[0, -1]]
        if line := _arithmetic(table[start : last + 1], f"{variable} - {start}"):
            return f"(unsigned({variable} - {start}) <= {last - start} ? {line} : -1)"
        content = ",".join(map(str, table.tolist()))
        return f"{self._tables.setdefault(content, f'table{len(self._tables)}')}[{variable}]"

    def _declarations(self) -> list[str]:
        return [f"__device__ const int {n}[] = {{{v}}};" for v, n in self._tables.items()]

    def _terms(self, formula: Formula, names: dict[Formula, str]) -> tuple[str, str]:
        """The chunks that it reads, and its value in one lane."""
        terms: dict[str, int] = {}

        @cache
        def read(leaf: Formula) -> str:
            if isinstance(leaf, Reduction):
                return names[leaf]
            return f"terms[{terms.setdefault(self._read(leaf), len(terms))}].lanes[lane]"

        value = _expression(formula, read)
        return ", ".join(terms) or "{}", value

    def _address(self, key: object, what: Span | np.ndarray) -> str:
        if key not in self._addresses:
            self._addresses[key] = f"inputs.at[{len(self.inputs)}]"
            self.inputs.append(what)
        return self._addresses[key]

    def _read(self, leaf: Formula) -> str:
        if isinstance(leaf, Constant):
            channels, height, width = leaf.values.shape
            address = self._address(leaf, _lanes(leaf))
            return f"read_constant<{height}, {width}, {ceil_div(channels, 8)}>({address}, at)"
        assert isinstance(leaf, Read)
        tensor = leaf.tensor
        if isinstance(leaf, Operand):
            shape = f"{tensor.height}, {tensor.width}, {tensor.pitch}"
            pixel = f"{self.index(leaf.rows, 'at.y')}, {self.index(leaf.columns, 'at.x')}"
            places, index = leaf.channels, self.index
        else:  # the image is read as one long pixel
            shape, pixel = f"1, 1, {tensor.pixels * tensor.pitch}", "0, 0"
            channels, pixels = np.divmod(leaf.elements, tensor.pixels)
            places = np.where(leaf.elements < 0, -1, pixels * 8 * tensor.pitch + channels)
            index = self._offset
        address = self._address(tensor, Span.of(tensor))
        head = f"<{tensor.type.name}, {shape}>({address}, at.image, {pixel}"
        if (chunks := whole_chunks(places)) is not None:
            return f"read_chunk{head}, {index(chunks, 'at.chunk')})"
        spare = [(0, -len(places) % 8)] + [(0, 0)] * (places.ndim - 1)
        channel = index(np.pad(places, spare, "edge"), "channel")
        return f"read_lanes{head}, at.chunk, [&](int channel) {{ return {channel}; }})"

    def _offset(self, table: np.ndarray, variable: str) -> str:
        """`table[variable, at.y, at.x]`, as a sum of one term for each if it can be."""
        first = np.unravel_index(table.astype(np.uint32).argmin(), table.shape)
        least = table[first]
        lines = table[:, first[1], first[2]], table[first[0], :, first[2]], table[first[:2]]
        steps = [np.where(line < 0, -1, line - least) for line in lines[1:]]
        own, down, across = np.ix_(lines[0], *steps)
        if (np.where((own | down | across) < 0, -1, own + down + across) == table).all():
            terms = map(self.index, (*steps, lines[0]), ("at.y", "at.x", variable))
            return f"offset_of({', '.join(terms)})"
        values = np.ascontiguousarray(table.transpose(1, 2, 0), np.int32)
        address = self._address(values.tobytes(), values)
        return f"integers({address})[(at.y * {table.shape[2]} + at.x) * {len(table)} + {variable}]"


def _arithmetic(table: np.ndarray, variable: str) -> str | None:
    places, first = np.arange(len(table)), table[0]
    repeats = int((table == first).sum())
    step = table[repeats % len(table)] - first
    fits = (first + places // repeats * step == table).all()
    return f"{first} + int(unsigned({variable}) / {repeats}) * {step}" if fits else None


def _expression(formula: Formula, read: Callable[[Formula], str]) -> str:
    if isinstance(formula, float):
        return _literal(formula)
    if isinstance(formula, Own):
        return "own"
    if not isinstance(formula, Operation):
        return read(formula)
    if formula.code == PRODUCT and (code := _as_gelu(formula, read)):
        return code
    terms = [_expression(each, read) for each in formula.arguments]
    if formula.code == PRODUCT:
        for value, gate in (terms, terms[::-1]):
            if gate == SIGMOID.format(value):
                return f"silu({value})"
    return formula.code.format(*terms)


def _as_gelu(product: Formula, read: Callable[[Formula], str]) -> str | None:
    """If it is a multiple of x · (1 + erf(x / √2)), in any order."""
    scale, factors = _factors(product)
    for x, gate in permutations(factors) if len(factors) == 2 else ():
        match gate:
            case Operation(code, (1.0, Operation() as erf) | (Operation() as erf, 1.0)):
                if code != SUM or erf.code != ERF:
                    continue
                slope, inner = _factors(erf.arguments[0])
                value = _expression(x, read)
                is_root_half = abs(slope - 0.5**0.5) < 1e-4
                if is_root_half and [_expression(each, read) for each in inner] == [value]:
                    return PRODUCT.format(_literal(2 * scale), GELU.format(value))
    return None


def _factors(formula: Formula) -> tuple[float, list[Formula]]:
    """The product of those that are numbers, and the others."""
    if isinstance(formula, Operation) and formula.code == PRODUCT:
        (a, left), (b, right) = map(_factors, formula.arguments)
        return a * b, left + right
    return (formula, []) if isinstance(formula, float) else (1.0, [formula])


def _literal(value: float) -> str:
    return f"({np.nan_to_num(np.float32(value)):.9e}f)"


def _lanes(constant: Constant) -> np.ndarray:
    """float32 [height, width, whole chunks of channels]."""
    values = constant.values.transpose(1, 2, 0).astype(np.float32)
    return np.ascontiguousarray(np.pad(values, ((0, 0), (0, 0), (0, -values.shape[2] % 8)), "edge"))
