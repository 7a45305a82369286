"""Waiting for a gRPC operation without ever cancelling it.

grpcio frees an operation's memory only if it succeeds while it is awaited. A read that is cancelled
and then completes would lose its whole message, for the life of the process.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def seen_through(operation: Awaitable[T]) -> asyncio.Future[T]:
    """Unlike a shield, the future may also be failed from outside. The operation goes on."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()
    loop.create_task(_relay(operation, outcome))  # noqa: RUF006  gRPC holds what it waits for
    return outcome


async def _relay(operation: Awaitable[T], outcome: asyncio.Future[T]) -> None:
    try:
        result = await operation
    except Exception as error:
        if not outcome.done():
            outcome.set_exception(error)
    else:
        if not outcome.done():
            outcome.set_result(result)
