import asyncio

import pytest

import ssdserve
from tests.client.scripted_server import ScriptedServer


class BlockingAsyncClient:
    """Drives an AsyncClient through Client's interface, so that one test checks both."""

    def __init__(self, *arguments, **settings):
        self._client = ssdserve.AsyncClient(*arguments, **settings)
        self._runner = asyncio.Runner()

    def __getattr__(self, name):
        def call(*arguments, **options):
            outcome = getattr(self._client, name)(*arguments, **options)
            return (
                self._runner.run(outcome) if asyncio.iscoroutine(outcome) else self._each(outcome)
            )

        return call

    def _each(self, results):
        run = self._runner.get_loop().run_until_complete
        try:
            while (result := run(anext(results, None))) is not None:
                yield result
        finally:
            run(results.aclose())

    def finish(self):
        self._runner.close()


@pytest.fixture(params=["sync", "asyncio"])
def connect(request):
    clients = []

    def connect(*arguments, **settings):
        kind = ssdserve.Client if request.param == "sync" else BlockingAsyncClient
        clients.append(kind(*arguments, **settings))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
        if request.param == "asyncio":
            client.finish()


@pytest.fixture
def start():
    servers = []

    def start(**settings):
        servers.append(ScriptedServer(**settings))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
