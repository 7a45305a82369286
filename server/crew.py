"""The workers that hold one shelf of models: one a card, or one a core."""

import time
from dataclasses import dataclass, replace

from ssdserve.device import Device, UseGpu
from ssdserve.server.children import Child
from ssdserve.server.control import Warm, WorkerOrder
from ssdserve.server.fleet import Roster, served_models
from ssdserve.server.settings import ServerSettings
from ssdserve.server.shelf import Shelf

_LONGEST_PAUSE = 10.0


@dataclass(eq=False)
class Post:
    """A place for one process, which outlasts its holders."""

    child: Child | None = None
    up: bool = False
    failed_starts: int = 0
    start_at: float = 0

    def vacate(self) -> None:
        """One that was up is replaced at once; one that keeps failing to start, ever slower."""
        self.failed_starts = 0 if self.up else self.failed_starts + 1
        pause = min(0.25 * (2 ** min(self.failed_starts, 8) - 1), _LONGEST_PAUSE)
        self.child, self.up, self.start_at = None, False, time.monotonic() + pause

    @property
    def due(self) -> bool:
        return self.child is None and time.monotonic() >= self.start_at


@dataclass(eq=False)
class WorkerPost(Post):
    use_gpu: UseGpu = "no"
    gpu: int | None = None
    device: Device | None = None

    def settle(self, device: Device) -> None:
        """Later holders get the same device or none: a restart never falls back to the CPU."""
        self.device, self.gpu = device, device.index
        self.use_gpu = "yes" if device.kind == "cuda" else "no"


class Crew:
    def __init__(self, shelf: Shelf, posts: list[WorkerPost], settings: ServerSettings) -> None:
        self.shelf = shelf
        self.posts = posts
        self.settings = settings
        self.warm: Warm | None = None  # as the first worker to get there told it

    @property
    def complete(self) -> bool:
        return all(post.up for post in self.posts)

    @property
    def serving(self) -> list[Child]:
        return [post.child for post in self.posts if post.child and post.up]

    def successor(self, shelf: Shelf) -> "Crew":
        posts = [WorkerPost(use_gpu=post.use_gpu, gpu=post.gpu) for post in self.posts]
        return Crew(shelf, posts, self.settings)

    def post_of(self, child: Child) -> WorkerPost | None:
        return next((post for post in self.posts if post.child is child), None)

    def order_for(self, post: WorkerPost) -> WorkerOrder:
        return WorkerOrder(self.settings, post.use_gpu, post.gpu, self.shelf.bundles)

    def roster(self) -> Roster:
        assert self.warm is not None
        devices = [post.device for post in self.posts if post.device]
        return Roster(
            models=served_models(self.shelf.bundles, self.warm.engines),
            default_model=self.shelf.default(self.settings.default_model),
            device=", ".join(device.name for device in devices if device.kind == "cuda") or "cpu",
            capacity=self.warm.capacity,
            workers=tuple(child.id for child in self.serving),
            load_failures=self.shelf.failures,
        )


def first_crew(shelf: Shelf, settings: ServerSettings, cores: int) -> Crew:
    """Without named cards it has one post, until that worker says what device it got."""
    if settings.gpus is None:
        posts = [WorkerPost(use_gpu=settings.use_gpu)]
    else:  # naming cards rules out the CPU
        mode: UseGpu = "wait" if settings.use_gpu == "wait" else "yes"
        posts = [WorkerPost(use_gpu=mode, gpu=index) for index in settings.gpus]
    threads = max(1, cores // (settings.workers or cores))
    pipeline = replace(settings.pipeline, cpu_threads=threads)
    return Crew(shelf, posts, replace(settings, pipeline=pipeline))
