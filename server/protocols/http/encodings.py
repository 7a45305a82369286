"""Undoes a request's Content-Encoding, a piece at a time so that the limits see the body grow."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable

from ssdserve.errors import invalid, quoted

Read = Callable[[], Awaitable[bytes]]  # gives a body's next piece, and nothing at its end

_PIECE_BYTES = 1 << 18
_EITHER_HEADER = 32 + zlib.MAX_WBITS  # gzip's or zlib's


def decoded(read: Read, encoding: str) -> Read:
    name = encoding.strip().lower()
    if name in ("", "identity"):
        return read
    if name not in ("gzip", "x-gzip", "deflate"):
        raise invalid(f"the Content-Encoding is {quoted(encoding)}; use gzip, deflate or none")
    inflater = zlib.decompressobj(_EITHER_HEADER)

    async def read_inflated() -> bytes:
        while not inflater.eof:
            await asyncio.sleep(0)  # a small body can hold much work, and other calls get a turn
            data = inflater.unconsumed_tail or await read()
            try:
                piece = inflater.decompress(data, _PIECE_BYTES)
            except zlib.error as error:
                raise invalid(f"the body is not {name}, its Content-Encoding: {error}") from None
            if piece:
                return piece
            if not data:
                raise invalid(f"the body's {name} data is cut short")
        if inflater.unused_data or await read():
            raise invalid(f"the body goes on after the end of its {name} data")
        return b""

    return read_inflated
