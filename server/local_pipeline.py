"""The server's pipeline inside one process: a front end's service, and a worker on a thread."""

import asyncio
import logging
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from ssdserve.device import UseGpu, acquire
from ssdserve.server.backend_choice import open_backend
from ssdserve.server.cpu_limit import cpu_limit
from ssdserve.server.fleet import Roster, served_models
from ssdserve.server.quarantine import Quarantine
from ssdserve.server.service import Service
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.shelf import first_shelf
from ssdserve.server.tally import Untallied
from ssdserve.server.worker import Worker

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
        self._shelf = first_shelf(models, default_model)
        self._default_model = self._shelf.default(default_model)
        self._settings = replace(settings, cpu_threads=cpu_limit())
        self._channel, theirs = socket.socketpair()
        warm: Future[Roster] = Future()
        self._thread = threading.Thread(
            target=self._work, args=(use_gpu, theirs, warm), name="ssdserve worker", daemon=True
        )
        self._thread.start()
        try:
            self._roster = warm.result()
        except BaseException:
            self._channel.close()
            raise

    async def connect(self) -> Service:
        self._service = Service(self._settings, Untallied(), Quarantine())
        self._service.fleets.update(self._roster, {0: self._channel})
        return self._service

    async def close(self) -> None:
        self._service.fleets.update(Roster(), {})
        await asyncio.to_thread(self._thread.join)
        self._service.close()

    def _work(self, use_gpu: UseGpu, channel: socket.socket, warm: Future[Roster]) -> None:
        with channel:
            tally, bundles = Untallied(), self._shelf.bundles
            try:
                device = acquire(use_gpu)
                backend = open_backend(device, bundles, self._settings, tally)
            except Exception as error:
                warm.set_exception(error)
                return
            models = served_models(bundles, backend.engines)
            warm.set_result(
                Roster(models, self._default_model, device.name, backend.capacity, (0,))
            )
            worker = Worker(backend, tally, beat=lambda: None)
            worker.connect(channel)
            worker.retire()
            try:
                worker.run()
            except Exception:
                log.exception("the worker failed; only a server replaces its worker")
