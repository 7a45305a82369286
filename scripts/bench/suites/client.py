"""`Client` and `AsyncClient` in one process, beside a bare client with threads."""

import asyncio
from collections.abc import Iterator
from functools import partial
from statistics import mean
from typing import Any

from ssdserve.client.aio import AsyncClient
from ssdserve.client.sync import Client
from ssdserve.results import Result
from ssdserve.scripts.bench.baselines import bare_client
from ssdserve.scripts.bench.one_caller import files_of, large_call, rate_of
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.workloads import as_substream_frames
from ssdserve.scripts.local_server import local_server

_TURNS = 2  # because a shared machine's speed drifts


def run(setup: Setup) -> Iterator[Row]:
    photos, seconds, count = setup.standard, setup.seconds / 3 / _TURNS, large_call(setup)
    with (
        local_server(*setup.server_flags) as server,
        Client(server.address) as client,
        asyncio.Runner() as runner,
    ):
        awaited = AsyncClient(server.address)

        def detect(images: Any, **options: Any) -> list[Result]:
            return runner.run(awaited.detect(images, **options))

        bare = partial(bare_client.bare_rate, server.address, files_of(photos), seconds)
        ours = [partial(rate_of, each, photos, seconds, count) for each in (client.detect, detect)]
        bare()  # the server's heaps grow
        turns = [[measure() for measure in (bare, *ours)] for _ in range(_TURNS)]
        runner.run(awaited.close())
        peer, *rates = map(mean, zip(*turns, strict=True))
        for name, rate in zip(("Client", "AsyncClient"), rates, strict=True):
            yield Row(f"{name}.detect, standard", "images/s", rate, bare_client.NAME, peer)
        frames = as_substream_frames(photos, setup.camera[0].parent)
        rate = rate_of(client.stream, frames, seconds, count)
        yield Row("Client.stream, 640×360", "images/s", rate)
