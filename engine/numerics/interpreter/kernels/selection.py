"""Ops that pick elements by value. MIL does not order equal elements; here the earlier one comes first."""

import math

import torch
from coremltools import target
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import kernel


@kernel
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero()


@kernel
def argsort(x: Tensor, axis: int, ascending: bool) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True)


@kernel
def topk(
    x: Tensor,
    k: int,
    axis: int,
    ascending: bool,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> list[Tensor]:
    """Always sorts, which is one of the orders that `sort=False` allows."""
    indices = argsort(x, axis, ascending).narrow(axis, 0, x.shape[axis] if k == -1 else k)
    values = x.gather(axis, indices)
    return [values, indices] if return_indices else [values]


def _surviving_boxes(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float, max_boxes: int, per_class: bool
) -> Tensor:
    centers, extents = boxes[:, :2], boxes[:, 2:]
    lows, highs, areas = centers - extents / 2, centers + extents / 2, extents.prod(1)
    best_scores, classes = scores.max(1)
    candidates = best_scores.argsort(descending=True, stable=True)
    candidates = candidates[best_scores[candidates] >= score_threshold]
    kept: list[int] = []
    while len(candidates) and len(kept) < max_boxes:
        best, rest = int(candidates[0]), candidates[1:]
        kept.append(best)
        shared = (highs[rest].minimum(highs[best]) - lows[rest].maximum(lows[best])).clamp(min=0).prod(1)
        suppressed = shared / (areas[rest] + areas[best] - shared) > iou_threshold
        if per_class:
            suppressed &= classes[rest] == classes[best]
        candidates = rest[~suppressed]
    return torch.tensor(kept, dtype=torch.int64)


@kernel
def non_maximum_suppression(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_boxes: int,
    per_class_suppression: bool,
    opset: target,
    score_threshold: float = -math.inf,
) -> list[Tensor]:
    """Unused slots hold zeros and the index -1, which the frontend filters on."""
    boxes_last = opset >= target.iOS17
    if boxes_last:
        boxes, scores = boxes.mT, scores.mT
    indices = torch.full((len(boxes), max_boxes), -1)
    for slots, image_boxes, image_scores in zip(indices, boxes, scores, strict=True):
        kept = _surviving_boxes(
            image_boxes, image_scores, iou_threshold, score_threshold, max_boxes, per_class_suppression
        )
        slots[: len(kept)] = kept
    used = indices >= 0
    images = torch.arange(len(boxes))[:, None]
    boxes, scores = (torch.where(used[..., None], values[images, indices], 0) for values in (boxes, scores))
    return [boxes.mT, scores.mT, indices] if boxes_last else [boxes, scores, indices, used.sum(1)]
