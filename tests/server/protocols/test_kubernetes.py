"""deploy/kubernetes against the published schemas, and against a server run as it says."""

import copy
import re

import grpc
import psutil
import pytest
import requests
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ssdserve.scripts.local_server import local_server
from tests.server.protocols import scene
from tests.support.material import ROOT

yaml = pytest.importorskip("yaml")

FOLDER = ROOT / "deploy/kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
RESOURCES = [yaml.safe_load((FOLDER / name).read_text()) for name in KUSTOMIZATION["resources"]]
DEPLOYMENT, SERVICE, AUTOSCALER = RESOURCES
TEMPLATE = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = TEMPLATE["spec"]["containers"]
FLAGS = dict(flag.split("=") for flag in CONTAINER["args"][1:])
PROBES = [CONTAINER[kind + "Probe"]["grpc"] for kind in ("startup", "readiness", "liveness")]
METRICS = [each["pods"]["metric"]["name"] for each in AUTOSCALER["spec"]["metrics"]]


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_schemas_accept_every_resource(version):
    schemas = pytest.importorskip("kubernetes_validate")
    for resource in RESOURCES:
        assert schemas.validate(resource, version, strict=True) == version
    misspelt = copy.deepcopy(DEPLOYMENT)
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]["grpc"]["servce"] = ""
    with pytest.raises(schemas.ValidationError):
        schemas.validate(misspelt, version, strict=True)


def test_the_resources_agree():
    assert {*KUSTOMIZATION["resources"], "kustomization.yaml"} == {p.name for p in FOLDER.iterdir()}
    labels = TEMPLATE["metadata"]["labels"]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["selector"]["matchLabels"] == labels
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert AUTOSCALER["spec"]["scaleTargetRef"]["name"] == DEPLOYMENT["metadata"]["name"]
    assert KUSTOMIZATION["images"][0]["name"] == CONTAINER["image"]
    assert CONTAINER["resources"]["limits"]["nvidia.com/gpu"] == 1

    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    flags = {"grpc": "--port", "http": "--http-port", "metrics": "--metrics-port"}
    assert ports == {name: int(FLAGS[flag]) for name, flag in flags.items()}
    assert {probe["port"] for probe in PROBES} == {ports["grpc"]}
    # A headless Service translates no port.
    assert all(port["port"] == ports[port["targetPort"]] for port in SERVICE["spec"]["ports"])
    assert TEMPLATE["metadata"]["annotations"]["prometheus.io/port"] == FLAGS["--metrics-port"]

    stopping = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + int(FLAGS["--drain-timeout"])
    assert TEMPLATE["spec"]["terminationGracePeriodSeconds"] >= stopping + 5

    (rule,) = yaml.safe_load((ROOT / "deploy/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ]
    assert "|".join(METRICS) in rule["seriesQuery"]
    assert "optional" not in CONTAINER["env"][0]["valueFrom"]["secretKeyRef"]


def test_the_pod_fits_an_eight_core_node_and_only_its_limits_need_changing():
    (kind, limits), *others = CONTAINER["resources"].items()
    assert (kind, others) == ("limits", [])  # a request above a lowered limit would be rejected
    # Of a g4dn.2xlarge or a g2-standard-8, the kubelet and the system's pods take about one core.
    assert int(limits["cpu"]) <= 8 - 2 and int(limits["memory"].removesuffix("Gi")) <= 24
    assert f"{limits['cpu']} cores" in (ROOT / "docs/deployment.md").read_text()


def test_the_pod_fits_the_image():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert f"USER {TEMPLATE['spec']['securityContext']['runAsUser']}" in dockerfile
    assert 'ENTRYPOINT ["ssdserve"]' in dockerfile and CONTAINER["args"][0] == "serve"
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in dockerfile  # GKE's place for the driver
    writable = tuple(mount["mountPath"] for mount in CONTAINER["volumeMounts"])
    caches = re.findall(r"CACHE_DIR=(\S+)", dockerfile)
    assert caches and all(folder.startswith(writable) for folder in caches)


def test_the_probes_of_a_server_with_these_arguments(http_packages, tiny_model):
    here = dict.fromkeys(("--port", "--http-port", "--metrics-port"), "0")
    here |= {"--host": "127.0.0.1", "--use-gpu": "no", "--workers": "1", "--model": tiny_model}
    flags = [f"{name}={value}" for name, value in (FLAGS | here).items()]
    with local_server(*flags) as server, grpc.insecure_channel(server.address) as channel:

        def passing():
            """The three gRPC probes, then HTTP's readiness and liveness."""
            check = health_pb2_grpc.HealthStub(channel).Check
            asked = [health_pb2.HealthCheckRequest(service=p.get("service")) for p in PROBES]
            urls = [f"http://{server.http_address}/health/{kind}" for kind in ("ready", "live")]
            serving = health_pb2.HealthCheckResponse.SERVING
            return [check(a).status == serving for a in asked] + [requests.get(u).ok for u in urls]

        assert all(passing())
        scraped = requests.get(f"http://{server.metrics_address}/metrics").text
        assert all(f"\n{name} " in scraped for name in METRICS)

        # A pod that is replacing its worker must leave the Service, and must not be restarted.
        supervisor = psutil.Process(server.pid)
        (worker,) = [child for child in supervisor.children() if "worker" in child.cmdline()]
        supervisor.suspend()
        try:
            worker.kill()
            scene.wait_for(lambda: passing() == [False, False, True, False, True])
        finally:
            supervisor.resume()
        scene.wait_for(lambda: all(passing()))
