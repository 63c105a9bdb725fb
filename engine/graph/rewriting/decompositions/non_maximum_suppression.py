"""An op of our own that carries non-maximum suppression, at a fixed size, from a `replace:` to a `convert:`.

No ATen op does that, and torchvision's has a data-dependent shape, which a delegate cannot return.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("coreml_rules::surviving_boxes", mutates_args=())
def _surviving_boxes(boxes: Tensor, scores: Tensor, iou_threshold: float, slots: int) -> Tensor:
    """The reference that the checks run. Boxes are given by two corners."""
    if boxes.shape != (len(scores), 4) or scores.dim() != 1 or {boxes.dtype, scores.dtype} != {torch.float32}:
        raise ValueError("surviving_boxes takes float32 boxes of shape [n, 4], and scores of shape [n]")
    if slots < 1 or not len(scores) or iou_threshold < 0:
        raise ValueError("surviving_boxes needs at least one box, one slot, and a threshold that is not negative")
    lows, highs = boxes[:, :2], boxes[:, 2:]
    areas, found = (highs - lows).prod(1), torch.full((slots,), -1)
    candidates = scores.argsort(descending=True, stable=True)
    for slot in range(slots):
        if not len(candidates):
            break
        best, rest = candidates[0], candidates[1:]
        found[slot] = best
        shared = (highs[rest].minimum(highs[best]) - lows[rest].maximum(lows[best])).clamp(min=0).prod(1)
        candidates = rest[~(shared / (areas[best] + areas[rest] - shared) > iou_threshold)]
    return found


@_surviving_boxes.register_fake
def _declared(boxes: Tensor, scores: Tensor, iou_threshold: float, slots: int) -> Tensor:
    return boxes.new_empty((slots,), dtype=torch.int64)


def surviving_boxes(boxes: Any, scores: Any, iou_threshold: float, slots: int) -> Any:
    """The indices that non-maximum suppression keeps, best first, followed by -1 up to a length of `slots`."""
    return boxes.apply(torch.ops.coreml_rules.surviving_boxes.default, scores, iou_threshold, slots)
