"""A source's graph as a list of nodes, and the walk that translates them."""

import re
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.translation.tracer import GraphTracer, Operand

Port = tuple[Hashable, int]  # a node's key, and which of its outputs

# Files are read without a check of each field, so damage surfaces as any of these.
_DAMAGE = (
    *(struct.error, ArithmeticError, AttributeError, LookupError),
    *(MemoryError, RuntimeError, SyntaxError, TypeError, ValueError),
)


@dataclass(frozen=True, eq=False)
class SourceNode:
    """Caffe, MXNet and OpenVINO all write attributes as text."""

    kind: str
    name: str
    inputs: tuple[Port, ...]
    attributes: Mapping[str, str] = field(default_factory=dict)

    def text(self, name: str, default: str = "") -> str:
        return self.attributes.get(name, default)

    def numbers(self, name: str, *default: float) -> list[float]:
        words = re.findall(r"[^\s,()\[\]]+", self.text(name).replace("None", ""))
        return [float(re.sub(r"(?<=[\d.])[Lf]$", "", word)) for word in words] or [*default]

    def number(self, name: str, *default: float) -> float:
        if len(found := self.numbers(name, *default)) != 1:
            raise ValueError(f"`{name}` must be one number")
        return found[0]

    def integers(self, name: str, *default: int) -> list[int]:
        return list(map(int, self.numbers(name, *default)))

    def integer(self, name: str, *default: int) -> int:
        return int(self.number(name, *default))

    def flag(self, name: str, default: bool = False) -> bool:
        return self.text(name, str(default)).lower() in ("1", "true")


# Takes a GraphTracer, a SourceNode and its inputs, and gives its output or a list of them.
Translate = Callable[..., Operand | list[Operand]]


class Translation:
    """Translates only the nodes that are asked for, so losses and decoders need no support."""

    def __init__(
        self,
        form: str,
        tracer: GraphTracer,
        nodes: Mapping[Any, SourceNode],
        operators: Mapping[str, Translate],
    ) -> None:
        self._form, self._tracer, self._nodes, self._operators = form, tracer, nodes, operators
        self._done: dict[Hashable, list[Operand]] = {}

    def value(self, port: Port) -> Operand:
        return self.values([port])[0]

    def values(self, ports: Sequence[Port]) -> list[Operand]:
        keys = [key for key in upstream(self._nodes, ports) if key not in self._done]
        refuse_unknown(self._form, (self._nodes[key].kind for key in keys), self._operators)
        for key in keys:
            node = self._nodes[key]
            with explained(f"cannot translate the {node.kind} layer {node.name!r}"):
                inputs = [self._done[source][port] for source, port in node.inputs]
                made = self._operators[node.kind](self._tracer, node, *inputs)
            self._done[key] = made if isinstance(made, list) else [made]
        return [self._done[key][port] for key, port in ports]


def upstream(nodes: Mapping[Any, SourceNode], ports: Iterable[Port]) -> list[Hashable]:
    """The keys of the nodes that these ports need, in running order."""
    needs: dict[Hashable, list[Hashable]] = {}
    pending = [key for key, _ in ports]
    while pending:
        if (key := pending.pop()) not in needs:
            needs[key] = [source for source, _ in nodes[key].inputs]
            pending += needs[key]
    return list(TopologicalSorter(needs).static_order())


def direct(kind: str, **attributes: Any) -> Translate:
    """A node that is just this ONNX operator."""
    return lambda t, _node, *inputs: t.op(kind, *inputs, **attributes)


def unchanged(_t: GraphTracer, _node: SourceNode, *inputs: Operand) -> list[Operand]:
    return list(inputs)


def refuse_unknown(form: str, kinds: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(kinds) - set(known)):
        raise SetupError(f"unsupported {form} operator: {', '.join(unknown)}")


def unsupported(node: SourceNode, what: str) -> SetupError:
    return SetupError(f"unsupported: the {node.kind} layer {node.name!r} has {what}")


def read_companion(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """Turns the errors that a damaged file causes into a SetupError."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _DAMAGE as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise SetupError(f"{problem}: {cause[:300]}") from error
