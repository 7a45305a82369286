"""The parent process: starts the front ends and workers, joins them up, and replaces the dead."""

import logging
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from ssdserve.errors import SetupError
from ssdserve.gpu.device import Device
from ssdserve.info import LoadFailure
from ssdserve.models.bundle.repository import ModelSet, read_in_background
from ssdserve.server.ipc import control
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.settings import ServerSettings
from ssdserve.server.supervisor.access import reread_credentials
from ssdserve.server.supervisor.children import Child, Children
from ssdserve.server.supervisor.sizing import Sizing
from ssdserve.server.supervisor.worker_group import (
    ProcessSlot,
    WorkerGroup,
    WorkerSlot,
    first_group,
)
from ssdserve.server.system.credentials import Credentials
from ssdserve.server.telemetry.prometheus import Metrics
from ssdserve.system.cgroups import memory_limit
from ssdserve.system.cpu_limit import cpu_limit

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, settings: ServerSettings, models: ModelSet, credentials: Credentials, metrics: Metrics
    ) -> None:
        cores = cpu_limit()
        self._sizing = Sizing(settings, cores, memory_limit())
        self._settings = settings = self._sizing.budgeted()
        self._credentials = credentials
        self._access_faults: list[str] = []  # of the last reload
        self._metrics = metrics
        self._children = Children(settings.hang_timeout)
        self._frontends = [ProcessSlot() for _ in range(settings.frontends or 1)]
        self._serving: set[Child] = set()  # front ends that have a worker
        self._linked: dict[Child, set[int]] = {}  # the workers that each front end has met
        self._group: WorkerGroup | None = None  # the one in service
        self._next: WorkerGroup | None = first_group(models, settings, cores)  # the one warming
        self._reading: Future[ModelSet] | None = None  # the bundles for a reload
        self._quarantine = Quarantine()
        self._started = self._stopping = self._hung_up = self._reload_asked = False

    def run(self, on_ready: Callable[[str], None]) -> None:
        """Until SIGTERM or SIGINT. `on_ready` gets the device's name, once."""
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_hung_up", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        try:
            while not self._stopping:
                self._fill_slots()
                self._listen()
                if not self._started and all(p.child in self._serving for p in self._frontends):
                    assert self._group is not None
                    self._started = True
                    on_ready(self._group.state().device)
                if self._hung_up:
                    self._hung_up, self._reload_asked = False, True
                    self._reload_credentials()
                if self._group and not self._next:
                    self._follow_reload(self._group)
            self._drain()
        finally:
            self._children.end_all()

    def _fill_slots(self) -> None:
        configs: list[tuple[ProcessSlot, control.FrontendConfig | control.WorkerConfig]] = []
        for group in self._groups():
            configs += [(slot, group.config_for(slot)) for slot in group.slots if slot.due]
        frontend = control.FrontendConfig(self._settings, self._credentials)
        configs += [(slot, frontend) for slot in self._frontends if slot.due]
        for slot, config in configs:
            try:
                slot.child = self._children.start(config)
            except OSError as error:  # short of memory or processes; those that run serve on
                if not self._started:
                    raise SetupError(f"cannot start a process: {error}") from error
                log.error("cannot start a process: %s", error)
                slot.vacate()

    def _listen(self) -> None:
        for child, message in self._children.listen():
            self._on_message(child, message)

    def _on_message(self, child: Child, message: object) -> None:
        match message:
            case None:
                self._on_exit(child)
            case control.Heartbeat(readings):
                self._metrics.add(child, readings)
            case control.Acquired(device):
                self._acquired(child, device)
            case control.Warm():
                self._warm(child, message)
            case control.Listening():
                next(slot for slot in self._frontends if slot.child is child).up = True
                self._linked[child] = set()
                child.tell(control.Suspects(self._quarantine.strikes))
                self._connect_workers(child)
            case control.Serving():
                self._serving.add(child)
            case control.Drained():
                child.drained = True
            case control.Suspects(changes):
                self._quarantine.learn(changes)
                self._tell_frontends(message, but=child)

    def _acquired(self, child: Child, device: Device) -> None:
        self._metrics.place(child, device.index)
        for group in self._groups():
            if slot := group.slot_of(child):
                slot.settle(device)
                if self._group is None:
                    self._size_for(device, group)

    def _size_for(self, device: Device, group: WorkerGroup) -> None:
        if device.kind == "cpu":
            group.slots += [
                WorkerSlot() for _ in range(self._sizing.cpu_workers - len(group.slots))
            ]
        frontends = self._sizing.frontends(on_gpu=device.kind != "cpu")
        self._frontends += [ProcessSlot() for _ in range(frontends - len(self._frontends))]

    def _warm(self, child: Child, warm: control.Warm) -> None:
        for group in self._groups():
            if slot := group.slot_of(child):
                slot.up, group.warm = True, warm
                if group is self._group:
                    self._publish()
                elif group.complete:
                    self._hand_over(group)

    def _hand_over(self, group: WorkerGroup) -> None:
        old, self._group, self._next = self._group, group, None
        self._publish()
        if old is not None:
            _retire(old)
            self._report_reload(group.models)

    def _publish(self) -> None:
        assert self._group is not None
        state = self._group.state()
        failures = len(state.load_failures) + len(self._access_faults)
        self._metrics.set_models(
            [(m.manifest.name, m.version, m.engine) for m in state.models],
            [(m.manifest.name, m.version) for m in state.models if m.version != m.digest],
        )
        self._metrics.set_levels(
            self, {("workers",): len(state.workers), ("load_failures",): failures}
        )
        for frontend in self._linked:
            self._connect_workers(frontend)

    def _connect_workers(self, frontend: Child) -> None:
        if self._group is None:
            return
        new = {}
        for worker in self._group.serving:
            if worker.id not in self._linked[frontend]:
                new[worker.id], theirs = socket.socketpair()
                worker.tell(control.Connect(), [theirs])
        state = self._group.state()
        self._linked[frontend] = set(state.workers)
        frontend.tell(control.PoolChanged(state, tuple(new)), list(new.values()))

    def _reload_credentials(self) -> None:
        """At once: a revoked token must not wait for models to warm."""
        access = self._settings.access
        self._credentials, self._access_faults = reread_credentials(access, self._credentials)
        for fault in self._access_faults:
            log.error("reloading access: %s", fault)
        self._tell_frontends(self._credentials)

    def _follow_reload(self, group: WorkerGroup) -> None:
        if self._reading is None and self._reload_asked:
            self._reload_asked = False
            self._reading = read_in_background(self._settings.models, group.models)
        elif self._reading is not None and self._reading.done():
            models, self._reading = self._reading.result(), None
            self._reload(group, models)

    def _reload(self, group: WorkerGroup, models: ModelSet) -> None:
        """Warm a new group beside the old one, unless there is nothing new to load."""
        if models.versions != group.models.versions and models.entries:
            self._next = group.successor(models)
            return
        group.models = models if models.entries else replace(group.models, failures=models.failures)
        self._publish()
        self._report_reload(group.models)

    def _report_reload(self, models: ModelSet) -> None:
        for failure in models.failures:
            log.error("not reloaded: %s", failure.message, extra={"model": failure.model})
        log.info("reloaded; serving %s", ", ".join(models.names))
        self._metrics.count("reloads", "failed" if models.failures or self._access_faults else "ok")

    def _on_exit(self, child: Child) -> None:
        self._serving.discard(child)
        self._linked.pop(child, None)
        self._metrics.forget(child)
        cause = child.reap()
        slots = [*self._frontends, *(slot for group in self._groups() for slot in group.slots)]
        slot = next((slot for slot in slots if slot.child is child), None)
        if slot is None or self._stopping:
            return  # it was dismissed
        if not self._started:
            raise SetupError(cause if child.failure else f"a {child.role} ended: {cause}")
        log.error("died: %s", cause, extra={"child": child.role, "child_pid": child.pid})
        if self._next and self._next.slot_of(child):
            self._abandon_reload(self._next, cause, child.failure)
            return
        self._metrics.count("restarts", child.role)
        slot.vacate()
        if child.role == "worker":
            self._publish()

    def _abandon_reload(
        self, failed: WorkerGroup, cause: str, failure: control.Failed | None
    ) -> None:
        """Try again without the model at fault, if one is known; else keep what serves."""
        assert self._group is not None
        self._next = None
        _retire(failed)
        old, model = self._group.models, failure.model if failure else None
        models = failed.models.reverted(model or "", cause, old)
        if models.versions == failed.models.versions:
            models = replace(
                old, failures=(*failed.models.failures, LoadFailure(model or "", cause))
            )
        self._reload(self._group, models)

    def _drain(self) -> None:
        log.info("stopping: finishing the requests already accepted")
        frontends = list(self._linked)
        self._tell_frontends(control.Retire())
        seconds = self._settings.drain_timeout
        give_up = time.monotonic() + seconds + 2
        while self._linked and time.monotonic() < give_up:
            self._listen()
        if not all(frontend.drained for frontend in frontends):
            message = (
                f"requests were cut off, unanswered {seconds:g} s into the drain (--drain-timeout)"
            )
            log.error(message)
            raise SystemExit(1)

    def _tell_frontends(self, message: object, but: Child | None = None) -> None:
        for slot in self._frontends:
            if slot.child and slot.child is not but:
                slot.child.tell(message)

    def _groups(self) -> list[WorkerGroup]:
        return [group for group in (self._group, self._next) if group]


def _retire(group: WorkerGroup) -> None:
    for slot in group.slots:
        if slot.child and slot.up:
            slot.child.tell(control.Retire())
        elif slot.child:
            slot.child.kill()
