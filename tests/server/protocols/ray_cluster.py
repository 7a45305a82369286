"""A Ray cluster of as many nodes as argv says, each claiming one GPU, that serves config.yaml.

It prints "ready". A line on standard input kills the second node, and its end stops the rest.
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
from ray import serve
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 80 << 20}
# Ray's defaults take long to call a node dead, and start idle workers that cost memory.
SYSTEM = {"health_check_period_ms": 500, "enable_worker_prestart": False}


def deploy(cluster, config):
    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
    command += ["run", "--non-blocking", config]
    subprocess.run([*command, "--address", cluster.address], check=True, stdout=sys.stderr)
    cluster.connect()
    while (app := serve.status().applications["ssdserve"]).status != "RUNNING":
        if app.status == "DEPLOY_FAILED":
            sys.exit(app.message)
        time.sleep(0.2)


def kill(cluster, node):
    """As a loss of power would: no process of the node gets to say goodbye."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    for process in [raylet, *raylet.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    cluster.remove_node(node, allow_graceful=False)


def main(nodes):
    answers, sys.stdout = sys.stdout, sys.stderr  # Ray prints its workers' logs
    cluster = Cluster(enable_token_auth=False)
    cluster.add_node(**NODE, include_dashboard=False, _system_config=SYSTEM)
    others = [cluster.add_node(**NODE) for _ in range(nodes - 1)]
    deploy(cluster, "config.yaml")
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        kill(cluster, others.pop())
        print("killed", file=answers, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
