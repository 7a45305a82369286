"""What the supervisor tells each front end about the workers and their models."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ssdserve.info import LoadFailure
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.manifest import Manifest
from ssdserve.models.bundle.repository import NumberedBundle


@dataclass(frozen=True, eq=False)
class ServedModel:
    """What a front end knows of a model that the workers have loaded."""

    index: int  # among a worker's models
    manifest: Manifest
    version: str  # the number of its folder, or a plain bundle's content hash
    engine: str
    digest: str = ""  # the content hash
    reference: str = ""  # `det@2`, or a plain bundle's name: what logs and metrics call it
    precision: str = ""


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


def served_models(
    bundles: Sequence[Bundle], engines: Sequence[str], precisions: Sequence[str] = ()
) -> tuple[ServedModel, ...]:
    return tuple(
        _served(index, bundle, engines[index], precisions[index] if precisions else "")
        for index, bundle in enumerate(bundles)
    )


def _served(index: int, bundle: Bundle, engine: str, precision: str) -> ServedModel:
    manifest, version, digest = bundle.manifest, bundle.version, bundle.version
    if isinstance(bundle, NumberedBundle):
        manifest = msgspec.structs.replace(manifest, name=bundle.model)
        version, digest = str(bundle.number), bundle.digest
    return ServedModel(index, manifest, version, engine, digest, bundle.manifest.name, precision)
