"""A front end: one event loop that speaks the protocols and feeds the workers."""

import asyncio
import gc
import logging
import os
import select
import signal
import time
from typing import Any

import uvloop

from ssdserve.server.frontend.service import Service
from ssdserve.server.ipc.control import (
    HEARTBEAT_SECONDS,
    Control,
    Drained,
    Failed,
    FrontendConfig,
    Heartbeat,
    Listening,
    PoolChanged,
    Retire,
    Serving,
    Suspects,
)
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.protocols.auth import Tokens
from ssdserve.server.protocols.grpc.server import GrpcServer
from ssdserve.server.settings import ServerSettings
from ssdserve.server.system.credentials import Credentials
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.telemetry.start_tracer import start_tracer

log = logging.getLogger(__name__)


def run_frontend(config: FrontendConfig, control: Control) -> None:
    async def main() -> None:
        await _Frontend(config.settings, config.credentials, control).run()

    uvloop.run(main())


class _Frontend:
    def __init__(
        self, settings: ServerSettings, credentials: Credentials, control: Control
    ) -> None:
        self._drain_timeout = settings.drain_timeout
        self._tokens = Tokens(credentials.tokens, required=settings.access.has_tokens)
        self._control = control
        self._recorder = MetricsRecorder()
        self._changed = asyncio.Event()
        self._stop = asyncio.Event()
        self._quarantine = Quarantine(lambda changes: control.send(Suspects(changes)))
        self._service = Service(
            settings.pipeline,
            self._recorder,
            self._quarantine,
            self._changed.set,
        )
        self._service.tracer = start_tracer()
        self._grpc = GrpcServer(settings, self._service, self._tokens)
        self._servers: list[Any] = [self._grpc]
        if settings.http_port is not None:
            from ssdserve.server.protocols.http.server import HttpServer  # aiohttp is slow to load

            self._servers.append(HttpServer(settings, self._service, self._tokens))
        self._use(credentials)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._control.fileno(), self._on_message)
        os.set_blocking(self._control.fileno(), True)  # messages are read and written whole
        while select.select([self._control], [], [], 0)[0]:  # a reload may have revoked a token
            self._on_message()
        for server in self._servers:
            await server.start()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        gc.freeze()
        self._control.send(Listening())
        async with asyncio.TaskGroup() as group:
            duties = self._send_heartbeat(), self._follow_health(), self._watch_memory()
            chores = [group.create_task(duty) for duty in duties]
            await self._stop.wait()
            await self._drain()
            for chore in chores:
                chore.cancel()
        self._control.send(Heartbeat(self._recorder.drain()))
        if self._service.tracer is not None:
            self._service.tracer.close()

    async def _drain(self) -> None:
        try:
            async with asyncio.timeout(self._drain_timeout):
                await asyncio.gather(*(server.drain() for server in self._servers))
        except TimeoutError:
            log.error(
                "the drain timed out with %d images unanswered", self._service.admission.images
            )
        else:
            self._control.send(Drained())

    def _use(self, credentials: Credentials) -> None:
        self._tokens.replace(credentials.tokens, credentials.closed)
        if credentials.certificates is not None:
            for server in self._servers:
                server.use(credentials.certificates)

    def _on_message(self) -> None:
        try:
            message, sockets = self._control.receive()
        except (EOFError, OSError):
            os._exit(1)  # the supervisor is gone
        match message:
            case PoolChanged(state, workers):
                self._service.pools.update(state, dict(zip(workers, sockets, strict=True)))
            case Suspects(changes):
                self._quarantine.learn(changes)
            case Credentials():
                self._use(message)
            case Retire():
                self._stop.set()

    async def _send_heartbeat(self) -> None:
        utilization = 0.0
        while True:
            self._recorder.set(utilization, "frontend_utilization")
            self._recorder.set(self._service.admission.images, "queued_images")
            self._control.send(Heartbeat(self._recorder.drain()))
            since, worked = time.monotonic(), time.thread_time()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            utilization = min((time.thread_time() - worked) / (time.monotonic() - since), 1)

    async def _watch_memory(self) -> None:
        self._control.send(Failed(await self._grpc.reader.watch()))
        os._exit(1)  # a drain would wait for those very calls

    async def _follow_health(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            self._grpc.set_ready(self._service.ready)
            if self._service.ready:
                self._control.send(Serving())
