"""YOLOX-s, with the layers and the output of its publisher's ONNX file."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from ssdserve.models.importers.settings import PIXEL_LEVELS
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.data.seeded.calibration import calibrate

YOLOX_INPUT = InputSpec(640, 640, *PIXEL_LEVELS)


def seeded_yolox() -> nn.Module:
    torch.manual_seed(0)
    model: Any = _Yolox().eval()
    calibrate(model, YOLOX_INPUT, [head.scores for head in model.heads])
    return model


def _conv(inputs: int, outputs: int, side: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _Csp(nn.Module):
    def __init__(self, inputs: int, outputs: int, repeats: int = 1, shortcut: bool = False) -> None:
        super().__init__()
        half, self.shortcut = outputs // 2, shortcut
        self.main, self.side = _conv(inputs, half), _conv(inputs, half)
        blocks = (nn.Sequential(_conv(half, half), _conv(half, half, 3)) for _ in range(repeats))
        self.blocks, self.join = nn.ModuleList(blocks), _conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.main(x)
        for block in self.blocks:
            y = y + block(y) if self.shortcut else block(y)
        return self.join(torch.cat([y, self.side(x)], 1))


class _Pyramid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        pools = (nn.functional.max_pool2d(x, side, 1, side // 2) for side in (5, 9, 13))
        return torch.cat([x, *pools], 1)


class _Head(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.stem = _conv(inputs, 128)
        self.for_boxes, self.for_scores = (
            nn.Sequential(_conv(128, 128, 3), _conv(128, 128, 3)) for _ in range(2)
        )
        self.boxes, self.objectness, self.scores = (nn.Conv2d(128, n, 1) for n in (4, 1, 80))
        nn.init.constant_(cast(Tensor, self.objectness.bias), 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        y, scores = self.for_boxes(x), self.scores(self.for_scores(x))
        parts = self.boxes(y), self.objectness(y).sigmoid(), scores.sigmoid()
        return torch.cat(parts, 1).flatten(2)


class _Yolox(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            *(_conv(12, 32, 3), _conv(32, 64, 3, 2), _Csp(64, 64, 1, True)),
            *(_conv(64, 128, 3, 2), _Csp(128, 128, 3, True)),
        )
        self.middle = nn.Sequential(_conv(128, 256, 3, 2), _Csp(256, 256, 3, True))
        self.coarse = nn.Sequential(
            *(_conv(256, 512, 3, 2), _conv(512, 256), _Pyramid(), _conv(1024, 512)),
            *(_Csp(512, 512), _conv(512, 256)),
        )
        self.to_middle = nn.Sequential(_Csp(512, 256), _conv(256, 128))
        self.to_fine, self.up = _Csp(256, 128), nn.Upsample(scale_factor=2)
        self.downs = nn.ModuleList(_conv(n, n, 3, 2) for n in (128, 256))
        self.joins = nn.ModuleList(_Csp(n, n) for n in (256, 512))
        self.heads = nn.ModuleList(_Head(n) for n in (128, 256, 512))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(torch.cat([images[..., y::2, x::2] for x in (0, 1) for y in (0, 1)], 1))
        coarse = self.coarse(middle := self.middle(fine))
        middle = self.to_middle(torch.cat([self.up(coarse), middle], 1))
        levels = [self.to_fine(torch.cat([self.up(middle), fine], 1))]
        for down, join, lateral in zip(self.downs, self.joins, (middle, coarse), strict=True):
            levels.append(join(torch.cat([down(levels[-1]), lateral], 1)))
        rows = [head(level) for head, level in zip(self.heads, levels, strict=True)]
        return torch.cat(rows, 2).transpose(1, 2)
