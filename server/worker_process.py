"""A worker as the supervisor's child."""

import gc

from ssdserve.device import acquire
from ssdserve.server.backend_choice import open_backend
from ssdserve.server.control import Acquired, Beat, Control, Retire, Warm, WorkerOrder
from ssdserve.server.tally import Tally
from ssdserve.server.worker import Worker


def run_worker(order: WorkerOrder, control: Control) -> None:
    device = acquire(order.use_gpu, order.gpu)
    control.send(Acquired(device))
    tally = Tally()
    backend = open_backend(device, order.bundles, order.settings.pipeline, tally)
    worker = Worker(backend, tally, beat=lambda: control.send(Beat(tally.drain())))

    def obey() -> None:
        message, sockets = control.receive()
        if isinstance(message, Retire):
            worker.retire()
        for channel in sockets:
            worker.connect(channel)

    worker.watch(control, obey)
    gc.freeze()  # or each full collection would walk the libraries' objects, between two batches
    control.send(Warm(backend.capacity, tuple(backend.engines)))
    worker.run()
    control.send(Beat(tally.drain()))
