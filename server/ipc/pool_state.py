"""What the supervisor tells each front end about the workers and their models."""

from collections.abc import Sequence
from dataclasses import dataclass

from ssdserve.info import LoadFailure
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.manifest import Manifest


@dataclass(frozen=True, eq=False)
class ServedModel:
    """What a front end knows of a model that the workers have loaded."""

    index: int  # among a worker's models
    manifest: Manifest
    version: str
    engine: str


@dataclass(frozen=True)
class Capacity:
    """What a back end takes at once."""

    batch_views: int  # network inputs a batch; one image may exceed it
    batch_bytes: int  # workspace of a batch that runs beside another
    most_bytes: int  # workspace of a batch that runs alone


_NO_CAPACITY = Capacity(0, 0, 0)


@dataclass(frozen=True)
class PoolState:
    """What is being served, and by which workers."""

    models: tuple[ServedModel, ...] = ()
    default_model: str | None = None
    device: str = ""
    capacity: Capacity = _NO_CAPACITY  # of each worker
    workers: tuple[int, ...] = ()  # ids, never reused
    load_failures: tuple[LoadFailure, ...] = ()


def served_models(bundles: Sequence[Bundle], engines: Sequence[str]) -> tuple[ServedModel, ...]:
    return tuple(
        ServedModel(index, bundle.manifest, bundle.version, engines[index])
        for index, bundle in enumerate(bundles)
    )
