"""torchvision's SSD300, on VGG-16."""

from typing import Any

import torch
from torchvision.models.detection import ssd300_vgg16

from ssdserve.models.importers.pytorch.torchvision_model import RawHeads
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.data.seeded.calibration import calibrate

SSD_INPUT = InputSpec(300, 300, (123.0, 117.0, 104.0), (1.0, 1.0, 1.0))
_COLUMNS = 91


@torch.no_grad()
def seeded_ssd() -> Any:
    torch.manual_seed(0)
    model = ssd300_vgg16(weights_backbone=None, num_classes=_COLUMNS).eval()
    for layer in model.backbone.modules():  # it has no batch norms to keep its values in range
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    model.backbone.features[0].weight /= 64
    scorers = model.head.classification_head.module_list
    calibrate(RawHeads(model), SSD_INPUT, scorers)
    for layer in scorers:  # under the softmax, a class then passes one half where its logit is 0
        layer.weight[::_COLUMNS], layer.bias[::_COLUMNS] = 0, 0
    return model
