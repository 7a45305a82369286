"""Refusing a call that ends at the same moment is no fault of the server's."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from ssdserve.server.grpc_gate import abort
from ssdserve.server.link import expired


def test_it_ends_as_cancelled_which_grpc_does_not_log():
    async def too_late(*_):
        raise grpc.aio.InternalError('Failed "execute_batch"')

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(abort(SimpleNamespace(abort=too_late), expired()))
