"""Helpers that resample the last axes of a tensor one after the other. Each has an entry an axis, and None skips it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.axes import before_axes


def _last_axes(entries: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Each axis is counted from the end."""
    return ((dim, entry) for dim, entry in enumerate(entries, -len(entries)) if entry is not None)


def gathered(x: FxTensor, indices: list[Any]) -> FxTensor:
    """`x` with each of its last axes read at a list of positions. None skips an axis."""
    for dim, index in _last_axes(indices):
        x = x.builder.aten.index_select(x, x.rank + dim, index)
    return x


def interpolated(x: FxTensor, taps: list[Any]) -> FxTensor:
    """Along each of the last axes, a weighted sum of gathers. An axis has `[positions, weights]` pairs, or None."""
    for dim, pairs in _last_axes(taps):
        first, *others = (
            x.builder.aten.index_select(x, x.rank + dim, index) * before_axes(weight.to(x.meta.dtype), -dim - 1)
            for index, weight in pairs
        )
        x = sum(others, first)
    return x


def multiplied(x: FxTensor, matrices: list[Any]) -> FxTensor:
    """`x` with a `[new size, old size]` matrix applied to each of its last axes. None skips an axis."""
    aten = x.builder.aten
    for dim, matrix in _last_axes(matrices):
        rows = x if dim == -1 else aten.transpose(x, dim, -1)
        rows = aten.matmul(rows, aten.transpose(matrix.to(x.meta.dtype), 0, 1))
        x = rows if dim == -1 else aten.transpose(rows, dim, -1)
    return x


def window_maxima(x: FxTensor, masks: list[Any]) -> FxTensor:
    """Along each of the last axes, the maximum under each row of a `[new size, old size]` mask. None skips an axis."""
    aten = x.builder.aten
    for dim, mask in _last_axes(masks):
        outside = before_axes(aten.logical_not(mask), -dim - 1)
        spread = aten.unsqueeze(x, dim - 1)
        lowest = aten.scalar_tensor(-math.inf, dtype=x.meta.dtype)
        x = aten.amax(aten.where.self(outside, lowest, spread), [dim])
    return x


def without_infinities(x: FxTensor) -> FxTensor:
    """`x` with 30,000 of the same sign for each infinity, so that a product with a weight of 0 is not NaN."""
    aten = x.builder.aten
    return aten.where(abs(x) == math.inf, aten.clamp(x, -30000.0, 30000.0), x)
