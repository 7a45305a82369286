"""A worker as the supervisor's child."""

import gc
from dataclasses import replace

from ssdserve.gpu.device import acquire
from ssdserve.server.ipc.control import Acquired, Control, Heartbeat, Retire, Warm, WorkerConfig
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.warm_up import warm_backend
from ssdserve.server.worker.loop import Worker


def run_worker(config: WorkerConfig, control: Control) -> None:
    device = acquire(config.use_gpu, config.gpu)
    control.send(Acquired(device))
    recorder = MetricsRecorder()
    settings = replace(config.settings.pipeline, own_process=True)
    backend = warm_backend(device, config.bundles, settings, recorder)
    worker = Worker(backend, recorder, heartbeat=lambda: control.send(Heartbeat(recorder.drain())))

    def on_message() -> None:
        message, sockets = control.receive()
        if isinstance(message, Retire):
            worker.retire()
        for channel in sockets:
            worker.connect(channel)

    worker.watch(control, on_message)
    gc.freeze()  # or each full collection would walk the libraries' objects, between two batches
    control.send(Warm(backend.capacity, tuple(backend.engines), tuple(backend.precisions)))
    worker.run()
    control.send(Heartbeat(recorder.drain()))
