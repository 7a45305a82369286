"""Which engine a bundle gets, and what the user is told."""

import logging
import threading
from dataclasses import replace

import msgspec
import numpy as np
import onnxruntime
import pytest

from ssdserve.errors import SetupError
from ssdserve.models.bundle import INPUT
from ssdserve.models.fused import engine, launchers
from ssdserve.models.runners.cpu import CpuRunner
from ssdserve.models.runners.gpu import open_runner, plan_smaller_batches
from ssdserve.models.runners.half import to_half
from ssdserve.models.runners.sample import Sample
from tests.conftest import HAS_GPU
from tests.models.fused.checks import assert_agrees, noise
from tests.models.fused.graphs import Builder, small_v1, small_v2


def uncovered():
    net = Builder(16, 16)
    return net.bundle([net.node("Sin", net.conv6(INPUT, 8, 3, 2))])


def overflowing():
    net = Builder(16, 16)
    x = net.conv(net.conv(INPUT, 8, 3, 2, gain=1e3), 8, gain=1e3)
    return net.bundle([net.conv(x, 8, 3, gain=1e-3)])


def in_fp32():
    bundle = small_v2()
    return replace(bundle, manifest=msgspec.structs.replace(bundle.manifest, precision="fp32"))


def test_a_broken_network_is_a_setup_error():
    with pytest.raises(SetupError, match="cannot load the network of generated"):
        CpuRunner(replace(small_v1(), network=b"not ONNX"), threads=1)


def test_the_half_network_takes_and_gives_halves():
    bundle = small_v2()
    images = noise(bundle, 2)
    session = onnxruntime.InferenceSession(
        to_half(bundle.network), providers=["CPUExecutionProvider"]
    )
    outputs = session.run(None, {INPUT: images.astype(np.float16)})
    for found, expected in zip(outputs, CpuRunner(bundle, 1).run(images), strict=True):
        assert found.dtype == np.float16
        np.testing.assert_allclose(found, expected, atol=0.03)


def test_the_sample_notices_one_wrong_value():
    bundle = small_v1()
    sample = Sample(bundle)
    boxes, scores = CpuRunner(bundle, 1).run(sample.images)
    assert sample.disagreement(boxes, scores.astype(np.float16)) is None
    boxes[1, -1, 0] += 8
    assert "boxes on a sample move by up to" in sample.disagreement(boxes, scores)
    scores[0, -1, -1] += 2
    assert "scores on a sample move by up to" in sample.disagreement(boxes, scores)
    boxes[0, 0, 0] = np.nan
    assert "boxes overflow" in sample.disagreement(boxes, scores)


def test_raw_values_that_change_no_box_are_not_held_against_an_engine():
    bundle = small_v1()
    head = msgspec.structs.replace(bundle.manifest.head, activation="softmax")
    bundle = replace(bundle, manifest=msgspec.structs.replace(bundle.manifest, head=head))
    sample = Sample(bundle)
    boxes, scores = CpuRunner(bundle, 1).run(sample.images)
    assert sample.disagreement(boxes, scores + 5) is None


@pytest.mark.kernels
def test_a_covered_network_gets_the_fused_engine(stream):
    assert open_runner(small_v1(), "auto", stream, 3).engine == "fused"


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("make", "reason"),
    [(uncovered, "no kernel for Sin"), (in_fp32, "asks for fp32"), (overflowing, "overflow")],
)
def test_insisting_on_the_fused_engine_fails_with_the_reason(make, reason, stream):
    with pytest.raises(SetupError, match=reason):
        open_runner(make(), "fused", stream, 1)


@pytest.mark.kernels
def test_a_wrong_result_is_caught_at_load(stream, monkeypatch):
    right = launchers.depthwise_filters
    monkeypatch.setattr(
        launchers, "depthwise_filters", lambda layer: right(layer)[[1, 0, *range(2, 10)]]
    )
    with pytest.raises(SetupError, match="on a sample move"):
        open_runner(small_v1(), "fused", stream, 3)


@pytest.mark.kernels
def test_an_old_card_is_named(stream, monkeypatch):
    monkeypatch.setattr(engine.runtime, "getDeviceProperties", lambda _: {"major": 7, "minor": 5})
    with pytest.raises(SetupError, match=r"this card has 7\.5"):
        open_runner(small_v1(), "fused", stream, 1)


@pytest.mark.kernels
@pytest.mark.skipif(HAS_GPU, reason="needs a machine where the CUDA provider cannot load")
def test_onnx_runtime_never_falls_back_to_the_cpu(stream, caplog):
    with caplog.at_level(logging.INFO), pytest.raises(SetupError, match="ONNX Runtime cannot load"):
        open_runner(uncovered(), "auto", stream, 1)
    assert "not the fused engine: it has no kernel for Sin" in caplog.text


@pytest.mark.kernels
@pytest.mark.skipif(HAS_GPU, reason="needs a machine where the CUDA provider cannot load")
@pytest.mark.parametrize("capability", ["100", "103"])
def test_a_card_that_onnx_runtime_has_no_code_for_is_named(capability, stream, monkeypatch):
    monkeypatch.setattr("cupy.cuda.Device.compute_capability", capability)
    with pytest.raises(SetupError, match=rf"has no code for this card \(sm_{capability}\)"):
        open_runner(uncovered(), "auto", stream, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "dtype", "logged"),
    [
        (uncovered, np.float16, "Sin"),
        (in_fp32, np.float32, "fp32"),
        (overflowing, np.float32, "runs in fp32"),
    ],
)
def test_other_networks_run_in_onnx_runtime(make, dtype, logged, stream, caplog):
    bundle = make()
    with caplog.at_level(logging.INFO):
        runner = open_runner(bundle, "auto", stream, 3)
    assert (runner.engine, runner.input.dtype) == ("onnxruntime", dtype)
    assert logged in caplog.text
    for seed, count in enumerate((3, 1, 2, 3)):  # a replayed graph must see each new input
        assert_agrees(runner, bundle, noise(bundle, count, seed), stream)


@pytest.mark.gpu
def test_onnx_runtime_answers_rightly_while_it_plans_smaller_batches(stream, caplog):
    bundle = uncovered()
    runner = open_runner(bundle, "auto", stream, 9)
    assert runner.sizes == [9]
    plan_smaller_batches([runner], while_serving=True)
    (planner,) = (thread for thread in threading.enumerate() if thread.name == "planner")
    while planner.is_alive():
        assert_agrees(runner, bundle, noise(bundle, 3), stream)
    assert runner.sizes == [1, 2, 4, 8, 9], caplog.text
    for count in (*runner.sizes, 5):
        assert_agrees(runner, bundle, noise(bundle, count, seed=count), stream)


@pytest.mark.gpu
def test_in_a_caller_s_process_no_batch_is_planned_later(stream):
    runner = open_runner(uncovered(), "auto", stream, 12)
    plan_smaller_batches([runner], while_serving=False)
    assert runner.sizes == [1, 8, 12]
