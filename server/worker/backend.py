"""What a worker asks of a back end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.server.ipc.pool_state import Capacity
from ssdserve.server.ipc.shared_memory import Mapping
from ssdserve.server.worker.batcher import Batch


@dataclass(slots=True)
class Answers:
    counts: np.ndarray  # int32, one an item; FLAGGED sends it back to its front end
    rows: np.ndarray  # uint8 [items, batch.stride × batch.row_bytes]
    decode_seconds: float
    network_seconds: float


class PendingBatch(Protocol):
    def done(self) -> bool:
        """Also starts any stage that was waiting for the one before."""

    def finish(self) -> Answers:
        """Wait for the answers. They are valid until the next `launch`."""


class Backend(Protocol):
    """A MemoryError from `launch` or `finish` fails that batch only."""

    capacity: Capacity
    engines: list[str]  # one a model
    precisions: list[str]  # likewise

    def attach(self, arena: Mapping) -> None: ...

    def detach(self, arena: Mapping) -> None: ...

    def room(self, work_class: int) -> tuple[int, int]:
        """The network inputs and workspace that such a batch may have now; (0, 0) if none."""

    def launch(self, batch: Batch) -> PendingBatch: ...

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
