"""Whether and when a request is sent again. Detection changes nothing, so it is always safe."""

import time

import grpc

from ssdserve.calls.transport import CallSettings
from ssdserve.client import messages
from ssdserve.client.pool import Pool, ServerConnection
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.system.backoff import pauses

FIRST_CONTACT_SECONDS = 0.3  # a server that never answered is most likely not there
RECONNECT_SECONDS = 10.0  # one that did may be restarting
OUT_OF_MEMORY_RETRIES = 2  # beyond that the image itself is the likely cause


class Retries:
    """One batch's attempts, which go on for `patience` seconds after the first failure."""

    def __init__(self, pool: Pool, call: CallSettings, patience: float) -> None:
        self.pool, self.call, self._patience = pool, call, patience
        self._pauses = pauses(0.02, 1.0)
        self._count = 0
        self._since = 0.0

    def pause_after(self, failure: grpc.RpcError, connection: ServerConnection) -> float:
        """Seconds to wait before the next attempt. Raises if there is to be none."""
        if connection.closed:  # by a fork, which is no failure of the server's
            return 0.0
        error = messages.error_of_call(failure, connection.address)
        if not messages.is_lost_connection(failure):
            pause = self.pause(error)
        elif self.pool.set_aside(connection) and self._count < len(self.pool.addresses):
            self._count += 1
            pause = 0.0  # another address is still to be tried
        else:
            longest = RECONNECT_SECONDS if self.pool.has_answered else FIRST_CONTACT_SECONDS
            pause = self.pause(error, longest)
        if pause is None:
            raise error from None
        return pause

    def pause(self, error: DetectError, longest: float = float("inf")) -> float | None:
        """The same after an error that a server gave. None if there is to be no more."""
        now, pause, time_left = time.monotonic(), next(self._pauses), self.call.time_left()
        self._since = self._since or now
        self._count += 1
        hopeless = (
            not error.retryable
            or now + pause > self._since + min(self._patience, longest)
            or (time_left is not None and pause >= time_left)
            or (error.code == ErrorCode.OUT_OF_MEMORY and self._count > OUT_OF_MEMORY_RETRIES)
        )
        return None if hopeless else pause
