"""From a float bundle and photos to an int8 bundle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.fused.convolution.layers import Conv
from ssdserve.models.engines.fused.passes.int8 import ScaleGroup, find_groups
from ssdserve.models.engines.fused.plan import make_plan
from ssdserve.models.engines.fused.tensors import NotCovered
from ssdserve.models.quantisation.calibration import observe
from ssdserve.models.quantisation.scales import Scale, with_scales
from ssdserve.models.quantisation.sensitivity import ErrorMeter, choose_groups
from ssdserve.models.quantisation.simulation import Simulation

_PRODUCTS_A_BYTE = 60  # that take as long as moving it, on a typical card


@dataclass(frozen=True)
class Quantised:
    bundle: Bundle
    simulated: Bundle  # a float network that rounds as the GPU will
    layers: int  # convolutions and products with weights
    int8_layers: int
    int8_share: float  # of their arithmetic


def quantise(bundle: Bundle, images: Sequence[np.ndarray], every_layer: bool = False) -> Quantised:
    """`images` are network inputs. The most sensitive layers stay in fp16, unless `every_layer`."""
    if bundle.manifest.precision == "fp32":
        raise SetupError("int8 leaves some layers in fp16, and this network needs fp32")
    bundle = with_scales(bundle, {})
    try:
        plan = make_plan(bundle)
    except NotCovered as reason:
        raise SetupError(f"int8 needs the fused engine, and {reason}") from reason
    groups, simulation = find_groups(plan.steps, plan.origins), Simulation(bundle)
    if not groups:
        raise SetupError("no layer of this network can run in int8")
    seen = observe(bundle, images, _values(groups), simulation.product_inputs)
    scales = dict(seen.scales)
    for names in (plan.origins[t] for group in groups for c in group.convs for t in c.inputs):
        shared = Scale.covering(scales[name] for name in names)  # one tensor has one range
        scales |= {name: Scale(shared.step, shared.zero, scales[name].means) for name in names}

    def scales_for(chosen: Iterable[ScaleGroup]) -> dict[str, Scale]:
        return {name: scales[name] for name in _values(chosen)}

    def error_of(chosen: range) -> float:
        return meter(simulation.bundle(scales_for(groups[i] for i in chosen), seen.means))

    if not every_layer:
        meter, savings = ErrorMeter(bundle, images), [_saving(group) for group in groups]
        groups = [groups[index] for index in choose_groups(savings, error_of)]
    convs = [step.layer for step in plan.steps if isinstance(step.layer, Conv)]
    in_int8, chosen_scales = [conv for group in groups for conv in group.convs], scales_for(groups)
    return Quantised(
        with_scales(bundle, chosen_scales),
        simulation.bundle(chosen_scales, seen.means),
        len(convs),
        len(in_int8),
        _products(in_int8) / _products(convs),
    )


def _values(groups: Iterable[ScaleGroup]) -> set[str]:
    return {name for group in groups for name in group.values}


def _products(convs: Iterable[Conv]) -> int:
    return sum(conv.weights.size * conv.target.pixels for conv in convs)


def _saving(group: ScaleGroup) -> float:
    """In bytes: one for each value that is written or read, and as many as its products take."""
    spans = [span for conv in group.convs for span in conv.sources]
    read = sum(8 * span.chunks * span.tensor.pixels for span in spans)
    written = sum(each.channels * each.pixels for each in {span.tensor for span in spans})
    return read + written + _products(group.convs) / (2 * _PRODUCTS_A_BYTE)
