"""A front end: one event loop that speaks the protocols and feeds the workers."""

import asyncio
import gc
import os
import signal
from typing import TYPE_CHECKING

import uvloop

from ssdserve.server.control import (
    Beat,
    Control,
    Failed,
    Listening,
    NewRoster,
    Retire,
    Serving,
    Suspects,
)
from ssdserve.server.grpc_server import GrpcServer
from ssdserve.server.linger import LoopLinger
from ssdserve.server.quarantine import Quarantine
from ssdserve.server.service import Service
from ssdserve.server.settings import ServerSettings
from ssdserve.server.tally import Tally
from ssdserve.server.worker import BEAT_SECONDS

if TYPE_CHECKING:
    from ssdserve.server.http_server import HttpServer


def run_frontend(settings: ServerSettings, control: Control) -> None:
    async def main() -> None:
        await _Frontend(settings, control).run()

    uvloop.run(main())


class _Frontend:
    def __init__(self, settings: ServerSettings, control: Control) -> None:
        self._control = control
        self._tally = Tally()
        self._changed = asyncio.Event()
        self._stop = asyncio.Event()
        self._quarantine = Quarantine(lambda changes: control.send(Suspects(changes)))
        self._service = Service(
            settings.pipeline,
            self._tally,
            self._quarantine,
            self._changed.set,
            LoopLinger().replied,
        )
        self._grpc = GrpcServer(settings, self._service)
        self._servers: list[GrpcServer | HttpServer] = [self._grpc]
        if settings.http_port is not None:
            from ssdserve.server import http_server  # aiohttp is slow to load

            self._servers.append(http_server.HttpServer(settings, self._service))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for server in self._servers:
            await server.start()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_reader(self._control.fileno(), self._obey)
        os.set_blocking(self._control.fileno(), True)  # messages are read and written whole
        gc.freeze()
        self._control.send(Listening())
        async with asyncio.TaskGroup() as group:
            duties = self._beat(), self._follow_health(), self._watch_memory()
            chores = [group.create_task(duty) for duty in duties]
            await self._stop.wait()
            await asyncio.gather(*(server.drain() for server in self._servers))
            for chore in chores:
                chore.cancel()
        self._control.send(Beat(self._tally.drain()))

    def _obey(self) -> None:
        try:
            message, sockets = self._control.receive()
        except (EOFError, OSError):
            os._exit(1)  # the supervisor is gone
        match message:
            case NewRoster(roster, workers):
                self._service.fleets.update(roster, dict(zip(workers, sockets, strict=True)))
            case Suspects(changes):
                self._quarantine.learn(changes)
            case Retire():
                self._stop.set()

    async def _beat(self) -> None:
        while True:
            self._tally.set(self._service.queued_images, "queued_images")
            self._control.send(Beat(self._tally.drain()))
            await asyncio.sleep(BEAT_SECONDS)

    async def _watch_memory(self) -> None:
        self._control.send(Failed(await self._grpc.reader.watch()))
        os._exit(1)  # a drain would wait for those very calls

    async def _follow_health(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            self._grpc.set_ready(self._service.ready)
            if self._service.ready:
                self._control.send(Serving())
