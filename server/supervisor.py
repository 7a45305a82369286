"""The parent process: starts the front ends and workers, joins them up, and replaces the dead."""

import logging
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from ssdserve.device import Device
from ssdserve.errors import SetupError
from ssdserve.info import LoadFailure
from ssdserve.server import control
from ssdserve.server.children import Child, Children
from ssdserve.server.cpu_limit import cpu_limit
from ssdserve.server.crew import Crew, Post, WorkerPost, first_crew
from ssdserve.server.metrics import Metrics
from ssdserve.server.quarantine import Quarantine
from ssdserve.server.settings import ServerSettings
from ssdserve.server.shelf import Shelf, read_in_background

log = logging.getLogger(__name__)

_FRONTENDS_A_GPU = 16  # more than these would find the card already busy


class Supervisor:
    def __init__(self, settings: ServerSettings, shelf: Shelf, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._cores = cpu_limit()
        self._children = Children(settings.hang_timeout)
        self._frontends = [Post() for _ in range(settings.frontends or 1)]
        self._serving: set[Child] = set()  # front ends that have a worker
        self._linked: dict[Child, set[int]] = {}  # the workers that each front end has met
        self._crew: Crew | None = None  # the one in service
        self._next: Crew | None = first_crew(shelf, settings, self._cores)  # the one warming
        self._reading: Future[Shelf] | None = None  # the bundles for a reload
        self._quarantine = Quarantine()
        self._started = self._stopping = self._reload_asked = False

    def run(self, on_ready: Callable[[str], None]) -> None:
        """Until SIGTERM or SIGINT. `on_ready` gets the device's name, once."""
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_reload_asked", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        try:
            while not self._stopping:
                self._fill_posts()
                self._listen()
                if not self._started and all(p.child in self._serving for p in self._frontends):
                    assert self._crew is not None
                    self._started = True
                    on_ready(self._crew.roster().device)
                if self._crew and not self._next:
                    self._follow_reload(self._crew)
            self._drain()
        finally:
            self._children.end_all()

    def _fill_posts(self) -> None:
        orders: list[tuple[Post, control.FrontendOrder | control.WorkerOrder]] = []
        for crew in self._crews():
            orders += [(post, crew.order_for(post)) for post in crew.posts if post.due]
        orders += [(p, control.FrontendOrder(self._settings)) for p in self._frontends if p.due]
        for post, order in orders:
            try:
                post.child = self._children.start(order)
            except OSError as error:  # short of memory or processes; those that run serve on
                if not self._started:
                    raise SetupError(f"cannot start a process: {error}") from error
                log.error("cannot start a process: %s", error)
                post.vacate()

    def _listen(self) -> None:
        for child, message in self._children.listen():
            self._hear(child, message)

    def _hear(self, child: Child, message: object) -> None:
        match message:
            case None:
                self._bury(child)
            case control.Beat(readings):
                self._metrics.add(child, readings)
            case control.Acquired(device):
                self._acquired(child, device)
            case control.Warm():
                self._warm(child, message)
            case control.Listening():
                next(post for post in self._frontends if post.child is child).up = True
                self._linked[child] = set()
                child.tell(control.Suspects(self._quarantine.strikes))
                self._introduce(child)
            case control.Serving():
                self._serving.add(child)
            case control.Suspects(changes):
                self._quarantine.learn(changes)
                for frontend in self._linked.keys() - {child}:
                    frontend.tell(message)

    def _acquired(self, child: Child, device: Device) -> None:
        self._metrics.place(child, device.index)
        for crew in self._crews():
            if post := crew.post_of(child):
                post.settle(device)
                if self._crew is None:
                    self._size_for(device, crew)

    def _size_for(self, device: Device, crew: Crew) -> None:
        if device.kind == "cpu":
            workers, frontends = self._settings.workers or self._cores, self._cores // 8
            crew.posts += [WorkerPost() for _ in range(workers - len(crew.posts))]
        else:
            frontends = min(self._cores * 2 // 3, _FRONTENDS_A_GPU * len(crew.posts))
        frontends = self._settings.frontends or frontends
        self._frontends += [Post() for _ in range(frontends - len(self._frontends))]

    def _warm(self, child: Child, warm: control.Warm) -> None:
        for crew in self._crews():
            if post := crew.post_of(child):
                post.up, crew.warm = True, warm
                if crew is self._crew:
                    self._publish()
                elif crew.complete:
                    self._hand_over(crew)

    def _hand_over(self, crew: Crew) -> None:
        old, self._crew, self._next = self._crew, crew, None
        self._publish()
        if old is not None:
            _dismiss(old)
            self._report_reload(crew.shelf)

    def _publish(self) -> None:
        assert self._crew is not None
        self._metrics.set_levels(self, {("workers",): len(self._crew.serving)})
        for frontend in self._linked:
            self._introduce(frontend)

    def _introduce(self, frontend: Child) -> None:
        if self._crew is None:
            return
        new = {}
        for worker in self._crew.serving:
            if worker.id not in self._linked[frontend]:
                new[worker.id], theirs = socket.socketpair()
                worker.tell(control.Connect(), [theirs])
        roster = self._crew.roster()
        self._linked[frontend] = set(roster.workers)
        frontend.tell(control.NewRoster(roster, tuple(new)), list(new.values()))

    def _follow_reload(self, crew: Crew) -> None:
        if self._reading is None and self._reload_asked:
            self._reload_asked = False
            self._reading = read_in_background(self._settings.models, crew.shelf)
        elif self._reading is not None and self._reading.done():
            shelf, self._reading = self._reading.result(), None
            self._reload(crew, shelf)

    def _reload(self, crew: Crew, shelf: Shelf) -> None:
        """Warm a new crew beside the old one, unless there is nothing new to load."""
        if shelf.versions != crew.shelf.versions and shelf.entries:
            self._next = crew.successor(shelf)
            return
        crew.shelf = shelf if shelf.entries else replace(crew.shelf, failures=shelf.failures)
        self._publish()
        self._report_reload(crew.shelf)

    def _report_reload(self, shelf: Shelf) -> None:
        for failure in shelf.failures:
            log.error("not reloaded: %s", failure.message, extra={"model": failure.model})
        log.info("reloaded; serving %s", ", ".join(shelf.names))
        self._metrics.count("reloads", "failed" if shelf.failures else "ok")

    def _bury(self, child: Child) -> None:
        self._serving.discard(child)
        self._linked.pop(child, None)
        self._metrics.forget(child)
        cause = child.reap()
        posts = [*self._frontends, *(post for crew in self._crews() for post in crew.posts)]
        post = next((post for post in posts if post.child is child), None)
        if post is None or self._stopping:
            return  # it was dismissed
        if not self._started:
            raise SetupError(cause if child.last_word else f"a {child.role} ended: {cause}")
        log.error("died: %s", cause, extra={"child": child.role, "child_pid": child.pid})
        if self._next and self._next.post_of(child):
            self._abandon_reload(self._next, cause, child.last_word)
            return
        self._metrics.count("restarts", child.role)
        post.vacate()
        if child.role == "worker":
            self._publish()

    def _abandon_reload(self, failed: Crew, cause: str, last_word: control.Failed | None) -> None:
        """Try again without the model at fault, if one is known; else keep what serves."""
        assert self._crew is not None
        self._next = None
        _dismiss(failed)
        old, model = self._crew.shelf, last_word.model if last_word else None
        shelf = failed.shelf.reverted(model or "", cause, old)
        if shelf.versions == failed.shelf.versions:
            shelf = replace(old, failures=(*failed.shelf.failures, LoadFailure(model or "", cause)))
        self._reload(self._crew, shelf)

    def _drain(self) -> None:
        log.info("stopping: finishing the requests already accepted")
        for post in self._frontends:
            if post.child:
                post.child.tell(control.Retire())
        give_up = time.monotonic() + self._settings.drain_timeout + 2
        while self._linked and time.monotonic() < give_up:
            self._listen()

    def _crews(self) -> list[Crew]:
        return [crew for crew in (self._crew, self._next) if crew]


def _dismiss(crew: Crew) -> None:
    for post in crew.posts:
        if post.child and post.up:
            post.child.tell(control.Retire())
        elif post.child:
            post.child.kill()
