"""The fused engine against ONNX Runtime on the CPU."""

import random
from dataclasses import replace

import numpy as np
import pytest

from ssdserve.models.bundle import INPUT
from ssdserve.models.fused import engine
from ssdserve.models.fused.engine import FusedRunner
from ssdserve.models.fused.layers import Conv
from ssdserve.models.fused.tiles import Shape, possible_tiles
from ssdserve.models.runners.gpu import run_from_host
from tests.conftest import HAS_GPU
from tests.models.fused.checks import assert_agrees, noise
from tests.models.fused.graphs import Builder, small_v1, small_v2
from tests.models.fused.networks import NETWORKS, ssdlite_mobilenet_v2
from tests.models.fused.random_graphs import BLOCKS, random_network


def unusual():
    """A stem of stride 1, Pad and Relu nodes, a filter that skips pixels, and a 3×3 head."""
    net = Builder(9, 12)
    x = net.node("Relu", net.conv(INPUT, 8, 5))
    padded = net.node("Pad", x, net.constant(np.int64([0, 0, 1, 0, 0, 0, 0, 2])), shape=(8, 10, 14))
    x = net.conv(padded, 8, 3, 2, group=8, pads=[0] * 4)
    return net.bundle([x], head=lambda x, channels: net.conv(x, channels, 3))


@pytest.mark.kernels
@pytest.mark.parametrize("make", [small_v1, small_v2, unusual])
def test_small_networks_agree_with_onnx_runtime(make, stream):
    bundle = make()
    runner = FusedRunner(bundle, stream, max_batch=3)
    for count in (3, 1, 2):
        assert_agrees(runner, bundle, noise(bundle, count, seed=count), stream)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(24 if HAS_GPU else 4))
def test_any_tile_gives_the_right_result(seed, stream, monkeypatch):
    chooser = random.Random(seed)

    def any_tile(step, buckets, card):
        if not isinstance(step.layer, Conv):
            return [None] * len(buckets)
        tiles = list(
            possible_tiles(Shape.of(step), card if HAS_GPU else replace(card, capability=90))
        )
        wanted = [tile for tile in tiles if tile.warpgroups == (seed % 4 > 1)]
        tile = chooser.choice(wanted or tiles)
        return [replace(tile, most_blocks=min(tile.most_blocks, 3))] * len(buckets)

    monkeypatch.setattr(engine, "choose_tiles", any_tile)
    net = Builder(chooser.randint(30, 50), chooser.randint(30, 50), same_padding=seed % 2)
    x = net.depthwise6(net.conv6(INPUT, 56, 3, 2), 1 + seed % 2)
    x = net.excite(x) if seed % 3 == 0 else x
    bundle = net.bundle([net.depthwise6(net.conv6(x, 136), 2 - seed % 2)], columns=30)
    assert_agrees(FusedRunner(bundle, stream, max_batch=2), bundle, noise(bundle, 2), stream)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [ssdlite_mobilenet_v2, *NETWORKS])
def test_published_architectures_agree_with_onnx_runtime(make, stream):
    bundle = make()
    runner = FusedRunner(bundle, stream, max_batch=2)
    for count in (2, 1):
        assert_agrees(runner, bundle, noise(bundle, count), stream, tolerance=0.02)


@pytest.mark.kernels
def test_an_image_gets_the_same_bits_in_any_batch(stream):
    bundle = small_v1()
    runner, images = FusedRunner(bundle, stream, max_batch=3), noise(bundle, 3)
    together = run_from_host(runner, images, stream)
    alone = run_from_host(runner, images[2:], stream)
    for batch, single in zip(together, alone, strict=True):
        np.testing.assert_array_equal(batch[2:], single)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(60 if HAS_GPU else len(BLOCKS) // 4))
def test_random_graphs_agree_with_onnx_runtime(seed, stream):
    bundle = random_network(seed)
    assert_agrees(FusedRunner(bundle, stream, max_batch=2), bundle, noise(bundle, 2), stream)
