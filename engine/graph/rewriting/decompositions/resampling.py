"""Helpers that resample the last axes of a tensor one after the other. Each has an entry an axis, and None skips it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from engine.graph.rewriting.builder import FxTensor

_aten = torch.ops.aten


def _last_axes(entries: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Each axis is counted from the end."""
    return ((dim, entry) for dim, entry in enumerate(entries, -len(entries)) if entry is not None)


def _before_axes(x: FxTensor, count: int) -> FxTensor:
    for _ in range(count):
        x = x.apply(_aten.unsqueeze.default, -1)
    return x


def _as_dtype_of(x: FxTensor, other: FxTensor) -> FxTensor:
    return x if x.dtype == other.dtype else x.apply(_aten._to_copy.default, dtype=other.meta.dtype)


def gathered(x: FxTensor, indices: list[Any]) -> FxTensor:
    """`x` with each of its last axes read at a list of positions. None skips an axis."""
    for dim, index in _last_axes(indices):
        x = x.apply(_aten.index_select.default, x.rank + dim, index)
    return x


def interpolated(x: FxTensor, taps: list[Any]) -> FxTensor:
    """Along each of the last axes, a weighted sum of gathers. An axis has `[positions, weights]` pairs, or None."""
    for dim, pairs in _last_axes(taps):
        first, *others = (
            x.apply(_aten.index_select.default, x.rank + dim, index) * _before_axes(_as_dtype_of(weight, x), -dim - 1)
            for index, weight in pairs
        )
        x = sum(others, first)
    return x


def multiplied(x: FxTensor, matrices: list[Any]) -> FxTensor:
    """`x` with a `[new size, old size]` matrix applied to each of its last axes. None skips an axis."""
    for dim, matrix in _last_axes(matrices):
        rows = x if dim == -1 else x.apply(_aten.transpose.int, dim, -1)
        rows = rows.apply(_aten.matmul.default, _as_dtype_of(matrix, x).apply(_aten.transpose.int, 0, 1))
        x = rows if dim == -1 else rows.apply(_aten.transpose.int, dim, -1)
    return x


def window_maxima(x: FxTensor, masks: list[Any]) -> FxTensor:
    """Along each of the last axes, the maximum under each row of a `[new size, old size]` mask. None skips an axis."""
    for dim, mask in _last_axes(masks):
        outside = _before_axes(mask.apply(_aten.logical_not.default), -dim - 1)
        spread = x.apply(_aten.unsqueeze.default, dim - 1)
        lowest = x.builder.add(_aten.scalar_tensor.default, [-math.inf], {"dtype": x.meta.dtype})
        x = outside.apply(_aten.where.self, lowest, spread).apply(_aten.amax.default, [dim])
    return x


def running_maximum(x: FxTensor, dim: int, longest: int) -> FxTensor:
    """The largest element so far along `dim`, which is at most `longest`. Each step doubles how far back it looks."""
    positions = x.builder.add(_aten.arange.default, [x.shape[dim]], {})
    for step in range((longest - 1).bit_length()):
        earlier = (positions - 2**step).apply(_aten.clamp.default, 0)
        x = x.apply(_aten.maximum.default, x.apply(_aten.index_select.default, dim % x.rank, earlier))
    return x


def running_logsumexp(x: FxTensor, dim: int, longest: float) -> FxTensor:
    """`logcumsumexp` along `dim`, which is at most `longest`. Each step doubles how far back it looks, and takes the
    exponential only of what is at most 0."""
    zero = x.builder.add(_aten.scalar_tensor.default, [0.0], {"dtype": x.meta.dtype})
    positions = x.builder.add(_aten.arange.default, [x.shape[dim]], {})
    for step in range(int(min(longest, 2**31) - 1).bit_length()):
        earlier = x.apply(_aten.index_select.default, dim % x.rank, (positions - 2**step).apply(_aten.clamp.default, 0))
        high, low = x.apply(_aten.maximum.default, earlier), x.apply(_aten.minimum.default, earlier)
        # The difference of two equal infinities would be NaN.
        gap = (low == high).apply(_aten.where.self, zero, low - high)
        joined = high + gap.apply(_aten.exp.default).apply(_aten.log1p.default)
        x = _before_axes(positions >= 2**step, x.rank - 1 - dim % x.rank).apply(_aten.where.self, joined, x)
    return x
