"""The workers that a front end may use, and the models that they all hold."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ssdserve import __version__
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.info import LoadFailure, ServerInfo
from ssdserve.limits import Limits
from ssdserve.models.bundle import Bundle
from ssdserve.server.batcher import Capacity
from ssdserve.server.link import Link, OnLost
from ssdserve.server.option_checks import quoted
from ssdserve.server.planner import Planner, ServedModel
from ssdserve.server.ring import Ring

_NO_CAPACITY = Capacity(0, 0, 0, 0)


@dataclass(frozen=True)
class Roster:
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


class Fleet:
    """One roster, connected. A call keeps the fleet it began with, so a reload cannot fail it."""

    def __init__(self, roster: Roster, links: Sequence[Link], limits: Limits) -> None:
        self.roster = roster
        self.links = list(links)
        self.calls = 0
        self._planners = {model.manifest.name: Planner(model, limits) for model in roster.models}
        self.info = ServerInfo(
            models=tuple(planner.info for planner in self._planners.values()),
            default_model=roster.default_model,
            device=roster.device,
            limits=limits,
            server_version=__version__,
            load_failures=roster.load_failures,
        )

    def planner(self, name: str) -> Planner:
        if not self._planners:
            raise DetectError(ErrorCode.UNAVAILABLE, "the server is still starting")
        name = name or self.roster.default_model or ""  # a reload may have dropped the default
        if planner := self._planners.get(name):
            return planner
        models = ", ".join(self._planners)
        if name:
            message = f"unknown model {quoted(name)}; the server has {models}"
            raise DetectError(ErrorCode.UNKNOWN_MODEL, message)
        message = f"name a model, since the server has no --default-model: {models}"
        raise DetectError(ErrorCode.INVALID_ARGUMENT, message)

    def least_loaded(self) -> Link:
        # Rotating breaks ties: otherwise every front end would favour the same idle worker.
        self.links = self.links[1:] + self.links[:1]
        link = min((link for link in self.links if link.alive), key=_load, default=None)
        if link is None:
            raise DetectError(ErrorCode.UNAVAILABLE, "no worker is running; one is being started")
        return link


class Fleets:
    """The current fleet, and older ones for as long as calls still use them."""

    def __init__(
        self, ring: Ring, limits: Limits, on_change: Callable[[], None], on_lost: OnLost
    ) -> None:
        self.current = Fleet(Roster(), [], limits)
        self._ring = ring
        self._limits = limits
        self._on_change = on_change
        self._on_lost = on_lost
        self._older: list[Fleet] = []
        self._links: dict[int, Link] = {}

    @property
    def ready(self) -> bool:
        return any(link.alive for link in self.current.links)

    @property
    def abandoned_bytes(self) -> int:
        return sum(link.abandoned_bytes for link in self._links.values())

    def update(self, roster: Roster, channels: Mapping[int, socket.socket]) -> None:
        """`channels` lead to the roster's workers that are new to this front end."""
        for worker, channel in channels.items():
            self._links[worker] = Link(channel, self._ring, self._on_lost)
        self._older.append(self.current)
        self.current = Fleet(roster, [self._links[w] for w in roster.workers], self._limits)
        self.tidy()
        self._on_change()

    def tidy(self) -> None:
        """Hang up on workers that no fleet in use has."""
        if self._older:
            self._older = [fleet for fleet in self._older if fleet.calls]
            used = {w for fleet in (self.current, *self._older) for w in fleet.roster.workers}
            for worker in self._links.keys() - used:
                self._links.pop(worker).close()


def _load(link: Link) -> int:
    return link.load
