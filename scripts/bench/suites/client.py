"""`Client` and `AsyncClient` in one process, beside a bare client with threads."""

import asyncio
from collections.abc import Iterator
from typing import Any

from ssdserve.client.aio import AsyncClient
from ssdserve.client.sync import Client
from ssdserve.results import Result
from ssdserve.scripts.bench.baselines import bare_client
from ssdserve.scripts.bench.one_caller import files_of, large_call, rate_of
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.workloads import as_substream_frames
from ssdserve.scripts.local_server import local_server


def run(setup: Setup) -> Iterator[Row]:
    photos, seconds, count = setup.standard, setup.seconds / 3, large_call(setup)
    with local_server(*setup.server_flags) as server:
        peer = bare_client.NAME, bare_client.bare_rate(server.address, files_of(photos), seconds)
        with Client(server.address) as client:
            rate = rate_of(client.detect, photos, seconds, count)
            yield Row("Client.detect, standard", "images/s", rate, *peer)
            frames = as_substream_frames(photos, setup.camera[0].parent)
            rate = rate_of(client.stream, frames, seconds / 2, count)
            yield Row("Client.stream, 640×360", "images/s", rate)
        with asyncio.Runner() as runner:
            awaited = AsyncClient(server.address)

            def detect(images: Any, **options: Any) -> list[Result]:
                return runner.run(awaited.detect(images, **options))

            rate = rate_of(detect, photos, seconds, count)
            runner.run(awaited.close())
        yield Row("AsyncClient.detect, standard", "images/s", rate, *peer)
