"""Moves each formula into a neighbouring layer, so that it needs no kernel and no memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

from ssdserve.models.engines.fused.formulas import Formula, leaves, operands, reductions, substitute
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.layers.top_k import TopK
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.substitution import seen_through, source_pixels
from ssdserve.models.engines.fused.tensors import Operand, Read, Tensor

_MOST_LEAVES = 96  # substitution repeats shared terms, so a formula could grow exponentially
_NARROW = 4  # channels
_MOST_PROLOGUE_WIDTH = 64  # of a reduction there, which one thread does alone


def fuse_formulas(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    """Also drops the layers that `outputs` do not need."""
    layers = drop_unread(layers, outputs)
    # An activation is better done once by its convolution than for every pixel that it is
    # upsampled to, so formulas that are read through a rearrangement wait for the second round.
    for rearranged in (False, True):
        layers = _into_makers(_into_readers(layers, outputs, rearranged), outputs)
    return layers


def count_readers(layers: list[Layer], outputs: set[Tensor]) -> Counter[Tensor]:
    return Counter([*outputs, *(tensor for layer in layers for tensor in set(layer.reads))])


def drop_unread(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    wanted = set(outputs)
    for layer in reversed(layers):
        if layer.target in wanted:
            wanted.update(layer.reads)
    return [layer for layer in layers if layer.target in wanted]


def _into_readers(layers: list[Layer], outputs: set[Tensor], rearranged: bool) -> list[Layer]:
    """A map becomes a term of the one formula that reads it. It goes into several if it is narrow,
    as a box is, or if each reads its own part."""
    by_target = {layer.target: layer for layer in layers}
    readers: dict[Tensor, set[Tensor]] = {}
    for layer in layers:
        for tensor in layer.reads:
            readers.setdefault(tensor, set()).add(layer.target)
    for tensor in reversed(list(by_target)):
        maker = by_target[tensor]
        if not isinstance(maker, Map) or tensor in outputs:
            continue
        takers = [by_target[each] for each in readers[tensor]]
        if len(takers) > 1 and not (rearranged and _is_cheap_to_repeat(maker, takers)):
            continue
        merged = [_taking_in(each, maker, rearranged) for each in takers]
        if all(merged):
            by_target |= {layer.target: layer for layer in merged if layer}
            for source in by_target.pop(tensor).reads:
                readers[source] = readers[source] - {tensor} | readers[tensor]
    return list(by_target.values())


def _is_cheap_to_repeat(maker: Map, readers: list[Layer]) -> bool:
    tensor = maker.target
    read = sum(prod(use.shape) for each in readers for use in _uses(each.formulas, tensor))
    in_parts = read <= prod(tensor.shape) and not reductions(maker.formula)
    return in_parts or tensor.channels <= _NARROW


def _taking_in(reader: Layer, maker: Map, rearranged: bool) -> Layer | None:
    """Only a map or a prologue takes a formula in. An epilogue would hold its layer up."""
    tensor, is_map = maker.target, isinstance(reader, Map)
    uses = _uses(reader.formulas, tensor)
    if tensor in reader.inputs or (not is_map and _uses([reader.formula], tensor)):
        return None
    if is_map and not rearranged and not all(use.is_whole for use in uses):
        return None
    if widths := [each.width for each in reductions(maker.formula)]:
        if not is_map and max(widths) > _MOST_PROLOGUE_WIDTH:
            return None
        if not all(map(_keeps_reductions, uses)):
            return None
    terms: dict[Formula, Formula] = {use: seen_through(maker.formula, use) for use in uses}
    merged = reader.with_formulas(partial(_replaced, terms=terms))
    return merged if all(len(leaves(each)) <= _MOST_LEAVES for each in merged.formulas) else None


def _uses(formulas: Sequence[Formula], tensor: Tensor) -> set[Read]:
    return {use for formula in formulas for use in operands(formula) if use.tensor is tensor}


def _keeps_reductions(use: Read) -> bool:
    """Whether the reader can do them for itself, and no more often than their own layer would."""
    by_pixel = isinstance(use, Operand) or source_pixels(use) is not None
    return by_pixel and prod(use.shape[1:]) <= use.tensor.pixels


def _replaced(formula: Formula, terms: dict[Formula, Formula]) -> Formula:
    return substitute(formula, lambda part: terms.get(part) if isinstance(part, Read) else None)


def _into_makers(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    """A map joins a layer whose whole result it alone reads, which takes its place. Of several,
    that is the one at the end of the longest chain, since the others can run beside that chain."""
    readers, depths = count_readers(layers, outputs), Counter[Tensor]()
    done: dict[Tensor, Layer] = {}
    for layer in layers:
        is_plain = isinstance(layer, Map) and not reductions(layer.formula)
        uses = operands(layer.formula) if is_plain else []
        hosts = {use.tensor for use in uses if readers[use.tensor] == 1}
        hosts -= {use.tensor for use in uses if not use.is_whole}
        found = [done[t] for t in done if t in hosts and not isinstance(done[t], Map | TopK)]
        if found:
            host = max(reversed(found), key=lambda each: depths[each.target])
            layer = _joined(done.pop(host.target), layer)
        done[layer.target] = layer
        depths[layer.target] = 1 + max((depths[each] for each in layer.reads), default=0)
    return list(done.values())


def _joined(maker: Layer, reader: Layer) -> Layer:
    uses = _uses([reader.formula], maker.target)
    formula = _replaced(reader.formula, dict.fromkeys(uses, maker.formula))
    return replace(maker, target=reader.target, formula=formula)
