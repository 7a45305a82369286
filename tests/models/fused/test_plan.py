"""What the fused engine makes of a graph, before any kernel runs."""

from dataclasses import replace
from functools import cache
from itertools import combinations, product

import pytest

from ssdserve.models.bundle import INPUT
from ssdserve.models.engines.fused.convolution.conv import ConvLauncher
from ssdserve.models.engines.fused.convolution.cost import choose_tiles
from ssdserve.models.engines.fused.convolution.layers import Conv
from ssdserve.models.engines.fused.convolution.tiles import (
    Axis,
    Shape,
    possible_tiles,
    resident_blocks,
)
from ssdserve.models.engines.fused.kernel.launcher import Card, Kernel
from ssdserve.models.engines.fused.launchers import make_launcher
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.plan import describe_engine, make_plan
from ssdserve.models.engines.fused.schedule import make_schedule
from tests.models.fused.graphs import Builder
from tests.models.fused.networks import ssd_mobilenet_v1, ssdlite_mobilenet_v2, ssdlite_mobilenet_v3
from tests.models.fused.random_graphs import ACTIVATIONS, random_network, random_transformer
from tests.support.launch_check import SHARED_KIB, check_launchable

MULTIPROCESSORS = {75: 40, 80: 108, 86: 82, 89: 58, 90: 132, 100: 148, 120: 170}


@cache
def steps_of(make):
    return make_plan(make()).steps


def test_mobilenet_v1_has_every_depthwise_layer_fused_and_its_heads_merged():
    steps = steps_of(ssd_mobilenet_v1)
    assert all(isinstance(step.layer, Conv) for step in steps)
    assert sum(step.then is not None for step in steps) == 13
    assert sum(step.place is not None for step in steps) == 6


@pytest.mark.parametrize("make", [ssd_mobilenet_v1, ssdlite_mobilenet_v2])
def test_no_order_of_the_streams_overwrites_a_live_tensor(make):
    steps = steps_of(make)
    schedule = make_schedule(steps)

    @cache
    def precedes(first, second):
        return any(need == first or precedes(first, need) for need in schedule.needs[second])

    assert len(schedule.buffers) < len(steps) / 2
    for buffer in schedule.buffers:
        for old, new in combinations(buffer, 2):
            (writer,) = (index for index, step in enumerate(steps) if new in step.writes)
            readers = [index for index, step in enumerate(steps) if old in step.reads]
            assert readers
            assert all(precedes(reader, writer) for reader in readers)


@pytest.mark.parametrize("activate", ACTIVATIONS)
def test_activations_residuals_and_joins_need_no_kernel_of_their_own(activate):
    net = Builder(8, 8)
    x = activate(net, net.conv(INPUT, 12))
    y = activate(net, net.conv(activate(net, net.conv(x, 12)), 12, 5, group=12))
    y = activate(net, net.node("Add", x, net.conv(y, 12)))
    steps = make_plan(net.bundle([net.concat(net.channels(x, 3, 9), y)])).steps
    assert len(steps) == 4
    assert not any(isinstance(step.layer, Map) for step in steps)


def test_squeeze_and_excite_writes_no_scaled_copy():
    steps = steps_of(ssdlite_mobilenet_v3)
    assert not any(isinstance(step.layer, Map) for step in steps)
    assert sum(isinstance(step.layer, Conv) and bool(step.layer.gate) for step in steps) == 8


def test_every_random_graph_is_covered():
    assert {describe_engine(random_network(seed)) for seed in range(60)} == {"fused"}


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda net, x: net.node("Atan", x), "no kernel for Atan"),
        (lambda net, x: net.upsample(x, mode="cubic"), "Resize 't1' is not covered"),
        (lambda net, x: net.node("Conv", x, x), "W input is not a constant"),
    ],
)
def test_what_the_kernels_would_get_wrong_is_refused_by_name(layer, reason):
    net = Builder(8, 8)
    line = describe_engine(net.bundle([layer(net, net.conv(INPUT, 8))]))
    assert line.startswith("ONNX Runtime")
    assert reason in line


@pytest.mark.parametrize("architecture", MULTIPROCESSORS)
def test_kernels_launch_on_every_architecture(architecture):
    """Compiles the hungriest kernels. Launch bounds hold the others' registers down too."""
    card = Card(MULTIPROCESSORS[architecture], SHARED_KIB[architecture] * 1024, architecture)
    chosen = [
        (step, tile)
        for step in steps_of(ssd_mobilenet_v1)
        for tile in choose_tiles(step, 32, card, 3)
    ]
    hungriest = {
        *{type(tile): (step, tile) for step, tile in chosen}.values(),  # one of each kernel
        max(chosen, key=lambda pair: pair[1].shared_bytes),
        max(chosen, key=lambda pair: pair[1].rows * pair[1].chunks),
        chosen[0],  # on sm_90, the first layer takes the stationary kernel
    }
    for step, tile in hungriest:
        check_launchable(
            ConvLauncher(step).kernel(tile, card).program.source, [architecture], tile.shared_bytes
        )


@pytest.mark.parametrize("architecture", MULTIPROCESSORS)
def test_the_other_kernels_launch_on_every_architecture(architecture):
    card = Card(MULTIPROCESSORS[architecture], SHARED_KIB[architecture] * 1024, architecture)
    transformers = [step for seed in range(4) for step in make_plan(random_transformer(seed)).steps]
    others = {
        type(step.layer): step
        for step in (*steps_of(ssdlite_mobilenet_v3), *transformers)
        if not isinstance(step.layer, Conv)
    }
    assert len(others) == 9
    for step in others.values():
        check_launchable(make_launcher(step).kernels(1, card)[0].program.source, [architecture])


@pytest.mark.parametrize("architecture", [90, 100, 120])
def test_a_spread_kernel_leaves_room_for_an_even_share_of_its_blocks_and_no_more(architecture):
    card = Card(MULTIPROCESSORS[architecture], SHARED_KIB[architecture] * 1024, architecture)
    plain = Kernel(None, lambda images: (card.multiprocessors // 2, images), 128, 4096)
    for images, share in (1, 1), (2, 1), (3, 2), (9, 5):
        assert plain.shared_bytes_for(images, card) == 4096
        asked = replace(plain, spread=True).shared_bytes_for(images, card)
        assert resident_blocks(card, 128, 32, asked) == share
    assert replace(plain, spread=True).shared_bytes_for(1000, card) == 4096


def test_every_shape_has_a_tile_even_on_the_smallest_card():
    card = Card(40, 1024 * SHARED_KIB[75], 75)
    plain = Shape.of(steps_of(ssd_mobilenet_v1)[1])
    for side, chunks, depth, stride, size in product(
        (1, 2, 3, 19, 160), (1, 5, 32, 161), (1, 9, 160), (1, 2), (3, 5)
    ):
        axis = Axis(side, -(-side // stride), size, stride, size // 2)
        for axes in (None, (axis, axis)):
            shape = replace(plain, sides=(side, side), chunks=chunks, in_chunks=depth, axes=axes)
            assert next(possible_tiles(shape, card), None), shape
