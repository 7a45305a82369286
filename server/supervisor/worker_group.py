"""The workers that hold one set of models: one a card, or one a core."""

import time
from dataclasses import dataclass, replace

from ssdserve.gpu.device import Device, UseGpu
from ssdserve.models.bundle.repository import ModelSet
from ssdserve.server.ipc.control import Warm, WorkerConfig
from ssdserve.server.ipc.pool_state import PoolState, served_models
from ssdserve.server.settings import ServerSettings
from ssdserve.server.supervisor.children import Child

_LONGEST_PAUSE = 10.0


@dataclass(eq=False)
class ProcessSlot:
    """One process's place, kept across its restarts."""

    child: Child | None = None
    up: bool = False
    failed_starts: int = 0
    start_at: float = 0

    def vacate(self) -> None:
        """A child that was up is replaced at once. After failed starts, the pause grows."""
        self.failed_starts = 0 if self.up else self.failed_starts + 1
        pause = min(0.25 * (2 ** min(self.failed_starts, 8) - 1), _LONGEST_PAUSE)
        self.child, self.up, self.start_at = None, False, time.monotonic() + pause

    @property
    def due(self) -> bool:
        return self.child is None and time.monotonic() >= self.start_at


@dataclass(eq=False)
class WorkerSlot(ProcessSlot):
    use_gpu: UseGpu = "no"
    gpu: int | None = None
    device: Device | None = None

    def settle(self, device: Device) -> None:
        """Replacements get the same device or none: a restart never falls back to the CPU."""
        self.device, self.gpu = device, device.index
        self.use_gpu = "yes" if device.kind == "cuda" else "no"


class WorkerGroup:
    def __init__(self, models: ModelSet, slots: list[WorkerSlot], settings: ServerSettings) -> None:
        self.models = models
        self.slots = slots
        self.settings = settings
        self.warm: Warm | None = None  # what a worker reported when it had warmed up

    @property
    def complete(self) -> bool:
        return all(slot.up for slot in self.slots)

    @property
    def serving(self) -> list[Child]:
        return [slot.child for slot in self.slots if slot.child and slot.up]

    def successor(self, models: ModelSet) -> "WorkerGroup":
        slots = [WorkerSlot(use_gpu=slot.use_gpu, gpu=slot.gpu) for slot in self.slots]
        return WorkerGroup(models, slots, self.settings)

    def slot_of(self, child: Child) -> WorkerSlot | None:
        return next((slot for slot in self.slots if slot.child is child), None)

    def config_for(self, slot: WorkerSlot) -> WorkerConfig:
        return WorkerConfig(self.settings, slot.use_gpu, slot.gpu, self.models.bundles)

    def state(self) -> PoolState:
        assert self.warm is not None
        devices = [slot.device for slot in self.slots if slot.device]
        return PoolState(
            models=served_models(self.models.bundles, self.warm.engines, self.warm.precisions),
            default_model=self.models.default_model,
            device=", ".join(device.name for device in devices if device.kind == "cuda") or "cpu",
            capacity=self.warm.capacity,
            workers=tuple(child.id for child in self.serving),
            load_failures=self.models.failures,
        )


def first_group(models: ModelSet, settings: ServerSettings, cores: int) -> WorkerGroup:
    """Without named cards it has one slot, until that worker says what device it got."""
    if settings.gpus is None:
        slots = [WorkerSlot(use_gpu=settings.use_gpu)]
    else:  # naming cards rules out the CPU
        mode: UseGpu = "wait" if settings.use_gpu == "wait" else "yes"
        slots = [WorkerSlot(use_gpu=mode, gpu=index) for index in settings.gpus]
    threads = max(1, cores // (settings.workers or cores))
    pipeline = replace(settings.pipeline, cpu_threads=threads)
    return WorkerGroup(models, slots, replace(settings, pipeline=pipeline))
