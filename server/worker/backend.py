"""What a worker asks of a back end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.server.ipc.pool_state import Capacity
from ssdserve.server.worker.batcher import Batch


@dataclass(frozen=True)
class Answers:
    counts: np.ndarray  # int32, one an item; FLAGGED sends it Pillow's way
    rows: np.ndarray  # uint8 [items, batch.stride × DETECTION.size]
    decode_seconds: float
    network_seconds: float


class PendingBatch(Protocol):
    """A batch under way."""

    def done(self) -> bool: ...

    def finish(self) -> Answers:
        """Wait for the answers. They are valid until the next `launch`."""


class Backend(Protocol):
    capacity: Capacity
    engines: list[str]  # one a model

    def attach(self, arena: np.ndarray) -> None: ...

    def detach(self, arena: np.ndarray) -> None: ...

    def launch(self, batch: Batch) -> PendingBatch:
        """Batches finish in the order of their launch. MemoryError fails this batch only."""

    def take_readings(self) -> None:
        """Set its gauges in the recorder."""


class ModelFailure(SetupError):
    def __init__(self, model: str, message: str) -> None:
        super().__init__(f"model {model!r} cannot run: {message}")
        self.model = model


@contextmanager
def loading(bundle: Bundle) -> Iterator[None]:
    """Wraps any load error with the model's name, so that a reload can keep the others."""
    try:
        yield
    except Exception as error:
        raise ModelFailure(bundle.manifest.name, str(error)) from error
