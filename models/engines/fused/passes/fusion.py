"""Moves each formula into a neighbouring layer, so that it needs no kernel and no memory."""

from collections import Counter
from dataclasses import replace

from ssdserve.models.engines.fused.formulas import Constant, Formula, leaves, operands, substitute
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import Operand, Tensor

_MOST_LEAVES = 96  # substitution repeats shared terms, so a formula could grow exponentially


def fuse_formulas(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    """Also drops the layers that `outputs` do not need."""
    layers = _needed(layers, outputs)
    # An activation is better done once by its convolution than for every pixel that it is
    # upsampled to, so formulas that are read through a rearrangement wait for the second round.
    for rearranged in (False, True):
        layers = _into_makers(_into_readers(layers, outputs, rearranged), outputs)
    return layers


def count_readers(layers: list[Layer], outputs: set[Tensor]) -> Counter[Tensor]:
    return Counter([*outputs, *(tensor for layer in layers for tensor in set(layer.reads))])


def _needed(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    wanted = set(outputs)
    for layer in reversed(layers):
        if layer.target in wanted:
            wanted.update(layer.reads)
    return [layer for layer in layers if layer.target in wanted]


def _into_readers(layers: list[Layer], outputs: set[Tensor], rearranged: bool) -> list[Layer]:
    """A map that only one other map reads becomes a term of that."""
    by_target = {layer.target: layer for layer in layers}
    readers: dict[Tensor, set[Tensor]] = {}
    for layer in layers:
        for tensor in layer.reads:
            readers.setdefault(tensor, set()).add(layer.target)
    for tensor in reversed(list(by_target)):
        maker = by_target[tensor]
        if not isinstance(maker, Map) or tensor in outputs or len(readers[tensor]) > 1:
            continue
        (target,) = readers[tensor]
        reader = by_target[target]
        uses = [each for each in operands(reader.formula) if each.tensor is tensor]
        if not isinstance(reader, Map) or not all(
            use.is_whole or (rearranged and min(map(min, use.tables)) >= 0) for use in uses
        ):
            continue
        terms = {use: _seen_through(maker.formula, use) for use in uses}
        formula = _replaced(reader.formula, terms)
        if len(list(leaves(formula))) <= _MOST_LEAVES:
            by_target[target] = replace(reader, formula=formula)
            for source in by_target.pop(tensor).reads:
                readers[source] = readers[source] - {tensor} | {target}
    return list(by_target.values())


def _replaced(formula: Formula, terms: dict[Operand, Formula]) -> Formula:
    return substitute(formula, lambda x: terms.get(x, x) if isinstance(x, Operand) else x)


def _seen_through(formula: Formula, use: Operand) -> Formula:
    def move(leaf: Formula) -> Formula:
        if isinstance(leaf, Operand):
            tables = zip(leaf.tables, use.tables, strict=True)
            return Operand(leaf.tensor, *(inner[outer] for inner, outer in tables))
        if isinstance(leaf, Constant):
            values = leaf.values
            for axis, table in enumerate(use.tables):
                values = values.take(table, axis) if values.shape[axis] > 1 else values
            return Constant(values)
        return leaf

    return formula if use.is_whole else substitute(formula, move)


def _into_makers(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    """A map joins the latest layer whose whole result it alone reads, which takes its place."""
    readers = count_readers(layers, outputs)
    done: dict[Tensor, Layer] = {}
    for layer in layers:
        uses = operands(layer.formula) if isinstance(layer, Map) else []
        hosts = {use.tensor for use in uses if readers[use.tensor] == 1}
        hosts -= {use.tensor for use in uses if not use.is_whole}
        found = [done[t] for t in done if t in hosts and not isinstance(done[t], Map)]
        done[layer.target] = _joined(done.pop(found[-1].target), layer) if found else layer
    return list(done.values())


def _joined(maker: Layer, reader: Layer) -> Layer:
    uses = [use for use in operands(reader.formula) if use.tensor is maker.target]
    formula = _replaced(reader.formula, dict.fromkeys(uses, maker.formula))
    return replace(maker, target=reader.target, formula=formula)
