"""SSD post-processing as a skilled user writes it with torch and torchvision.

The whole batch goes through each operator at once. Logits are compared with thresholds as they
are, and only those that pass are activated and have their boxes decoded.
"""

import itertools

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.models.multibox.descriptors import Nms


class TorchvisionDetector:
    def __init__(
        self, bundle: Bundle, mode: Nms, thresholds: np.ndarray, iou: float, limit: int, device: str
    ) -> None:
        head = bundle.manifest.head
        if (head.activation, head.coding) != ("sigmoid", "centre_size"):
            raise SetupError("the multibox peer takes sigmoid scores and centre-size boxes only")
        self._per_class, self._iou, self._limit = mode == Nms.PER_CLASS, iou, limit
        order = [1, 0, 3, 2] if head.order == "yx" else [0, 1, 2, 3]
        self._anchors = torch.tensor(bundle.anchors[:, order], device=device)
        self._variances = torch.tensor([head.variances[i] for i in order], device=device)
        self._logits = torch.tensor(thresholds, device=device).clamp(max=1).logit()
        self._first_column = int(np.argmax(thresholds < np.inf))  # after the background

    def passing(self, scores: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The image, anchor, column and logit of each candidate, in the order of the images.

        A `top_k` other than 0 keeps only that many an image: inexact, but what users do when a
        low threshold lets a flood through.
        """
        logits, bounds, width = scores, self._logits, scores.shape[2]
        if not self._per_class:
            logits, columns = scores[..., self._first_column :].max(dim=2)
            columns += self._first_column
            bounds = bounds[columns]
        passes = logits >= bounds
        logits = logits.flatten(1)
        if top_k:
            masked = logits.where(passes.flatten(1), -torch.inf)
            best, indices = masked.topk(top_k, sorted=False)
            image, place = (best > -torch.inf).nonzero(as_tuple=True)
            index = indices[image, place]
        else:
            image, index = passes.flatten(1).nonzero(as_tuple=True)
        if self._per_class:
            return image, index // width, index % width, logits[image, index]
        return image, index, columns[image, index], logits[image, index]

    def detect(self, boxes: Tensor, scores: Tensor, top_k: int, calls: int) -> tuple[Tensor, ...]:
        """The best of each image after NMS, with corners in the network's own order of axes.

        NMS is quadratic, so many candidates go faster in several `calls`, each for some images.
        """
        image, anchor, column, logit = self.passing(scores, top_k)
        offsets, anchors = boxes[image, anchor] * self._variances, self._anchors[anchor]
        centre = torch.addcmul(anchors[:, :2], offsets[:, :2], anchors[:, 2:])
        half = offsets[:, 2:].exp() * anchors[:, 2:] / 2
        score, corners = logit.float().sigmoid(), torch.cat([centre - half, centre + half], 1)
        # batched_nms's offsets, without its fallback to one call a class. Spreading images along
        # one axis and classes along the other also keeps more of float32's precision.
        group = column if self._per_class else image
        apart = corners + 8 * torch.stack([image, group, image, group], 1)
        if calls == 1:
            kept = nms(apart, score, self._iou)
        else:
            firsts = torch.arange(calls + 1, device=image.device) * len(boxes) // calls
            parts = itertools.pairwise(torch.searchsorted(image, firsts).tolist())
            kept = torch.cat([a + nms(apart[a:b], score[a:b], self._iou) for a, b in parts])
        image, by_image = image[kept].sort(stable=True)
        place = torch.arange(len(image), device=image.device) - torch.searchsorted(image, image)
        best = (place < self._limit).nonzero()[:, 0]
        kept = kept[by_image[best]]
        return image[best], column[kept], score[kept], corners[kept].clamp(0, 1)
