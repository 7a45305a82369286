"""Scales a network's random weights, so that it treats pictures much as a trained one does."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from ssdserve.models.engines.sample import sample_images
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.accuracy.import_check import network_input, sample_pictures

_SPREAD = 1.5  # of a class's logits
_SURE_SCORES = 24  # that pass one half in a typical picture, before NMS


@torch.no_grad()
def calibrate(model: torch.nn.Module, spec: InputSpec, scorers: Sequence[torch.nn.Module]) -> None:
    """Keeps the values in fp16's range, and leaves a few dozen scores a picture above one half.

    `scorers` are the convolutions or linear layers that give the logits.
    """
    pictures = [network_input(spec, each) for each in islice(sample_pictures(), 2, 4)]
    images = torch.tensor(np.stack([*sample_images(spec), *pictures]))
    norms = [each for each in model.modules() if hasattr(each, "running_var")]
    hooks = [norm.register_forward_pre_hook(_measure) for norm in norms]
    hooks += [layer.register_forward_hook(_spread) for layer in scorers]
    model(images)
    for hook in hooks:
        hook.remove()


def _measure(norm: Any, inputs: tuple[torch.Tensor]) -> None:
    # Random layers amplify each rounding, unless their activations are mostly linear.
    norm.weight.fill_(0.5)
    norm.bias.fill_(0.5)
    norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
    variances = inputs[0].var((0, 2, 3), correction=0)
    norm.running_var.copy_(variances.clamp(min=0.1 * variances.mean()))


def _spread(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    logits = output.movedim(1, -1) if isinstance(layer, torch.nn.Conv2d) else output
    centre = logits.flatten(0, -2).mean(0)
    gain = _SPREAD / (logits - centre).std()
    ranked = ((logits - centre) * gain).flatten(1).sort(descending=True).values
    # A convolution scores one level of several.
    sure = _SURE_SCORES // 3 if isinstance(layer, torch.nn.Conv2d) else _SURE_SCORES
    layer.weight.mul_(gain)
    layer.bias.sub_(centre).mul_(gain).sub_(
        ranked[:, min(sure, ranked.shape[1] // 8)].quantile(0.5)
    )
    return layer.forward(*inputs)
