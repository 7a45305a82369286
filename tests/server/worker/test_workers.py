"""Two workers: on the CPU, and on one card named twice."""

import pytest

from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.server.rig import GPU, JPEG, refusal, running, tagged


@pytest.mark.parametrize(
    "device",
    [
        pytest.param(("--use-gpu", "no", "--workers", 2), id="cpu"),
        pytest.param((*GPU, "--gpus", "0,0"), id="gpu", marks=pytest.mark.kernels),
    ],
)
def test_work_goes_to_the_least_loaded_and_one_may_die(
    tmp_path, tiny_model, kernel_environment, device
):
    with running(tmp_path, "--model", tiny_model, *device, env=kernel_environment) as rig:
        workers = {worker.pid: worker for worker in rig.workers()}
        assert len(workers) == rig.metric("workers") == 2
        first, *others = (rig.client.detect(JPEG, **EVERY_BOX)[0] for _ in range(4))
        for other in others:
            assert_same(rows(other.detections), rows(first.detections))
        assert {pid for pid, _ in rig.batches()} == workers.keys()

        with rig.held() as stuck, rig.flag("cold"):
            for _ in range(6):
                rig.send(tagged("free")).result()
            (busy, _), *rest = rig.batches()
            assert {pid for pid, _ in rest} == workers.keys() - {busy}
            workers[busy].kill()
            assert refusal(stuck)[1] == "unavailable"
            rig.wait_for("workers", 1)
            assert rig.health() == "SERVING"
            assert all(rig.send(JPEG).result().results for _ in range(4))
        rig.wait_for("workers", 2)


@pytest.mark.kernels
def test_all_cards(tmp_path, tiny_model, kernel_environment):
    import cupy

    flags = "--model", tiny_model, "--engine", "fused", "--gpus", "all"
    with running(tmp_path, *flags, env=kernel_environment) as rig:
        assert len(rig.workers()) == cupy.cuda.runtime.getDeviceCount()
        assert rig.client.list_models().device != "cpu"
