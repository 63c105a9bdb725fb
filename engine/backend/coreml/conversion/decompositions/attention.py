"""The operands of attention, in the form that its converter needs."""

from __future__ import annotations

from typing import Any

from engine.backend.coreml.conversion.helpers import reshape
from engine.backend.coreml.conversion.tensors import MilTensor, call


def repeat_heads(x: MilTensor, heads: Any) -> MilTensor:
    """Keys or values with one head for each of `heads` query heads. Consecutive query heads share theirs."""
    *batch, own, length, depth = x.shape
    if x.rank > 4:  # A tile would need a sixth axis.
        return call("gather", x=x, indices=call("range_1d", start=0, end=heads, step=1) * own // heads, axis=x.rank - 3)
    copies = call("tile", x=call("expand_dims", x=x, axes=[-3]), reps=[1] * (x.rank - 2) + [heads // own, 1, 1])
    return reshape(copies, [*batch, heads, length, depth])
