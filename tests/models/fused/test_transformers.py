"""The layers of detection transformers: that they are recognised, and that they are right."""

import random
from dataclasses import replace

import numpy as np
import pytest

from ssdserve.models.bundle import INPUT
from ssdserve.models.engines.choice import run_from_host
from ssdserve.models.engines.fused import engine
from ssdserve.models.engines.fused.engine import FusedRunner
from ssdserve.models.engines.fused.formulas import reductions
from ssdserve.models.engines.fused.kernel.launcher import Card
from ssdserve.models.engines.fused.plan import describe_engine, make_plan
from tests.conftest import HAS_GPU
from tests.models.fused import token_blocks as blocks
from tests.models.fused.checks import assert_agrees, assert_same_bits, noise
from tests.models.fused.graphs import Builder
from tests.models.fused.random_graphs import random_transformer


def kinds_of(bundle):
    return [type(step.layer).__name__ for step in make_plan(bundle).steps]


@pytest.mark.parametrize("block", blocks.ATTENTIONS)
def test_every_spelling_of_attention_is_one_kernel(block):
    for seed in range(12):
        kinds = kinds_of(random_transformer(seed, [block]))
        assert kinds.count("Attention") == 1 and "MatMul" not in kinds, seed


def test_deformable_attention_is_one_kernel_with_its_softmax():
    for seed in range(12):
        bundle = random_transformer(seed, [blocks.deformable_attention])
        assert kinds_of(bundle).count("Sampling") == 1, seed
        assert not any(reductions(step.layer.formula) for step in make_plan(bundle).steps), seed


def test_every_random_transformer_is_covered():
    assert {describe_engine(random_transformer(seed)) for seed in range(40)} == {"fused"}


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(48 if HAS_GPU else len(blocks.TOKEN_BLOCKS) // 3))
def test_random_transformers_agree_with_onnx_runtime(seed, stream, monkeypatch):
    if not HAS_GPU and seed % 2:
        monkeypatch.setattr(engine, "current_card", lambda: Card(40, 64 * 1024, 75))
    bundle = random_transformer(seed)
    runner, images = FusedRunner(bundle, stream, max_batch=2), noise(bundle, 2)
    assert_agrees(runner, bundle, images, stream, tolerance=0.01)
    assert_same_bits(runner, images, [1], stream)


@pytest.mark.kernels
def test_attention_gives_the_same_bits_with_the_taller_warps_of_a_busy_card(stream, monkeypatch):
    """With one multiprocessor, two images keep the card busy and one does not."""
    real = engine.current_card()
    monkeypatch.setattr(engine, "current_card", lambda: replace(real, multiprocessors=1))
    monkeypatch.setattr(engine, "_TRIAL_TILES", 1)
    net = Builder(9, 11)
    tokens = blocks.as_tokens(net, net.conv(INPUT, 8))
    parts = [blocks.heads_of(net, tokens, 8, 1, 24) for _ in range(3)]
    y = blocks.joined_heads(net, blocks.attend(net, random.Random(0), *parts, 24), 24)
    bundle = net.bundle([blocks.as_map(net, y, 24, 9, 11)])
    runner, images = FusedRunner(bundle, stream, max_batch=2), noise(bundle, 2)
    assert_agrees(runner, bundle, images, stream)
    assert_same_bits(runner, images, [1], stream)


@pytest.mark.kernels
@pytest.mark.parametrize(("side", "picked"), [(5, 4), (50, 300)])
def test_the_best_candidates_come_in_order_and_the_first_wins_a_tie(side, picked, stream):
    net = Builder(side, side)
    candidates = blocks.reshape(net, net.channels(INPUT, 0, 1), 0, -1)
    values = net.node("TopK", candidates, net.integers(picked), axis=1)
    net.nodes[-1].output.append("indices")
    net.shapes["indices"] = shape = 1, picked, 1
    indices = net.node("Mul", net.node("Cast", "indices", to=1), blocks.scalar(net, 1.0))
    columns = [
        net.node("Reshape", e, net.integers(0, *shape), shape=shape) for e in (values, indices)
    ]
    both = net.concat(*columns, *columns)
    bundle = net.bundle([both], columns=4, cell_anchors=1, head=lambda x, channels: x)
    images = np.round(noise(bundle, 2) * 64) / 64  # exact in halves, and many are equal
    found = run_from_host(FusedRunner(bundle, stream, max_batch=2), images, stream)[1]
    flat = images[:, 0].reshape(2, -1)
    best = np.argsort(-flat, axis=1, kind="stable")[:, :picked]
    np.testing.assert_array_equal(found[..., 0], np.take_along_axis(flat, best, 1))
    np.testing.assert_array_equal(found[..., 1], best.astype(np.float16))
