"""Decides who gets in, for every protocol: by the size of a request, and by the room left."""

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits


class Admission:
    """One front end's queue. Whatever is alone in it may exceed its limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.images = 0  # accepted and not yet answered
        self.bytes = 0  # theirs, and those of jobs whose callers left before a worker let go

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


def too_many_uploads() -> DetectError:
    return DetectError(ErrorCode.OVERLOADED, "too many uploads are under way; try again shortly")
