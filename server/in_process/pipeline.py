"""The server's pipeline inside one process: a front end's service, and workers on threads."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from ssdserve.gpu.device import Device, UseGpu, acquire
from ssdserve.models.bundle.repository import load_models
from ssdserve.server.frontend.service import Service
from ssdserve.server.ipc.pool_state import PoolState, served_models
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import NullRecorder
from ssdserve.server.warm_up import warm_backend
from ssdserve.server.worker.backend import Backend
from ssdserve.server.worker.loop import Worker
from ssdserve.system.cpu_limit import cpu_limit

log = logging.getLogger(__name__)


class LocalPipeline:
    """Warm once constructed. `connect` and `close` run on the event loop that will call it."""

    def __init__(
        self,
        models: Sequence[Path],
        default_model: str | None,
        use_gpu: UseGpu,
        settings: PipelineSettings,
    ) -> None:
        self._models = load_models(models, default_model)
        self._default_model = self._models.default(default_model)
        self._settings = replace(settings, cpu_threads=cpu_limit())
        self._threads: list[threading.Thread] = []
        self._channels: list[socket.socket] = []
        warm: Future[tuple[Device, Backend]] = Future()
        try:
            self._start(lambda: self._open(use_gpu, warm))
            self.device, backend = warm.result()
            if self.device.kind == "cpu":  # its back end keeps no state, so workers can share it
                for _ in range(cpu_limit() - 1):
                    self._start(lambda: backend)
        except BaseException:
            for channel in self._channels:
                channel.close()
            raise
        self._state = PoolState(
            served_models(self._models.bundles, backend.engines, backend.precisions),
            self._default_model,
            self.device.name,
            backend.capacity,
            tuple(range(len(self._channels))),
        )

    async def connect(self) -> Service:
        self._service = Service(self._settings, NullRecorder(), Quarantine(), in_process=True)
        self._service.pools.update(self._state, dict(enumerate(self._channels)))
        return self._service

    async def close(self) -> None:
        self._service.pools.update(PoolState(), {})
        for thread in self._threads:
            await asyncio.wrap_future(self._service.threads.submit(thread.join))
        self._service.close()

    def _start(self, open_backend: Callable[[], Backend | None]) -> None:
        ours, theirs = socket.socketpair()
        thread = threading.Thread(
            target=_work, args=(open_backend, theirs), name="ssdserve worker", daemon=True
        )
        self._channels.append(ours)
        self._threads.append(thread)
        thread.start()

    def _open(self, use_gpu: UseGpu, warm: Future[tuple[Device, Backend]]) -> Backend | None:
        try:
            device = acquire(use_gpu)
            backend = warm_backend(device, self._models.bundles, self._settings, NullRecorder())
        except Exception as error:
            warm.set_exception(error)
            return None
        warm.set_result((device, backend))
        return backend


def _work(open_backend: Callable[[], Backend | None], channel: socket.socket) -> None:
    with channel:
        if (backend := open_backend()) is None:
            return
        worker = Worker(backend, NullRecorder(), heartbeat=lambda: None)
        worker.connect(channel)
        worker.retire()
        try:
            worker.run()
        except Exception:
            log.exception("the worker failed; only a server replaces its worker")
