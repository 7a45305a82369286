"""The server's pipeline inside one process: a front end's service, and a worker on a thread."""

import asyncio
import logging
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from ssdserve.gpu.device import UseGpu, acquire
from ssdserve.models.repository import load_models
from ssdserve.server.frontend.service import Service
from ssdserve.server.ipc.pool_state import PoolState, served_models
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.system.cpu_limit import cpu_limit
from ssdserve.server.telemetry.recorder import NullRecorder
from ssdserve.server.warm_up import warm_backend
from ssdserve.server.worker.loop import Worker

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
        self._model_set = load_models(models, default_model)
        self._default_model = self._model_set.default(default_model)
        self._settings = replace(settings, cpu_threads=cpu_limit())
        self._channel, theirs = socket.socketpair()
        warm: Future[PoolState] = Future()
        self._thread = threading.Thread(
            target=self._work, args=(use_gpu, theirs, warm), name="ssdserve worker", daemon=True
        )
        self._thread.start()
        try:
            self._state = warm.result()
        except BaseException:
            self._channel.close()
            raise

    async def connect(self) -> Service:
        self._service = Service(self._settings, NullRecorder(), Quarantine())
        self._service.pools.update(self._state, {0: self._channel})
        return self._service

    async def close(self) -> None:
        self._service.pools.update(PoolState(), {})
        await asyncio.to_thread(self._thread.join)
        self._service.close()

    def _work(self, use_gpu: UseGpu, channel: socket.socket, warm: Future[PoolState]) -> None:
        with channel:
            recorder, bundles = NullRecorder(), self._model_set.bundles
            try:
                device = acquire(use_gpu)
                backend = warm_backend(device, bundles, self._settings, recorder)
            except Exception as error:
                warm.set_exception(error)
                return
            models = served_models(bundles, backend.engines)
            warm.set_result(
                PoolState(models, self._default_model, device.name, backend.capacity, (0,))
            )
            worker = Worker(backend, recorder, heartbeat=lambda: None)
            worker.connect(channel)
            worker.retire()
            try:
                worker.run()
            except Exception:
                log.exception("the worker failed; only a server replaces its worker")
