"""Starting and stopping."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ssdserve import Client
from ssdserve.system.cpu_limit import cpu_limit
from tests.server.protocols.scene import self_signed
from tests.server.rig import (
    CPU,
    JPEG,
    PATIENCE,
    children,
    faulty_environment,
    is_gone,
    refusal,
    request,
    running,
    wait_until,
)
from tests.support.image_files import picture, saved

SERVE = [sys.executable, "-P", "-m", "ssdserve", "serve"]


def failed_start(*flags, env=None):
    command = [*SERVE, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=env)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert "ready" not in done.stdout
    return done.stderr


def listening(processes):
    connections = [c for process in processes for c in process.net_connections()]
    return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}


def test_a_port_in_use_is_an_error_even_if_ssdserve_has_it(cpu, tiny_model):
    port = cpu.address.rpartition(":")[2]
    assert "already in use" in failed_start("--model", tiny_model, *CPU, "--port", port)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = other.getsockname()[1]
        for flags in (("--port", port), ("--port", 0, "--metrics-port", port)):
            message = failed_start("--model", tiny_model, *CPU, *flags)
            assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in message


def test_a_host_that_is_no_name_is_an_error(tiny_model):
    assert "cannot listen on a..b:0" in failed_start(
        "--model", tiny_model, "--port", 0, "--host", "a..b"
    )


def test_it_will_not_start_as_an_open_door(tiny_model):
    flags = "--model", tiny_model, *CPU, "--port", 0
    assert "--allow-anonymous" in failed_start(*flags, "--host", "0.0.0.0")
    assert "SSDSERVE_TOKEN is empty" in failed_start(
        *flags, env=os.environ | {"SSDSERVE_TOKEN": ""}
    )


def test_a_key_that_grpc_cannot_use_is_named(tmp_path, tiny_model):
    cert, key = self_signed(tmp_path, "SECP256K1")
    flags = "--model", tiny_model, *CPU, "--port", 0, "--tls-cert", cert, "--tls-key", key
    assert "cannot use this TLS key" in failed_start(*flags)


def test_a_worker_that_cannot_start_ends_the_server_with_its_cause(tiny_model):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    message = failed_start("--model", tiny_model, "--port", 0, "--use-gpu", "yes", env=env)
    assert "Error: no usable GPU" in message


def test_a_worker_that_never_gets_warm_is_given_up(tmp_path, tiny_model):
    (tmp_path / "cold").touch()
    env = faulty_environment(tmp_path) | {"FAULTS_START_SECONDS": "1"}
    assert "hung for 1 s" in failed_start("--model", tiny_model, *CPU, "--port", 0, env=env)


def test_it_listens_on_loopback_and_is_not_healthy_until_warm(tmp_path, tiny_model):
    (tmp_path / "cold").touch()
    command = [*SERVE, "--model", tiny_model, *map(str, CPU), "--port", "0"]
    env = faulty_environment(tmp_path)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            ((host, port),) = wait_until(lambda: listening(children(process.pid, "frontend")))
            assert host.removeprefix("::ffff:") == "127.0.0.1"
            assert "already in use" in failed_start("--model", tiny_model, "--port", port)
            health = [*SERVE[:-1], "health", "--server", f"127.0.0.1:{port}", "--timeout", "60"]
            assert "starting" in subprocess.run(health, capture_output=True, text=True).stderr
            (tmp_path / "cold").unlink()
            assert process.stdout.readline() == f"ready on 127.0.0.1:{port} (cpu)\n"
            with Client(f"127.0.0.1:{port}", retry_seconds=0) as client:
                assert client.detect(JPEG)[0].detections
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("role", "number"),
    [("serve", "SIGHUP"), ("worker", "SIGHUP"), ("worker", "SIGINT"), ("frontend", "SIGTERM")],
)
def test_a_signal_harms_no_process_that_is_still_loading(tmp_path, tiny_model, role, number):
    command = [*SERVE, "--model", tiny_model, *map(str, CPU), "--frontends", "1", "--port", "0"]
    env = faulty_environment(tmp_path) | {"FAULTS_LOADING": role}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:
        try:
            wait_until((tmp_path / "loading").exists)
            (loading,) = children(process.pid, role) or [process]
            loading.send_signal(signal.Signals[number])
            (tmp_path / "loading").unlink()
            awaited = "reloaded" if role == "serve" else "ready on"
            assert any(awaited in line for line in process.stdout)
        finally:
            process.terminate()
            process.stdout.read()
    assert process.returncode == 0


@pytest.mark.parametrize("whole_group", [False, True])
def test_sigterm_answers_every_accepted_request(tmp_path, tiny_model, whole_group):
    # The drain's limit is beyond our patience: nothing that idles may be waited for.
    with running(tmp_path, "--model", tiny_model, *CPU, "--drain-timeout", 600) as rig:
        family = psutil.Process(rig.process.pid).children()
        watch = health_pb2_grpc.HealthStub(rig.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        never = threading.Event()

        def endless():
            yield from (request(JPEG, id=str(number)) for number in range(3))
            never.wait(PATIENCE)

        with rig.held() as holder:
            accepted = [holder, *(rig.send(JPEG, JPEG) for _ in range(5))]
            stream = rig.stub.DetectStream(endless())
            rig.wait_for("queued_images", 14)
            for process in [rig.process, *(family if whole_group else [])]:
                process.terminate()
            assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
            wait_until(lambda: rig.health() == "UNAVAILABLE")
            assert refusal(rig.send(JPEG))[0] == "UNAVAILABLE"
        assert all(call.result().results[0].detections.detections for call in accepted)
        assert [(r.id, len(r.results)) for r in map(next, [stream] * 3)] == [(n, 1) for n in "012"]
        assert refusal(stream)[:2] == ("UNAVAILABLE", "unavailable")
        never.set()
        assert rig.process.wait(PATIENCE) == 0
        assert all(map(is_gone, family))
        assert not [event for event in rig.events() if event["level"] == "error"]


def test_a_drain_that_times_out_says_so_and_the_port_is_free_at_once(tmp_path, tiny_model):
    flags = "--model", tiny_model, *CPU, "--drain-timeout", 1
    with running(tmp_path, *flags) as rig, rig.held() as stuck:
        supervisor = psutil.Process(rig.process.pid)
        rig.process.terminate()
        wait_until(lambda: rig.health() != "SERVING")
        supervisor.suspend()  # it would kill a front end that is 2 s late
        try:
            wait_until(lambda: "unanswered" in rig.log_text())
        finally:
            supervisor.resume()
        assert rig.process.wait(PATIENCE) == 1
        assert refusal(stuck)[0] in ("UNAVAILABLE", "CANCELLED")
        assert "1 images unanswered" in rig.log_text() and "--drain-timeout" in rig.log_text()
    with running(tmp_path, *flags, "--port", rig.address.rpartition(":")[2]) as again:
        assert (again.address, again.health()) == (rig.address, "SERVING")


def test_kill_9_leaves_nothing_and_dev_shm_is_never_used(tmp_path, tiny_model):
    with running(tmp_path, "--model", tiny_model, *CPU, "--frontends", 2) as rig:
        assert rig.client.detect(saved(picture(), "AVIF"))[0].detections
        family = psutil.Process(rig.process.pid).children(recursive=True)
        with rig.held():
            large = {"data": bytes(90_000_000), "format": "PIXEL_FORMAT_RGB"}
            message = request()
            message.images.add(raw=large | {"width": 6000, "height": 5000})
            call = rig.stub.Detect.future(message)
            rig.wait_for("queued_images", 2)
            # Shared memory with no name needs no /dev/shm, and ends with its last process.
            maps = "".join(Path(f"/proc/{each.pid}/maps").read_text() for each in family)
            writable = [line for line in maps.splitlines() if line.split()[1] == "rw-s"]
            assert {line.split()[5] for line in writable if "/" in line} == {"/memfd:ssdserve"}
            for process in family:
                process.suspend()  # as if busy: none may need to notice anything
            rig.process.kill()
            wait_until(lambda: all(map(is_gone, family)))
        assert refusal(call)[0] == "UNAVAILABLE"
    assert len(family) == 4


def cgroups(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ({"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 3),
        ({"sys/fs/cgroup/cpu.max": "10000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "0::/pods/one\n",
                "sys/fs/cgroup/pods/cpu.max": "400000 100000\n",
                "sys/fs/cgroup/pods/one/cpu.max": "max 100000\n",
            },
            4,
        ),
        *(
            (
                {
                    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
                },
                cores,
            )
            for quota, cores in (("-1", 64), ("600000", 6))
        ),
    ],
)
def test_the_cpu_limit_is_read_from_cgroups(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert cpu_limit(cgroups(tmp_path, files)) == cores


@pytest.mark.skipif(cpu_limit() < 2, reason="needs two cores")
@pytest.mark.parametrize(("cores", "memory", "queue_mib"), [(1, "max", 256), (2, 1216 << 20, 32)])
def test_it_sizes_itself_by_the_hosts_limits(tmp_path, tiny_model, cores, memory, queue_mib):
    limits = {"cpu.max": f"{cores}00000 100000\n", "memory.max": f"{memory}\n"}
    cgroups(tmp_path / "root/sys/fs/cgroup", limits)
    env = os.environ | {"FAULTS_ROOT": str(tmp_path / "root")}
    flags = "--model", tiny_model, "--use-gpu", "no"
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        with running(tmp_path, *flags, env=env, frontends=None) as rig:
            assert (len(rig.workers()), len(rig.frontends())) == (cores, 1)
            assert rig.client.list_models().limits.max_queued_bytes == queue_mib << 20
            assert rig.frontends()[0].rlimit(resource.RLIMIT_NOFILE)[0] >= min(hard, 65536)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
