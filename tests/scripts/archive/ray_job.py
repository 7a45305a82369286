"""Runs `DetectBatch` on two nodes, and kills one in the middle of a batch.

Its arguments are the model and the sources.
"""

import sys
import threading
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from ssdserve.scripts.archive.ray_data import DetectBatch
from tests.server.protocols.ray_cluster import NODE, SYSTEM, kill


class Doomed(DetectBatch):
    """The doomed node hangs in its second batch, and the others wait for that."""

    def __init__(self, node, hanging, **arguments):
        super().__init__(**arguments)
        self.doomed = ray.get_runtime_context().get_node_id() == node
        self.hanging, self.batches = hanging, 0

    def __call__(self, batch):
        self.batches += 1
        if self.doomed and self.batches == 2:
            self.hanging.touch()
            time.sleep(600)
        if not self.doomed:
            wait_for(self.hanging)
        return super().__call__(batch)


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def main(model, *sources):
    cluster, hanging = Cluster(enable_token_auth=False), Path("hanging").resolve()
    cluster.add_node(**NODE, include_dashboard=False, _system_config=SYSTEM)
    second = cluster.add_node(**NODE)
    cluster.connect()

    def kill_second():
        wait_for(hanging)
        kill(cluster, second)
        print("killed", flush=True)

    threading.Thread(target=kill_second, daemon=True).start()
    shards = ray.data.from_items(
        [{"path": each} for each in sources], override_num_blocks=len(sources)
    )
    arguments = {"node": second.node_id, "hanging": hanging, "model": model, "use_gpu": "no"}
    shards.map_batches(
        Doomed,
        fn_constructor_kwargs=arguments | {"min_score": 0.6},
        batch_size=1,
        num_gpus=1,
        compute=ray.data.ActorPoolStrategy(size=2),
    ).write_parquet(str(Path("boxes").resolve()))
    ray.shutdown()  # before the exit hooks end the nodes


if __name__ == "__main__":
    main(*sys.argv[1:])
