"""Keeps a mask near float32's limit finite in float16."""

from __future__ import annotations

from typing import Any

import numpy as np

from engine.backend.coreml.conversion.helpers import where
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast
from engine.numerics.dtypes import FLOAT16_MAX

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# A saturated value is beyond this, even after a score has been added to it.
_NEAR_SATURATED = 65000
# Float16's smallest number. A score times this vanishes in a sum with a saturated value, in float32 too. Unlike 0, it
# keeps an infinity.
_VANISHING = 2.0**-24


def saturate(x: Any) -> Any:
    """A constant with its finite values clamped to float16's range. Anything else is returned unchanged."""
    data = x.var.val if isinstance(x, MilTensor) and x.dtype == "float32" else x if isinstance(x, float) else None
    if data is None:
        return x
    clamped = np.where(np.isfinite(data), np.clip(data, -FLOAT16_MAX, FLOAT16_MAX), data).astype(np.float32)
    return call("const", val=clamped[()]) if isinstance(x, MilTensor) else float(clamped)


def saturate_at_run_time(x: MilTensor) -> MilTensor:
    """A tensor with all its values clamped to float16's range, including infinities."""
    return call("clip", x=cast(x, "float32"), alpha=-FLOAT16_MAX, beta=FLOAT16_MAX)


def saturate_masked_rows(mask: MilTensor | None) -> MilTensor | None:
    """`saturate` for the rows of a constant that mask everything. In the others, a large score could outweigh it."""
    if mask is None or not mask.constant or mask.dtype != "float32":
        return mask
    is_open = call("reduce_max", x=mask, axes=[-1], keep_dims=True) > -FLOAT16_MAX
    return where(is_open, call("minimum", x=mask, y=FLOAT16_MAX), saturate(mask))


def unsaturate(x: Any) -> Any:
    """A run-time tensor, with each value at float16's limit moved back to float32's. Anything else is unchanged."""
    if not isinstance(x, MilTensor) or x.constant or x.dtype != "float32":
        return x
    highs = where(x > _NEAR_SATURATED, call("maximum", x=x, y=_FLOAT32_MAX), x)
    return where(x < -_NEAR_SATURATED, call("minimum", x=x, y=-_FLOAT32_MAX), highs)


def absorbed(x: Any, mask: Any, *, is_mask_too: bool = False) -> MilTensor:
    """`x`, made negligible where `mask` is saturated. If it `is_mask_too`, its own saturated values are kept."""
    x = cast(x, "float32")
    kept = _is_ordinary(cast(mask, "float32"))
    if is_mask_too:
        kept = call("maximum", x=kept, y=1 - _is_ordinary(x))
    return x * call("maximum", x=kept, y=_VANISHING)


def absorbed_queries(query: MilTensor, mask: MilTensor) -> MilTensor:
    """The queries, with zeros for each whose row of `mask` is saturated. Its scores are then all equal."""
    return query * _is_ordinary(call("reduce_max", x=cast(mask, "float32"), axes=[-1], keep_dims=True))


def _is_ordinary(x: MilTensor) -> MilTensor:
    """0 where `x` is saturated or infinite, else 1. It takes no `abs`, whose result would count as a float16 peak."""
    return cast(x > -_NEAR_SATURATED, "float32") - cast(x > _NEAR_SATURATED, "float32")
