"""The cost model, and the command that fits it."""

import json
from dataclasses import replace

import numpy as np
import pytest

from ssdserve.models.bundle import INPUT
from ssdserve.models.engines.fused.convolution.cost import PRICES, Counted, choose_tiles, rank_tiles
from ssdserve.models.engines.fused.convolution.stationary.tiles import StationaryTile
from ssdserve.models.engines.fused.convolution.tiles import Shape
from ssdserve.models.engines.fused.kernel.launcher import Card
from ssdserve.models.engines.fused.plan import make_plan
from ssdserve.scripts.bench.fit_costs import Timings, as_json, fit, measure, regret
from tests.models.fused.graphs import Builder

H100, L4 = Card(132, 232448, 90), Card(58, 101376, 89, 2.04, 300)


@pytest.fixture(scope="module")
def steps():
    """A shallow product that memory limits, a narrow window, and a deep one."""
    net = Builder(160, 160)
    x = net.relu(net.conv(net.relu(net.conv(INPUT, 32, 3)), 32))
    x = net.relu(net.conv(net.relu(net.conv(x, 32, 3)), 256, 3, 4))
    return [make_plan(net.bundle([net.relu(net.conv(x, 256, 3))])).steps[i] for i in (1, 2, 4)]


def nanoseconds(step, card):
    return rank_tiles(Shape.of(step), 12, card)[1][0]


def test_times_follow_the_card_s_bandwidth_and_clock(steps):
    shallow, _, deep = steps
    wider, faster = replace(L4, gigabytes_a_second=600), replace(L4, gigahertz=2 * L4.gigahertz)
    assert nanoseconds(shallow, L4) > 12 * Shape.of(shallow).moved_bytes / L4.gigabytes_a_second
    assert nanoseconds(shallow, wider) < 0.6 * nanoseconds(shallow, L4)
    assert nanoseconds(shallow, faster) > 0.95 * nanoseconds(shallow, L4)
    assert nanoseconds(deep, wider) > 0.9 * nanoseconds(deep, L4)
    assert nanoseconds(deep, faster) < 0.7 * nanoseconds(deep, L4)


def test_narrow_windows_take_the_stationary_kernel_where_there_is_one(steps):
    assert isinstance(choose_tiles(steps[1], 32, H100)[0], StationaryTile)
    assert not any(isinstance(tile, StationaryTile) for tile in choose_tiles(steps[1], 32, L4, 3))


def test_the_fit_finds_prices_that_explain_the_times(steps):
    old = np.ravel([*PRICES.values()])
    true = old * np.random.default_rng(0).lognormal(0, 0.7, len(old))
    shapes = [(Shape.of(step), images) for step in steps for images in (1, 12, 32)]
    works = [Counted(s, rank_tiles(s, n, H100)[0][::8]).work(n, H100) for s, n in shapes]
    timings = [Timings(work, work.nanoseconds(true)) for work in works]
    new = np.ravel([*json.loads(as_json(fit(timings, old))).values()])

    def error(prices):
        return np.std(
            [np.log(each.work.nanoseconds(prices) / each.nanoseconds) for each in timings]
        )

    assert error(new) < error(old) / 3
    assert regret(timings, new) < regret(timings, old)


@pytest.mark.kernels
def test_tiles_are_timed_on_the_card():
    timings = list(measure(Builder(4, 4).bundle([INPUT]), count=2, batches=[1]))
    assert [len(each.nanoseconds) for each in timings] == [2]
    assert (timings[0].nanoseconds > 0).all()
