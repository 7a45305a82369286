"""How many processes a server has, and how much memory each front end may fill."""

from dataclasses import replace

from ssdserve.limits import MIB, Limits
from ssdserve.server.settings import ServerSettings

_FRONTENDS_A_GPU = 16  # more than these would find the card already busy
# Allowances for what a process takes before any request comes.
_GPU_WORKER_BYTES = 2048 * MIB
_CPU_WORKER_BYTES = 256 * MIB
_FRONTEND_BYTES = 192 * MIB
_LEAST_SHARE = 512 * MIB  # of a front end, for requests


class Sizing:
    def __init__(self, settings: ServerSettings, cores: int, memory: int | None) -> None:
        self._settings = settings
        self._cores = cores
        self._memory = memory
        self.cpu_workers = settings.workers or cores

    def frontends(self, on_gpu: bool) -> int:
        if self._settings.frontends:
            return self._settings.frontends
        count = self._cores // 8
        if on_gpu:
            count = min(self._cores * 2 // 3, _FRONTENDS_A_GPU * self._cards)
        if self._memory is not None:
            count = min(count, self._spare(on_gpu) // (_FRONTEND_BYTES + _LEAST_SHARE))
        return max(count, 1)

    def budgeted(self) -> ServerSettings:
        """Half of a front end's share is for pixels in Pillow, and a quarter for gRPC messages
        that are arriving. A sixteenth each goes to its queue, the queue's copy in shared memory,
        HTTP uploads with a token, and those without. The first front end starts before the device
        is known, so the share is the smallest that any possible device would leave."""
        settings, pipeline = self._settings, self._settings.pipeline
        if self._memory is None:
            return settings
        devices = {"no": [False], "optional": [False, True]}.get(settings.use_gpu, [True])
        shares = [self._spare(on_gpu) // self.frontends(on_gpu) for on_gpu in devices]
        share = max(min(shares) - _FRONTEND_BYTES, _LEAST_SHARE)
        limits = pipeline.limits
        if not settings.fixed_queue_bytes:
            limits = replace(limits, max_queued_bytes=min(share // 16, Limits.max_queued_bytes))
        arriving = max(share // 4, 2 * limits.max_request_bytes, 2 * limits.max_queued_bytes)
        pipeline = replace(
            pipeline, limits=limits, arriving_bytes=arriving, decoding_bytes=share // 2
        )
        return replace(settings, pipeline=pipeline)

    @property
    def _cards(self) -> int:
        return len(self._settings.gpus or [0])

    def _spare(self, on_gpu: bool) -> int:
        assert self._memory is not None
        if on_gpu:
            return self._memory - self._cards * _GPU_WORKER_BYTES
        return self._memory - self.cpu_workers * _CPU_WORKER_BYTES
