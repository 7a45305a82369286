"""torchvision's SSDs with seeded weights, scaled on photos so that they behave as trained ones."""

import numpy as np
import torch
from torchvision.models import detection

CLASSES = 5  # with the background


@torch.no_grad()
def seeded_model(architecture, photos):
    torch.manual_seed(0)
    model = getattr(detection, architecture)(weights_backbone=None, num_classes=CLASSES)
    images = [torch.tensor(pixels).permute(2, 0, 1) / 255 for pixels in photos]
    batch = model.eval().transform(images)[0].tensors
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # With most units on, as after training, small errors do not grow from layer to layer.
            layer.train().momentum = 1
            layer.bias.fill_(1.5)
    heads = {model.head.classification_head: 1.5, model.head.regression_head: 1.0}
    hooks = [
        _last_convolution(level).register_forward_hook(_scale_to(spread))
        for head, spread in heads.items()
        for level in head.module_list
    ]
    model.head(list(model.backbone(batch).values()))
    for hook in hooks:
        hook.remove()
    model.eval()
    logits = model.head(list(model.backbone(batch).values()))["cls_logits"]
    lead = (logits[..., 1:].amax(dim=-1) - logits[..., 0]).flatten()
    for level in model.head.classification_head.module_list:
        # The background wins everywhere but at some ten anchors a photo.
        _last_convolution(level).bias[::CLASSES] += np.sort(lead)[-10 * len(photos)]
    return model


def _last_convolution(level):
    return [layer for layer in level.modules() if isinstance(layer, torch.nn.Conv2d)][-1]


def _scale_to(spread):
    def hook(layer, _inputs, output):
        gain = spread / output.std(dim=(0, 2, 3))
        layer.bias.copy_((layer.bias - output.mean(dim=(0, 2, 3))) * gain)
        layer.weight.mul_(gain[:, None, None, None])

    return hook
