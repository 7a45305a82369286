"""A bidirectional stream with one reply a message, in order, and several at work at once."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from google.protobuf.message import Message

from ssdserve.server.grpc_reader import Context, Reader

Answer = Callable[[bytes, Context], Coroutine[Any, Any, Message]]

# Messages of one stream that are read and not yet written back. Beyond them, HTTP/2's flow
# control holds the sender.
_WINDOW = 16


async def answer_in_order(
    context: Context, messages: Reader, answer: Answer, draining: asyncio.Event
) -> bool:
    """False if `draining` cut it short. `answer` puts a bad message's error in its reply, so that
    the stream goes on."""
    answers: asyncio.Queue[asyncio.Task[Message] | None] = asyncio.Queue()
    window = asyncio.Semaphore(_WINDOW)

    async def read() -> None:
        while (
            await window.acquire()
            and (data := await messages.read(context, stream=True)) is not None
        ):
            answers.put_nowait(asyncio.create_task(answer(data, context)))
            del data

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: answers.put_nowait(None))
    # A stream never ends by itself, so a draining server stops reading and answers the rest.
    stopper = asyncio.create_task(draining.wait())
    stopper.add_done_callback(lambda _: reader.cancel())
    try:
        while reply := await answers.get():
            await context.write(await reply)
            window.release()
        if reader.cancelled():
            return False
        reader.result()
        return True
    finally:
        stopper.cancel()
        reader.cancel()
        while not answers.empty():
            if unsent := answers.get_nowait():
                unsent.cancel()
