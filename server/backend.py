"""What a worker asks of a back end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.server.batcher import Batch, Capacity


@dataclass(frozen=True)
class Answers:
    counts: np.ndarray  # int32, one an item; FLAGGED sends it Pillow's way
    rows: np.ndarray  # uint8 [items, batch.stride × DETECTION.size]
    decode_seconds: float
    network_seconds: float


class Flight(Protocol):
    """A batch under way."""

    def done(self) -> bool: ...

    def land(self) -> Answers:
        """Wait for the answers. They are valid until the next `launch`."""


class Backend(Protocol):
    capacity: Capacity
    engines: list[str]  # one a model

    def attach(self, ring: np.ndarray) -> None: ...

    def detach(self, ring: np.ndarray) -> None: ...

    def launch(self, batch: Batch) -> Flight:
        """Flights land in the order of their launch. MemoryError fails this batch only."""

    def take_readings(self) -> None:
        """Set its gauges in the tally."""


class ModelFailure(SetupError):
    def __init__(self, model: str, message: str) -> None:
        super().__init__(f"model {model!r} cannot run: {message}")
        self.model = model


@contextmanager
def loading(bundle: Bundle) -> Iterator[None]:
    """Lays whatever goes wrong at this model's door, so that a reload can keep the others."""
    try:
        yield
    except Exception as error:
        raise ModelFailure(bundle.manifest.name, str(error)) from error
