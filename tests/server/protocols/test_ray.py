"""deploy/ray-serve.yaml on a real cluster, called with the ordinary client.

It has one node, or two with SSDSERVE_TEST_RAY_NODES=2.
"""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from ssdserve import Client, DetectError, ErrorCode, Security
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from tests.server.protocols import scene
from tests.server.protocols.scene import picture
from tests.support.material import ROOT

if importlib.util.find_spec("ray") is None:  # not imported: it would patch this process
    pytest.skip("needs the ray extra", allow_module_level=True)
yaml = pytest.importorskip("yaml")

pytestmark = pytest.mark.timeout(600)

SECURITY = Security(token=scene.TOKEN)
CALLERS = 8
NODES = os.environ.get("SSDSERVE_TEST_RAY_NODES", "1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def config_for_one_machine(model, logs):
    config = yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())
    config["proxy_location"] = "HeadOnly"  # two nodes cannot share a port
    config["grpc_options"]["port"] = free_port()
    config["http_options"] = {"host": "127.0.0.1", "port": free_port()}
    (application,) = config["applications"]
    application["args"] |= {"model": str(model), "use_gpu": "optional"}
    logging = {"enable_access_log": True, "logs_dir": str(logs)}
    application["deployments"] = [{"name": "Detector", "logging_config": logging}]
    return config


def environment_in(home):
    # Even with usage reports off, Ray tells its makers so unless it has no URL, and asks the
    # clouds' metadata addresses where it runs unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),
        "PYTHONDONTWRITEBYTECODE": "",  # else a dozen processes would each compile Ray
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",  # else a light load stays on the head
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: nodes take the loopback address
        "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
        "RAY_memory_monitor_refresh_ms": "0",
        "SSDSERVE_TOKEN": scene.TOKEN,
    }


@pytest.fixture(scope="module")
def cluster(tiny_model):
    # Not tmp_path: the names of Ray's sockets must stay under 108 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        config = config_for_one_machine(tiny_model, home / "logs")
        (home / "config.yaml").write_text(yaml.safe_dump(config))
        with subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("ray_cluster.py"), NODES],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=home,
            env=environment_in(home),
            text=True,
        ) as process:
            try:
                assert process.stdout.readline() == "ready\n"
                address = f"127.0.0.1:{config['grpc_options']['port']}"
                yield SimpleNamespace(process=process, address=address, logs=home / "logs")
            finally:
                process.terminate()  # Ray's exit hook ends every node's processes


def assert_close(result, expected):
    """Not equal: where there is a GPU, the replicas use it."""
    assert (result.id, result.model_version) == (expected.id, expected.model_version)
    assert result.labels[0] == expected.labels[0]
    np.testing.assert_allclose(result.boxes[0], expected.boxes[0], atol=1)


WITHOUT_A_CLUSTER = """
import asyncio, os, sys, pytest
from ssdserve import DetectError, SetupError
from ssdserve.server import ray_serve

with pytest.raises(SetupError, match="unknown field `modle`"):
    ray_serve.application({"modle": "x"})

async def main():
    replica = object.__new__(ray_serve._Replica)
    await replica.__init__(ray_serve._Arguments(model=sys.argv[1], use_gpu="no"))
    replica._tokens.check("a-long-phrase")
    with pytest.raises(DetectError, match="token is wrong"):
        replica._tokens.check("a")
    del os.environ["SSDSERVE_TOKEN"]
    with pytest.raises(SetupError, match="allow_anonymous"):
        await ray_serve._Replica.__new__(ray_serve._Replica).__init__(ray_serve._Arguments())
    await replica.check_health()
    await replica._pipeline.close()
    with pytest.raises(RuntimeError, match="worker has ended"):
        await replica.check_health()

asyncio.run(main())
"""


def test_bad_args_part_of_a_token_and_a_lost_worker_are_errors(tiny_model, tmp_path):
    command = [sys.executable, "-P", "-c", WITHOUT_A_CLUSTER, tiny_model]
    env = environment_in(tmp_path) | {"SSDSERVE_TOKEN": "a-long-phrase\n"}
    subprocess.run(command, env=env, check=True)


def test_the_same_answers_and_errors(cluster, client):
    files = [picture(0), picture(1, kind="PNG", size=(2000, 1500)), b"text"]
    with Client(cluster.address, SECURITY) as through_ray:
        assert [model.name for model in through_ray.list_models().models] == ["tiny"]
        *good, bad = through_ray.detect(files, min_score=0.2, labels=["cat"])
        expected = client.detect(files[:2], min_score=0.2, labels=["cat"])
        for result, reference in zip(good, expected, strict=True):
            assert_close(result, reference)
        assert bad.error.code == ErrorCode.NOT_AN_IMAGE
        with pytest.raises(DetectError, match="the server has tiny") as caught:
            through_ray.detect(picture(), "absent")
        assert caught.value.code == ErrorCode.UNKNOWN_MODEL


def test_a_stream_goes_on_after_a_bad_message(cluster):
    images = [pb.Image(encoded=picture())]
    requests = [pb.DetectRequest(id=name, model=name, images=images) for name in ("x", "tiny")]
    with SECURITY.channel(cluster.address) as channel:
        stream = DetectorStub(channel).DetectStream(iter(requests), metadata=SECURITY.metadata)
        first, second = stream
    assert (first.id, first.error.code) == ("x", "unknown_model")
    assert second.id == "tiny" and second.results[0].detections.detections


def test_every_method_wants_the_token(cluster):
    with Security().channel(cluster.address) as channel:
        stub = DetectorStub(channel)
        for call in (
            lambda: stub.Detect(pb.DetectRequest()),
            lambda: stub.ListModels(pb.ListModelsRequest()),
            lambda: list(stub.DetectStream(iter([pb.DetectRequest()]))),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                call()
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.skipif(NODES != "2", reason="needs SSDSERVE_TEST_RAY_NODES=2")
def test_both_nodes_work_and_killing_one_loses_no_request(cluster, client):
    # Slow requests, so that the node dies with some of them accepted and unanswered.
    files, slow = [picture(seed, (1280, 960)) for seed in range(CALLERS)], {"tiles": (8, 8)}
    expected = [client.detect(file, **slow)[0] for file in files]
    stop, answered = threading.Event(), [0] * CALLERS

    def call(index):
        while not stop.is_set():
            assert_close(through_ray.detect(files[index], **slow)[0], expected[index])
            answered[index] += 1

    def calls_of_each_replica():
        return [log.read_text().count(" OK ") for log in cluster.logs.glob("replica_*.log")]

    def going_on(condition):
        scene.wait_for(lambda: condition() or any(c.done() for c in callers), seconds=180)

    with Client(cluster.address, SECURITY) as through_ray, ThreadPoolExecutor(CALLERS) as threads:
        callers = [threads.submit(call, index) for index in range(CALLERS)]
        try:
            going_on(lambda: min(calls_of_each_replica()) >= 5)
            assert len(calls_of_each_replica()) == 2
            print(file=cluster.process.stdin, flush=True)
            assert cluster.process.stdout.readline() == "killed\n"
            before = list(answered)
            going_on(lambda: all(now >= was + 2 for now, was in zip(answered, before, strict=True)))
        finally:
            stop.set()
        for caller in callers:
            caller.result()
