"""Non-maximum suppression at a fixed size, and an op of our own that carries it from a `replace:` to a `convert:`.

No ATen op does that, and torchvision's has a data-dependent shape, which a delegate cannot return.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from engine.graph.rewriting.builder import FxTensor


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


def surviving_boxes(boxes: FxTensor, scores: FxTensor, iou_threshold: float, slots: int) -> FxTensor:
    """The indices that non-maximum suppression keeps, best first, followed by -1 up to a length of `slots`."""
    return boxes.apply(torch.ops.coreml_rules.surviving_boxes.default, scores, iou_threshold, slots)


def nms(boxes: FxTensor, scores: FxTensor, iou_threshold: float, slots: int) -> FxTensor:
    """torchvision's `nms` of at most `slots` boxes: `surviving_boxes`, without its unused slots."""
    aten = boxes.builder.aten
    boxes, scores = (aten._to_copy(each, dtype=torch.float32) for each in (boxes, scores))
    kept = surviving_boxes(boxes, scores, iou_threshold, slots)
    return aten.index(kept, [kept >= 0])


def nms_after_padding(boxes: FxTensor, scores: FxTensor, iou_threshold: float, slots: int) -> FxTensor:
    """`nms` of boxes whose number depends on data. They are padded to `slots`, so that Core ML gets a fixed shape."""
    aten = boxes.builder.aten
    # Export does not always know that there are as many scores as boxes.
    spare_boxes, spare_scores = slots - boxes.shape[0], slots - scores.shape[0]
    boxes, scores = (aten._to_copy(each, dtype=torch.float32) for each in (boxes, scores))
    is_real = aten.constant_pad_nd(aten.ones_like(scores), [0, spare_scores]) > 0
    # The padding comes last and is all one box, so it suppresses no real box and is removed in one step.
    unit_box = (aten.arange(4) > 1).to(torch.float32)
    boxes = aten.where(aten.unsqueeze(is_real, 1), aten.constant_pad_nd(boxes, [0, 0, 0, spare_boxes]), unit_box)
    kept = surviving_boxes(boxes, aten.constant_pad_nd(scores, [0, spare_scores], -math.inf), iou_threshold, slots)
    return aten.index(kept, [aten.logical_and(kept >= 0, kept < aten.sum(is_real))])
