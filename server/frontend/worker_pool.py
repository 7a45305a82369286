"""The workers that a front end may use, and the models that they all hold."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ssdserve import __version__
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.info import ServerInfo
from ssdserve.limits import Limits
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.frontend.worker_link import LinkShares, WorkerLink
from ssdserve.server.ipc.pool_state import PoolState


class WorkerPool:
    """A PoolState with its links. A call keeps its pool, so a reload cannot fail it."""

    def __init__(self, state: PoolState, links: Sequence[WorkerLink], limits: Limits) -> None:
        self.state = state
        self.links = list(links)
        self.calls = 0
        self._planners = {each.reference: Planner(each, limits) for each in state.models}
        self.info = ServerInfo(
            models=tuple(
                replace(each.info, digest=each.model.digest, precision=each.model.precision)
                for each in self._planners.values()
            ),
            default_model=state.default_model,
            device=state.device,
            limits=limits,
            server_version=__version__,
            load_failures=state.load_failures,
        )

    def planner(self, name: str) -> Planner:
        """`name` is as in a request: `det`, `det@1`, or empty for the default model."""
        if planner := self._planners.get(name):
            return planner
        if not self.info.models:
            raise DetectError(ErrorCode.UNAVAILABLE, "the server is still starting")
        # Only names that resolve are remembered, and a model has few of those.
        self._planners[name] = planner = self._planners[self.info.model(name).reference]
        return planner

    def least_loaded(self) -> WorkerLink:
        if len(self.links) == 1 and self.links[0].alive:
            return self.links[0]
        # Rotating breaks ties: otherwise every front end would favour the same idle worker.
        self.links = self.links[1:] + self.links[:1]
        link = min((link for link in self.links if link.alive), key=_load, default=None)
        if link is None:
            raise DetectError(ErrorCode.UNAVAILABLE, "no worker is running; one is being started")
        return link


class WorkerPools:
    """The current pool, and older ones for as long as calls still use them."""

    def __init__(self, shares: LinkShares, on_change: Callable[[], None]) -> None:
        self.current = WorkerPool(PoolState(), [], shares.admission.limits)
        self._shares = shares
        self._on_change = on_change
        self._older: list[WorkerPool] = []
        self._links: dict[int, WorkerLink] = {}

    @property
    def ready(self) -> bool:
        return any(link.alive for link in self.current.links)

    def update(self, state: PoolState, channels: Mapping[int, socket.socket]) -> None:
        """`channels` lead to the workers that are new to this front end."""
        for worker, channel in channels.items():
            self._links[worker] = WorkerLink(channel, self._shares)
        self._older.append(self.current)
        self.current = WorkerPool(
            state, [self._links[w] for w in state.workers], self._shares.admission.limits
        )
        self.tidy()
        self._on_change()

    def tidy(self) -> None:
        """Hang up on workers that no pool in use has."""
        if self._older:
            self._older = [pool for pool in self._older if pool.calls]
            used = {w for pool in (self.current, *self._older) for w in pool.state.workers}
            for worker in self._links.keys() - used:
                self._links.pop(worker).close()


def _load(link: WorkerLink) -> int:
    return link.load
