"""The kernel whose weights stay in shared memory gives the same bits as the general one."""

import random
from dataclasses import replace

import numpy as np
import pytest

from ssdserve.models.bundle import INPUT
from ssdserve.models.engines.choice import run_from_host
from ssdserve.models.engines.fused import engine
from ssdserve.models.engines.fused.convolution import conv
from ssdserve.models.engines.fused.convolution.stationary.tiles import stationary_tiles
from ssdserve.models.engines.fused.convolution.tiles import Shape, possible_tiles
from ssdserve.models.engines.fused.kernel.launcher import Card
from tests.conftest import HAS_GPU
from tests.models.fused.checks import in_int8, noise
from tests.models.fused.graphs import Builder


def windows(seed):
    """Ragged edges, a stride, a dilation, odd and deep depths, a residual, several sources, and a
    joined depthwise layer."""
    net = Builder(29, 44, same_padding=seed % 2, seed=seed)
    x = net.silu(net.conv(INPUT, 24 if seed % 3 else 48, 3, 2))
    y = net.node("Add", x, net.conv(net.silu(net.conv(x, 8, 3, dilation=2)), net.shapes[x][0], 3))
    wide = net.conv(net.concat(x, y), 256 if seed % 2 else 136)
    wide = net.node("PRelu", wide, net.by_channel(wide, 0, 0.5))
    z = net.relu(net.conv(net.channels(wide, 0, 256 if seed % 2 else 64), 16, 3, 1 + seed // 2 % 2))
    joined = net.conv6(x, 24, 3)
    joined = (
        net.depthwise6(joined, 1 + seed // 4 % 2) if seed % 4 else net.pool(joined, "MaxPool", 2, 2)
    )
    return net.bundle([z, wide, joined], columns=7)


def any_window(seed):
    """One layer of any size, stride, dilation and padding on each axis, and any channels."""
    net = Builder(70, 90, seed=seed)
    draw = net.random.integers
    x = net.silu(net.conv(INPUT, int(net.random.choice([8, 13, 32, 48, 80, 128]))))
    size, dilations = draw(1, 5, 2), draw(1, 3, 2)
    strides, reach = draw(1, np.minimum(size, 2) + 1), (size - 1) * dilations
    pads, channels = draw(0, np.tile(reach, 2) + 1), int(draw(1, 50))
    sides = (net.shapes[x][1:] + pads[:2] + pads[2:] - reach - 1) // strides + 1
    weights = np.float32(net.random.normal(0, 0.1, (channels, net.shapes[x][0], *size)))
    given = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    y = net.node("Conv", x, net.constant(weights), shape=(channels, *sides.tolist()), **given)
    return net.bundle([net.relu(y)], columns=1, cell_anchors=1)


def run_in_both_kernels(bundle, images, seed, stream, monkeypatch):
    """Returns the steps that had a stationary tile."""

    def general(step, images, card, most):
        return [next(tile for tile in possible_tiles(Shape.of(step), card) if tile.warp_rows >= 48)]

    def stationary(step, images, card, most):
        if step not in chosen and (tiles := list(stationary_tiles(Shape.of(step), card))):
            chosen[step] = chooser.choice(tiles)._replace(most_blocks=chooser.choice([1, 3]))
        return [chosen[step]] if step in chosen else general(step, images, card, most)

    if not HAS_GPU:
        card = replace(engine.current_card(), capability=90, shared_bytes=227 * 1024)
        monkeypatch.setattr(engine, "current_card", lambda: card)
        monkeypatch.setattr(Card, "overlaps", False)
    if engine.current_card().capability != 90:
        pytest.skip("needs sm_90")
    chooser, chosen, results = random.Random(seed), {}, []
    bundle = in_int8(bundle)[0] if seed % 4 in (1, 2) else bundle
    for choose in (general, stationary):
        monkeypatch.setattr(conv, "choose_tiles", choose)
        runner = engine.FusedRunner(bundle, stream, images)
        results.append(run_from_host(runner, noise(bundle, images), stream))
    for expected, found in zip(*results, strict=True):
        # The emulator rounds as it adds each product, so there the order within a pair shows.
        np.testing.assert_allclose(found, expected, rtol=0, atol=0 if HAS_GPU else 0.03)
    return list(chosen)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "seed", range(8) if HAS_GPU else [1, pytest.param(0, marks=pytest.mark.long)]
)
def test_any_stationary_tile_gives_the_same_bits(seed, stream, monkeypatch):
    steps = run_in_both_kernels(windows(seed), 2, seed, stream, monkeypatch)
    assert len(steps) >= 5
    assert any(step.then for step in steps)


@pytest.mark.long
@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(12))
def test_any_window_gives_the_same_bits(seed, stream, monkeypatch):
    assert len(run_in_both_kernels(any_window(seed), 1, seed, stream, monkeypatch)) >= 2
