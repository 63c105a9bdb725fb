"""Constant padding by amounts that are known only at run time."""

from __future__ import annotations

import math
from typing import Any

import torch

from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import is_dynamic
from engine.graph.rewriting.decompositions.resampling import gathered
from engine.numerics.dtypes import FLOAT16_MAX


def pad_by_gather(builder: ReplacementBuilder, x: FxTensor, pad: list[Any], value: Any) -> FxTensor:
    """The call's constant padding. An axis with a run-time amount, which may be negative, is gathered."""
    amounts: list[Any] = []
    sources: list[FxTensor | None] = []
    # `pad` has the amounts before and after each axis, from the last axis backwards.
    for size, before, after in zip(reversed(x.shape), pad[::2], pad[1::2], strict=False):
        # A gathered axis gets one element of padding, which every position outside the axis reads.
        is_gathered = is_dynamic(before) or is_dynamic(after)
        amounts += [0, 1] if is_gathered else [before, after]
        sources.insert(0, _sources(builder, size, before, after) if is_gathered else None)
    # torch refuses a value beyond the dtype only when it pads, so a call that only crops may have one.
    changes = {"value": 0} if _is_beyond(value, x.meta.dtype) else {}
    return gathered(builder.stock(x, pad=amounts, **changes), sources)


def _sources(builder: ReplacementBuilder, size: Any, before: Any, after: Any) -> FxTensor:
    """For each position of the padded axis, the position that it reads. That is `size` for the padding."""
    aten = builder.aten
    positions = aten.arange(size + before + after) - before
    is_inside = aten.logical_and(positions >= 0, positions < size)
    return aten.where(is_inside, positions, aten.scalar_tensor(size, dtype=torch.int64))


def _is_beyond(value: Any, dtype: torch.dtype) -> bool:
    if value is None or isinstance(value, FxTensor) or dtype.is_complex or dtype == torch.bool:
        return False
    if dtype.is_floating_point:
        return dtype == torch.float16 and FLOAT16_MAX < abs(value) < math.inf
    # torch wraps a negative value into an unsigned dtype.
    span = torch.iinfo(dtype).max + 1
    return not -span <= value < span
