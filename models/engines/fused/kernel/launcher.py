"""What the engine asks of each kind of layer: its kernels and their arguments."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ssdserve.gpu.kernels import Extent, Program
from ssdserve.models.engines.fused.kernel.formula_code import FormulaCode, Macros
from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.tensors import Span, ceil_div

RESERVED_SHARED_BYTES = 1024  # by CUDA, for each block
Argument = Span | np.ndarray | None  # a tensor, constants to copy to the card, or a null pointer


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    capability: int  # such as 90
    gigahertz: float = 1.98  # these two are an H100's unless given
    gigabytes_a_second: float = 3352  # of its memory

    @property
    def async_copies(self) -> bool:
        return self.capability >= 80

    @property
    def overlaps(self) -> bool:
        """Whether a kernel may start while the one before it ends."""
        return self.capability >= 90


@dataclass(frozen=True)
class Kernel:
    program: Program
    grid: Callable[[int], Extent]  # for a number of images
    threads: int
    shared_bytes: int = 0
    # A kernel that starts early finds only some multiprocessors free, and crowds its blocks there.
    # One that is `spread` asks for so much shared memory that each takes only an even share.
    spread: bool = False

    @property
    def name(self) -> str:
        return self.program.path.stem

    def shared_bytes_for(self, images: int, card: Card) -> int:
        if not self.spread:
            return self.shared_bytes
        share = ceil_div(int(np.prod(self.grid(images))), card.multiprocessors)
        too_many = (card.shared_bytes + RESERVED_SHARED_BYTES) // (share + 1)
        return max(self.shared_bytes, too_many + 1 - RESERVED_SHARED_BYTES)


class Launcher(ABC):
    """A step's kernels, each compiled for its shapes. Every kernel takes `code.inputs`, its output
    and the number of images, in that order, and then each of `arguments`."""

    def __init__(self, step: Step, sources: list[Span] | None = None) -> None:
        """By default, the layer reads all of each of its inputs."""
        self.step = step
        self.code = FormulaCode(sources or list(map(Span.of, step.layer.inputs)))
        self.macros = _output_macros(step) | self.formula_macros()

    def formula_macros(self) -> Macros:
        return self.code.finish(self.step.last.formula, self.step.last.target)

    def arguments(self) -> list[Argument]:
        return []

    @abstractmethod
    def kernels(self, images: int, card: Card, most: int = 1) -> list[Kernel]:
        """At most `most` to time against each other. All of them must give the same bits."""

    def program(self, path: Path, macros: Macros) -> Program:
        return _program(path, tuple((self.macros | macros).items()))

    def by_image(self, path: Path, macros: Macros, work: int, threads: int = 128) -> list[Kernel]:
        """A kernel with a row of blocks for each image, which has `work` threads in all."""
        program = self.program(path, macros | {"THREADS": threads})
        return [Kernel(program, lambda images: (ceil_div(work, threads), images), threads)]


@cache
def _program(path: Path, macros: tuple[tuple[str, int | str], ...]) -> Program:
    """Layers of one shape share a kernel."""
    return Program(path, constants=dict(macros))


def _output_macros(step: Step) -> Macros:
    target, place = step.last.target, step.place
    return {
        "OUT_HEIGHT": target.height,
        "OUT_WIDTH": target.width,
        "OUT_TYPE": target.type.name,
        "CHUNKS": target.chunks,
        "RUN": place.run if place else target.chunks,
        "RUN_PITCH": place.row_chunks if place else target.pitch,
        "IMAGE_PITCH": place.image_chunks if place else target.pixels * target.pitch,
    }
