"""Workers and front ends that die, hang or run out of memory."""

import subprocess
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from ssdserve import Client
from ssdserve.server.ipc.control import FrontendConfig
from ssdserve.server.supervisor import children
from tests.server.rig import CPU, GPU, JPEG, is_gone, refusal, running, tagged, wait_until

HANG_SECONDS = 4


@pytest.fixture(scope="module")
def fragile_cpu(tmp_path_factory, tiny_model):
    flags = "--model", tiny_model, *CPU, "--frontends", 2
    with running(tmp_path_factory.mktemp("fragile"), *flags) as rig:
        yield rig


@pytest.fixture(scope="module")
def fragile_gpu(tmp_path_factory, tiny_model, kernel_environment):
    flags = "--model", tiny_model, *GPU
    with running(tmp_path_factory.mktemp("fragile"), *flags, env=kernel_environment) as rig:
        yield rig


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.kernels)])
def fragile(request):
    return request.getfixturevalue(f"fragile_{request.param}")


@pytest.fixture(scope="module")
def watchful(tmp_path_factory, tiny_model):
    flags = "--model", tiny_model, *CPU, "--hang-timeout", HANG_SECONDS
    with running(tmp_path_factory.mktemp("watchful"), *flags) as rig:
        yield rig


def deaths(rig):
    return [(e["child"], e["message"]) for e in rig.events() if e["message"].startswith("died")]


def test_a_killed_worker_fails_its_calls_shows_in_health_and_is_replaced(fragile):
    (expected,) = fragile.client.detect(JPEG)
    restarts, (worker,) = fragile.metric("restarts_total", process="worker"), fragile.workers()
    with fragile.flag("cold"):
        with fragile.held() as in_hand:
            queued = fragile.send(JPEG)
            fragile.wait_for("queued_images", 2)
            worker.kill()
            for call in (in_hand, queued):
                assert refusal(call)[:2] == ("UNAVAILABLE", "unavailable")
        fragile.wait_for_health("NOT_SERVING")
        fragile.wait_for("workers", 0)
        assert fragile.health("liveness") == "SERVING"
        assert refusal(fragile.send(JPEG))[:2] == ("UNAVAILABLE", "unavailable")
    assert fragile.client.detect([JPEG])[0] == expected  # it retries across the gap
    assert fragile.client.detect(tagged("hold"))[0] == expected  # a bystander is not blamed
    fragile.wait_for_health()
    assert fragile.metric("restarts_total", process="worker") == restarts + 1
    assert deaths(fragile)[-1] == ("worker", "died: killed by signal 9")


def test_a_death_is_noticed_behind_a_reply_that_was_not_yet_read(fragile_cpu):
    rig = fragile_cpu
    (worker,), frontends = rig.workers(), rig.frontends()
    try:
        with rig.flag("hold"):
            answered = rig.send(tagged("last"))
            wait_until(lambda: "last" in rig.tags())
            unread = rig.send(JPEG)
            rig.wait_for("queued_images", 2)
            for frontend in frontends:
                frontend.suspend()
        wait_until(lambda: not worker.is_running())  # reaped, so its sockets are closed
    finally:
        for frontend in frontends:
            frontend.resume()
    assert answered.result().results[0].detections.detections
    assert refusal(unread)[:2] == ("UNAVAILABLE", "unavailable")
    assert rig.client.detect(JPEG)[0].detections


def test_a_killed_front_end_is_replaced_and_the_worker_lives_on(fragile):
    (expected,) = fragile.client.detect(JPEG)
    workers, frontends = fragile.workers(), fragile.frontends()
    with fragile.held() as in_hand:
        for frontend in frontends:
            frontend.kill()
        assert refusal(in_hand)[0] == "UNAVAILABLE"
    fragile.wait_for_health()
    assert fragile.client.detect(JPEG)[0] == expected
    assert fragile.workers() == workers
    fragile.wait_for("restarts_total", len(frontends), process="frontend")

    def rings():
        with open(f"/proc/{workers[0].pid}/maps") as maps:  # noqa: PTH123
            return len({line.split()[4] for line in maps if "memfd:ssdserve" in line})

    wait_until(lambda: rings() == len(frontends))  # the dead ones' memory is let go


