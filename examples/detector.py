"""A small single-stage detector with its post-processing: box decoding, a score threshold and suppression by class.

It needs torchvision. The network, the decoding and the suppression are one delegate. Only the final trim, whose length
depends on the image, runs outside Core ML.
"""

import torch
from torch import nn
from torchvision.ops import batched_nms

SIDE, STRIDE, CLASSES = 96, 8, 5
CANDIDATES, MOST_DETECTIONS = 64, 20
LOWEST_SCORE, MOST_OVERLAP = 0.3, 0.5


class Detector(nn.Module):
    centers: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 2, 2), nn.ReLU())
        self.head = nn.Conv2d(32, 4 + CLASSES, 3, padding=1)
        steps = torch.arange(STRIDE / 2, SIDE, STRIDE)
        self.register_buffer("centers", torch.cartesian_prod(steps, steps).flip(1))

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        cells = self.head(self.backbone(image))[0].flatten(1).T
        reach, logits = cells[:, :4].sigmoid() * 4 * STRIDE, cells[:, 4:]
        boxes = torch.cat([self.centers - reach[:, :2], self.centers + reach[:, 2:]], 1)
        scores, labels = logits.sigmoid().max(1)

        # A fixed number of candidates keeps the shapes static. A weak box never suppresses a stronger one, so the
        # threshold can wait until after the suppression.
        scores, best = scores.topk(CANDIDATES)
        boxes, labels = boxes[best], labels[best]
        kept = batched_nms(boxes, scores, labels, MOST_OVERLAP)
        kept = kept[(scores > LOWEST_SCORE)[kept]][:MOST_DETECTIONS]
        return boxes[kept], scores[kept], labels[kept]


def build() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    return Detector().eval(), (torch.randn(1, 3, SIDE, SIDE) * 8,)
