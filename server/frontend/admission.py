"""Decides who gets in, for every protocol: by the size of a request, and by the room left."""

import random
import time
from collections.abc import Callable

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits

_SLOW_SECONDS = 1

GiveUp = Callable[[], None]  # ends an upload, and stands for it


class Admission:
    """One front end's queue. Whatever is alone in it may exceed its limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.images = 0  # accepted and not yet answered
        self.bytes = 0  # theirs, and those of jobs whose callers left before a worker let go
        # By whether the upload began with no token: strangers cannot crowd out its holders.
        self.uploads = {stranger: UploadRoom(limits.max_queued_bytes) for stranger in (False, True)}

    def check_size(self, images: int, size: int) -> None:
        limits = self.limits
        if images > limits.max_request_images:
            cause = f"{images:,} images; the limit is {limits.max_request_images:,}"
        elif size > limits.max_request_bytes:
            cause = f"{size:,} bytes; the limit is {limits.max_request_bytes:,}"
        else:
            return
        raise DetectError(ErrorCode.TOO_LARGE, f"the request has {cause}")

    def check_room(self, images: int = 1, size: int = 0) -> None:
        """With no arguments, for a request that is still unread: could anything fit?"""
        if (self.images or self.bytes) and (
            self.images + images > self.limits.max_queued_images
            or self.bytes + size > self.limits.max_queued_bytes
        ):
            raise DetectError(ErrorCode.OVERLOADED, "the server's queue is full; try again shortly")

    def hold(self, images: int, size: int) -> None:
        """Negative amounts give the room back."""
        self.images += images
        self.bytes += size


class UploadRoom:
    """For a protocol that sees a request arrive. When the room is full slow uploads give way, so
    that none can sit in it."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._held: dict[GiveUp, tuple[int, float]] = {}  # bytes, and since when

    def grow(self, upload: GiveUp, more: int) -> None:
        size, since = self._held.get(upload) or (0, time.monotonic())
        self._held[upload] = size + more, since
        self._bytes += more
        if self._bytes > self._most_bytes:
            before = time.monotonic() - _SLOW_SECONDS
            slow = [each for each, (_, began) in self._held.items() if began < before]
            random.shuffle(slow)  # the oldest may be stalled, or nearly done
            while self._bytes > self._most_bytes and len(self._held) > 1:
                if not slow or (give_up := slow.pop()) == upload:
                    raise too_many_uploads()
                self.release(give_up)
                give_up()

    def release(self, upload: GiveUp) -> None:
        self._bytes -= self._held.pop(upload, (0, 0))[0]


def too_many_uploads() -> DetectError:
    return DetectError(ErrorCode.OVERLOADED, "too many uploads are under way; try again shortly")
