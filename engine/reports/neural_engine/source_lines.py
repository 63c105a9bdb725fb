"""Gives the ops of a finished file their source lines, from the plan that was saved when it was lowered."""

from __future__ import annotations

import re

from engine.errors import EngineError
from engine.reports.neural_engine.device_comparison import every_op
from engine.reports.neural_engine.eligibility import DelegateEligibility, Eligibility


def take_lines(result: Eligibility, planned: Eligibility, plan_name: str) -> None:
    for delegate in result.delegates:
        matches = [each for each in planned.delegates if _is_same(delegate, each)]
        place = delegate.method, delegate.delegate
        # A package extracted from a .pte has lost its method name and delegate number.
        matches = [each for each in matches if (each.method, each.delegate) == place] or matches
        if len(matches) != 1:
            problem = "several of its delegates have" if matches else "none of its delegates has"
            raise EngineError(
                f"{plan_name} is not this file's plan: {problem} the ops of {delegate.method}, delegate "
                f"{delegate.delegate}; save both with one `engine lower --plan`"
            )
        for op, known in zip(every_op(delegate), every_op(matches[0]), strict=True):
            op.node, op.source = known.node, known.source
    if len(result.delegates) == len(planned.delegates):
        result.share_outside = planned.share_outside


def _is_same(ours: DelegateEligibility, planned: DelegateEligibility) -> bool:
    """Compares ops ignoring digits in their names, which coremltools takes from a process-wide counter."""
    first, second = ([(op.op, re.sub(r"\d+", "", op.name)) for op in every_op(each)] for each in (ours, planned))
    if first != second or not (ours.basis and planned.basis):
        return first == second
    return [op.condition for op in ours.basis.ops] == [op.condition for op in planned.basis.ops]
