"""Ops that slide a window along an axis."""

from __future__ import annotations

import math

from engine.backend.coreml.conversion.helpers import cut, permuted, reshape
from engine.backend.coreml.conversion.tensors import MilTensor, call, promote

_MAX_SLICES = 32


def adaptive_mean(x: MilTensor, axis: int, count: int) -> MilTensor:
    """torch's adaptive average pooling along one axis, which must be static unless `count` is 1."""
    if count == 1:
        return call("reduce_mean", x=x, axes=[axis], keep_dims=True)
    size = int(x.var.shape[axis])
    windows = [cut(x, axis, i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    return call("concat", values=[adaptive_mean(window, axis, 1) for window in windows], axis=axis)


def windows(x: MilTensor, axis: int, size: int, step: int) -> MilTensor:
    """torch's `unfold`: each window of `size` along an axis, `step` apart, in a new last axis."""
    axis, x = axis % x.rank, promote([x], "int32")[0]
    rows = permuted(x, [*range(axis), *range(axis + 1, x.rank), axis])
    *others, length = rows.shape
    count, block = (length - size) // step + 1, math.gcd(size, step)
    if size // block <= _MAX_SLICES:
        # A window is a run of whole blocks, so each of its blocks is one strided slice for all windows.
        used = (count - 1) * step + size
        blocks = reshape(cut(rows, -1, 0, used), [*others, used // block, block])
        last = (count - 1) * (step // block) + 1
        parts = [cut(blocks, -2, first, first + last, step // block) for first in range(size // block)]
        result = call("concat", values=parts, axis=-1)
    else:
        starts = reshape(call("range_1d", start=0, end=count, step=1) * step, [-1, 1])
        result = call("gather", x=rows, indices=starts + call("range_1d", start=0, end=size, step=1), axis=x.rank - 1)
    return permuted(result, [*range(axis), x.rank - 1, *range(axis, x.rank - 1), x.rank])
