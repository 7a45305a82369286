"""Takes off what a graph does to its input ahead of the first convolution: the server does that."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from ssdserve.errors import SetupError
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.graph import Session, floats
from ssdserve.models.importers.settings import PIXEL_LEVELS, ImportSettings, Triple
from ssdserve.models.importers.source import SourceNetwork
from ssdserve.schema.model_spec import InputSpec, ResizeSpec

# Past these, in pixel levels, a network could hardly tell one photo from another.
_WIDEST_STD, _FURTHEST_MEAN = 1024, 384


@dataclass(frozen=True)
class NetworkEntry:
    """`model` takes the file's input · gain + bias, with the channels reversed if `swapped`."""

    model: onnx.ModelProto
    gain: np.ndarray  # for each of the file's channels
    bias: np.ndarray
    swapped: bool

    @property
    def size(self) -> tuple[int, int]:
        height, width = _planar(graph.noise_for(self.model)).shape[1:]
        return width, height

    @property
    def is_idle(self) -> bool:
        """Whether the graph leaves the values of its input as they are."""
        return np.allclose(self.gain, 1) and np.allclose(self.bias, 0)

    def file_normalisation(self) -> tuple[Triple, Triple] | None:
        """A graph that normalises its input shows whether it takes 0 to 255 or 0 to 1."""
        middle = float(np.mean(-self.bias / self.gain))
        if middle > 2 or self.gain.max() < 1 / 16:
            return (0, 0, 0), (1, 1, 1)
        return ((0, 0, 0), (255, 255, 255)) if 0.2 < middle < 0.8 else None

    def file_input(self, image: np.ndarray) -> np.ndarray:
        """From the planar input of `model`."""
        image = image[::-1] if self.swapped else image
        return ((image - self.bias[:, None, None]) / self.gain[:, None, None]).astype(np.float32)


def find_entry(model: onnx.ModelProto) -> NetworkEntry:
    """The last tensor that is still the picture, each channel only scaled and shifted."""
    noise, outputs = graph.noise_for(model), [value.name for value in model.graph.output]
    picture = model.graph.input[0].name
    layers = [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    late = {*layers, *(name for n in structure.downstream(model, *layers) for name in n.output)}
    early = [n.output[0] for n in structure.downstream(model, picture) if n.output[0] not in late]
    if early:
        run = Session(graph.cut(model, model.graph.input, early))
        probes = zip(early, run(0 * noise), run(0 * noise + 128), run(128 * noise), strict=True)
        for name, *values in reversed(list(probes)):
            shape = np.shape(values[0])
            if len(shape) != 4 or _planar(values[0]).shape != _planar(noise).shape:
                continue
            rest = graph.cut(model, [floats(name, shape)], outputs)
            if any(picture in graph.reads(node) for node in rest.graph.node):
                continue
            for step in (1, -1):
                black, grey, mixed = (_planar(each)[::step].astype(np.float64) for each in values)
                bias, span = black[:, :1, :1], (grey - black)[:, :1, :1]
                fits = np.abs(_planar(noise) * span + bias - mixed) < 1e-4 * span
                if fits.all():
                    return NetworkEntry(rest, span.ravel() / 128, bias.ravel(), step < 0)
    return NetworkEntry(model, np.ones(3), np.zeros(3), False)


def normalised_once(
    network: SourceNetwork, settings: ImportSettings, entry: NetworkEntry
) -> SourceNetwork:
    """Flags that only repeat what the graph does to its pixels mean that it takes pixels."""
    if not (settings.mean and settings.std) or entry.is_idle:
        return network
    step = -1 if network.bgr else 1
    mean, std = (-entry.bias / entry.gain)[::step], 1 / entry.gain[::step]
    if np.allclose(settings.mean, mean, atol=1.01) and np.allclose(settings.std, std, rtol=0.02):
        note = "It normalises inside, as --mean and --std say, so that is done only once."
        return replace(
            network, mean=PIXEL_LEVELS[0], std=PIXEL_LEVELS[1], notes=(*network.notes, note)
        )
    return network


def input_spec(network: SourceNetwork, entry: NetworkEntry) -> InputSpec:
    """The normalisation that the file wants and the one that its graph does, as one."""
    step = -1 if network.bgr else 1
    std = np.divide(network.std or 1, entry.gain[::step])
    mean = np.subtract(network.mean or 0, entry.bias[::step] * std)
    if std.max() > _WIDEST_STD or np.abs(mean - 128).max() > _FURTHEST_MEAN:
        inside = "" if entry.is_idle else " It normalises inside, so it may want neither flag."
        raise SetupError(
            f"its first layer would get pixels with a mean of {mean.mean():g} taken off and "
            f"divided by {std.mean():g}, and find nothing. Check --mean and --std.{inside}"
        )
    levels: Any = [
        tuple(float(f"{each:.6g}") + 0 for each in values.round(5)) for values in (mean, std)
    ]
    return InputSpec(*entry.size, levels[0], levels[1], network.resize or ResizeSpec())


def _planar(image: np.ndarray) -> np.ndarray:
    return image[0] if image.shape[1] == 3 else image[0].transpose(2, 0, 1)
