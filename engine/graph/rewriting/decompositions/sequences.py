"""Scans, sorts and splits along one axis."""

from __future__ import annotations

from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.axes import before_axes


def running_maximum(x: FxTensor, dim: int, longest: int) -> FxTensor:
    """The largest element so far along `dim`, which is at most `longest`. Each step doubles how far back it looks."""
    aten = x.builder.aten
    positions = aten.arange.default(x.shape[dim])
    for step in range((longest - 1).bit_length()):
        earlier = aten.clamp.default(positions - 2**step, 0)
        x = aten.maximum(x, aten.index_select(x, dim % x.rank, earlier))
    return x


def running_logsumexp(x: FxTensor, dim: int, longest: float) -> FxTensor:
    """`logcumsumexp` along `dim`, which is at most `longest`. Each step doubles how far back it looks, and takes the
    exponential only of what is at most 0."""
    aten = x.builder.aten
    zero = aten.scalar_tensor(0.0, dtype=x.meta.dtype)
    positions = aten.arange.default(x.shape[dim])
    for step in range(int(min(longest, 2**31) - 1).bit_length()):
        earlier = aten.index_select(x, dim % x.rank, aten.clamp.default(positions - 2**step, 0))
        high, low = aten.maximum(x, earlier), aten.minimum(x, earlier)
        # The difference of two equal infinities would be NaN.
        gap = aten.where.self(low == high, zero, low - high)
        joined = high + aten.log1p(aten.exp(gap))
        x = aten.where.self(before_axes(positions >= 2**step, x.rank - 1 - dim % x.rank), joined, x)
    return x


def stable_sort(x: FxTensor, dim: int, descending: bool) -> list[FxTensor]:
    """The values and the indices of a stable sort, from two calls of `topk`."""
    aten, length = x.builder.aten, x.shape[dim]
    values, indices = aten.topk(x, length, dim, descending)
    # topk leaves equal elements in any order. So each run of them gets a number, and is sorted again by its indices.
    run = aten.cumsum(aten.ne(values, aten.roll(values, [1], [dim])), dim)
    keys, _ = aten.topk(run * length + indices, length, dim, False)
    return [values, keys % length]


def split_around_empty_parts(x: FxTensor, sizes: list[int], dim: int) -> list[FxTensor]:
    """`split_with_sizes`, from a split that has no empty part. Each empty part is a slice of its own."""
    aten = x.builder.aten
    filled = iter(aten.split_with_sizes(x, [size for size in sizes if size > 0], dim))
    return [next(filled) if size > 0 else aten.slice(x, dim, 0, 0) for size in sizes]