def test_running_out_of_memory_fails_that_work_only(fragile):
    workers = fragile.workers()
    (result,) = fragile.send(tagged("oom")).result().results
    assert (result.error.code, result.error.retryable) == ("out_of_memory", True)
    assert fragile.send(JPEG).result().results[0].detections.detections
    assert fragile.workers() == workers


def test_an_image_that_keeps_killing_the_worker_is_refused_by_every_front_end(fragile):
    restarts = fragile.metric("restarts_total", process="worker")
    with Client(fragile.address, retry_seconds=240) as patient:
        before, killer, after = patient.detect([tagged("a"), tagged("crash"), tagged("b")])
    assert (killer.error.code, killer.error.retryable) == ("quarantined", False)
    assert before.detections == after.detections != []
    assert fragile.metric("restarts_total", process="worker") == restarts + 3

    (old, *_) = fragile.frontends()
    old.kill()  # its successor is told as well
    wait_until(lambda: is_gone(old))
    fragile.wait_for_health()
    with Client(fragile.address, connections=8) as client:
        codes = {client.detect(tagged("crash"))[0].error.code for _ in range(8)}
    assert codes == {"quarantined"}
    assert fragile.metric("restarts_total", process="worker") == restarts + 3


@pytest.mark.gpu
def test_a_sticky_cuda_error_ends_the_worker_and_a_new_one_serves(fragile_gpu):
    (expected,) = fragile_gpu.client.detect(JPEG)
    (worker,) = fragile_gpu.workers()
    assert refusal(fragile_gpu.send(tagged("sticky")))[:2] == ("UNAVAILABLE", "unavailable")
    assert fragile_gpu.client.detect(JPEG)[0] == expected
    assert is_gone(worker)
    assert "assert" in deaths(fragile_gpu)[-1][1].lower()


def test_a_pause_of_the_whole_server_is_no_hang(monkeypatch):
    """On a clock of our own, with a child that says nothing."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(children, "time", clock)
    monkeypatch.setattr(children, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(subprocess, "Popen", partial(silent_process, subprocess.Popen))
    family = children.Children(hang_timeout=1)
    child = family.start(FrontendConfig(settings=None, credentials=None))
    try:
        child.reset_watchdog(0.1)
        for seconds, ticks, hung in ((3600, 1, False), (0.001, 90, False), (0.001, 20, True)):
            for _ in range(ticks):
                clock.now += seconds
                list(family.listen())
            assert (child.failure is not None) == hung
    finally:
        family.end_all()


def silent_process(popen, _command, **settings):
    return popen(["sleep", "600"], **settings)


def test_an_image_that_hangs_the_worker_is_refused_though_its_caller_never_waits(watchful):
    for _ in range(3):
        (worker,) = watchful.workers()
        watchful.clear_journal()
        call = watchful.send(tagged("hang"))
        wait_until(lambda: "hang" in watchful.tags())
        call.cancel()
        behind = watchful.send(JPEG)
        assert refusal(behind)[:2] == ("UNAVAILABLE", "unavailable")
        assert watchful.client.detect(JPEG)[0].detections
        assert is_gone(worker)
    assert ("worker", f"died: hung for {HANG_SECONDS} s") in deaths(watchful)
    assert watchful.send(tagged("hang")).result().results[0].error.code == "quarantined"


def test_a_child_that_reads_nothing_cannot_block_the_supervisor():
    child = children.Child(FrontendConfig(settings=None, credentials=None))
    psutil.Process(child.pid).suspend()
    child.tell(bytes(10_000_000))
    assert child.reap() == "hung, and read none of its messages"


def test_a_hung_front_end_is_replaced(watchful):
    (frontend,) = watchful.frontends()
    frontend.suspend()
    wait_until(lambda: is_gone(frontend))
    watchful.wait_for_health()
    assert watchful.client.detect(JPEG)[0].detections
    assert ("frontend", f"died: hung for {HANG_SECONDS} s") in deaths(watchful)


def test_batches_that_overtake_a_stuck_one_do_not_hide_it(watchful):
    (worker,) = watchful.workers()
    stuck = watchful.send(tagged("stuck"))
    wait_until(lambda: watchful.send(JPEG).exception() or stuck.done())
    assert refusal(stuck)[:2] == ("UNAVAILABLE", "unavailable")
    assert watchful.client.detect(JPEG)[0].detections
    assert is_gone(worker)
