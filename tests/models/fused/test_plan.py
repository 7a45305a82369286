"""What the fused engine makes of a graph, before any kernel runs."""

from functools import cache
from itertools import combinations, product

import pytest

from ssdserve.models.bundle import INPUT
from ssdserve.models.fused.cost import choose_tiles, tuned_batches
from ssdserve.models.fused.launchers import program_for
from ssdserve.models.fused.layers import NotCovered, read_network
from ssdserve.models.fused.plan import make_plan
from ssdserve.models.fused.schedule import make_schedule
from ssdserve.models.fused.tiles import Axis, Card, Shape, possible_tiles
from tests.models.fused.graphs import Builder, small_v2, ssd_mobilenet_v1, ssdlite_mobilenet_v2
from tests.support.launch_check import SHARED_KIB, check_launchable

MULTIPROCESSORS = {80: 108, 86: 82, 89: 58, 90: 132, 100: 148, 120: 170}


def plan_of(bundle):
    spec = bundle.manifest.input
    network = read_network(bundle.network, spec.height, spec.width)
    return make_plan(network, len(bundle.anchors), len(bundle.manifest.classes))


@cache
def steps_of(make):
    return plan_of(make()).steps


def test_mobilenet_v1_has_every_depthwise_layer_fused_and_its_heads_merged():
    steps = steps_of(ssd_mobilenet_v1)
    assert all(step.conv for step in steps)
    assert sum(step.depthwise is not None for step in steps) == 13
    assert sum(step.head is not None for step in steps) == 6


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


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda net, x: net.node("HardSwish", x), "no kernel for HardSwish"),
        (lambda net, x: net.conv(x, 8, 3, dilations=[2, 2]), "dilated"),
        (lambda net, x: net.conv(x, 8, 5, group=8), "only for 3×3 depthwise"),
        (lambda net, x: net.conv(x, 8, 3, group=2), "only for 3×3 depthwise"),
        (lambda net, x: net.node("Add", x, x), "not a residual"),
        (lambda net, x: net.node("Add", x, net.node("Relu", x)), "does not directly follow"),
        (
            lambda net, x: net.node("Relu", net.node("Add", x, net.conv(x, 8))),
            "does not directly follow",
        ),
    ],
)
def test_what_the_kernels_would_get_wrong_is_refused(layer, reason):
    net = Builder(8, 8)
    with pytest.raises(NotCovered, match=reason):
        plan_of(net.bundle([layer(net, net.conv(INPUT, 8))]))


@pytest.mark.parametrize("architecture", MULTIPROCESSORS)
def test_kernels_launch_on_every_architecture(architecture):
    """Compiles the hungriest kernels. Launch bounds hold the others' registers down too."""
    card = Card(MULTIPROCESSORS[architecture], SHARED_KIB[architecture] * 1024)
    chosen = [
        (step, tile)
        for step in steps_of(ssd_mobilenet_v1)
        for tile in choose_tiles(step, tuned_batches(64), card)
    ]
    hungriest = {
        max(chosen, key=lambda pair: pair[1].shared_bytes),
        max(chosen, key=lambda pair: pair[1].rows * pair[1].chunks),
    }
    for step, tile in hungriest:
        check_launchable(program_for(step, tile).source, [architecture], tile.shared_bytes)
    alone = next(step for step in steps_of(small_v2) if step.conv is None)
    check_launchable(program_for(alone, None).source, [architecture])


def test_every_shape_has_a_tile_even_on_the_smallest_card():
    card = Card(82, 1024 * min(SHARED_KIB[each] for each in MULTIPROCESSORS))
    for side, chunks, depth, stride in product(
        (1, 2, 3, 19, 160), (1, 5, 32, 161), (1, 9, 160), (1, 2)
    ):
        axis = Axis(side, -(-side // stride), stride, 1)
        for axes in (None, (axis, axis)):
            shape = Shape(side * side, chunks, depth, 1, axes)
            assert next(possible_tiles(shape, card), None), shape
