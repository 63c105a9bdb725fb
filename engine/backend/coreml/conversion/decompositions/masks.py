"""Keeps a mask near float32's limit finite in float16."""

from __future__ import annotations

from typing import Any

import numpy as np

from engine.backend.coreml.conversion.helpers import where
from engine.backend.coreml.conversion.tensors import MilTensor, call
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import SATURATED

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# A saturated value is beyond this, even after a score has been added to it.
_NEAR_SATURATED = 65000


def saturate(x: Any) -> Any:
    """A constant with its finite values clamped to float16's range. Anything else is returned unchanged."""
    data = x.var.val if isinstance(x, MilTensor) and x.dtype == "float32" else x if isinstance(x, float) else None
    if data is None:
        return x
    is_beyond = np.isfinite(data) & (np.abs(data) > FLOAT16_MAX)
    clamped = np.where(is_beyond, np.sign(data) * SATURATED, data).astype(np.float32)
    return call("const", val=clamped[()]) if isinstance(x, MilTensor) else float(clamped)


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
