"""Non-maximum suppression at a fixed size, as MIL's own op."""

from __future__ import annotations

from engine.backend.coreml import internals
from engine.backend.coreml.conversion.helpers import cut, reshape
from engine.backend.coreml.conversion.tensors import MilTensor, call

# Before iOS 17 the op drops the scores below a threshold, so none may be -inf.
_LOWEST_SCORE, _SCORE_THRESHOLD = -3.3e38, -3.4e38


def nms_in_slots(boxes: MilTensor, scores: MilTensor, iou_threshold: float, slots: int) -> MilTensor:
    """The indices of the boxes that survive, best first, followed by -1. The boxes are given by two corners."""
    # MIL takes a batch of boxes that are given by their centers and extents.
    corners = cut(boxes, 1, 0, 2)
    extents = cut(boxes, 1, 2, 4) - corners
    boxes = call("expand_dims", x=call("concat", values=[corners + extents * 0.5, extents], axis=1), axes=[0])
    operands: dict[str, MilTensor | float]
    if internals.is_building_for(17):
        operands = {"boxes": call("transpose", x=boxes, perm=[0, 2, 1]), "scores": reshape(scores, [1, 1, -1])}
    else:
        scores = reshape(call("maximum", x=scores, y=_LOWEST_SCORE), [1, -1, 1])
        operands = {"boxes": boxes, "scores": scores, "score_threshold": _SCORE_THRESHOLD}
    indices = call("non_maximum_suppression", **operands, iou_threshold=float(iou_threshold), max_boxes=slots)[2]
    return reshape(indices, [slots])
