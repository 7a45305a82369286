"""A front end: one event loop that speaks the protocols and feeds the workers."""

import asyncio
import gc
import os
import signal
from typing import Any

import uvloop

from ssdserve.server.frontend.service import Service
from ssdserve.server.ipc.control import (
    HEARTBEAT_SECONDS,
    Control,
    Failed,
    Heartbeat,
    Listening,
    PoolChanged,
    Retire,
    Serving,
    Suspects,
)
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.protocols.grpc.server import GrpcServer
from ssdserve.server.settings import ServerSettings
from ssdserve.server.system.busy_poll import LoopBusyPoll
from ssdserve.server.telemetry.recorder import MetricsRecorder


def run_frontend(settings: ServerSettings, control: Control) -> None:
    async def main() -> None:
        await _Frontend(settings, control).run()

    uvloop.run(main())


class _Frontend:
    def __init__(self, settings: ServerSettings, control: Control) -> None:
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
            LoopBusyPoll().replied,
        )
        self._grpc = GrpcServer(settings, self._service)
        self._servers: list[Any] = [self._grpc]
        if settings.http_port is not None:
            from ssdserve.server.protocols.http.server import HttpServer  # aiohttp is slow to load

            self._servers.append(HttpServer(settings, self._service))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for server in self._servers:
            await server.start()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_reader(self._control.fileno(), self._on_message)
        os.set_blocking(self._control.fileno(), True)  # messages are read and written whole
        gc.freeze()
        self._control.send(Listening())
        async with asyncio.TaskGroup() as group:
            duties = self._send_heartbeat(), self._follow_health(), self._watch_memory()
            chores = [group.create_task(duty) for duty in duties]
            await self._stop.wait()
            await asyncio.gather(*(server.drain() for server in self._servers))
            for chore in chores:
                chore.cancel()
        self._control.send(Heartbeat(self._recorder.drain()))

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
            case Retire():
                self._stop.set()

    async def _send_heartbeat(self) -> None:
        while True:
            self._recorder.set(self._service.admission.images, "queued_images")
            self._control.send(Heartbeat(self._recorder.drain()))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _watch_memory(self) -> None:
        self._control.send(Failed(await self._grpc.reader.watch()))
        os._exit(1)  # a drain would wait for those very calls

    async def _follow_health(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            self._grpc.set_ready(self._service.ready)
            if self._service.ready:
                self._control.send(Serving())
