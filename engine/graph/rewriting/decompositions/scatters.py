"""Scatters that MIL lacks, built from its gathers and from scatters that include the data's own values."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import broadcast, reshape


def scatter_reduced(x: FxTensor, dim: int, index: Any, src: Any, reduce: str, include_self: bool) -> FxTensor:
    """`scatter_reduce`, from scatters that include `x`, take no mean, and have an index that spans the other dims.
    `src` may be a number."""
    aten = x.builder.aten
    if statically_known_true(index.meta.numel() == 0):
        return aten.clone(x)
    if not isinstance(src, FxTensor):
        src = aten.full_like(index, src, dtype=x.meta.dtype)
    if x.dtype == "bool":
        x, src = (aten._to_copy(each, dtype=torch.int32) for each in (x, src))
        return scatter_reduced(x, dim, index, src, reduce, include_self) > 0
    if min(x.rank, index.rank, src.rank) == 0:
        flat, index, src = (reshape(each, [-1]) for each in (x, index, src))
        return reshape(scatter_reduced(flat, 0, index, src, reduce, include_self), x.shape)
    for d in range(x.rank):
        if not _same_size(src, index, d):
            src = aten.slice(src, d, 0, index.shape[d])
    return _on_spanned_part(x, dim % x.rank, index, src, reduce, include_self)


def _same_size(a: FxTensor, b: FxTensor, dim: int) -> bool:
    return statically_known_true(a.meta.shape[dim] == b.meta.shape[dim])


def _on_spanned_part(x: FxTensor, dim: int, index: FxTensor, *rest: Any, first: int = 0) -> FxTensor:
    """In the other dims, a shorter index reaches only the start of `x`."""
    aten = x.builder.aten
    for d in range(first, x.rank):
        if d != dim and not _same_size(x, index, d):
            end = index.shape[d]
            part = _on_spanned_part(aten.slice(x, d, 0, end), dim, index, *rest, first=d + 1)
            return aten.cat([part, aten.slice(x, d, end)], d)
    return _reduced(x, dim, index, *rest)


def _reduced(x: FxTensor, dim: int, index: FxTensor, src: FxTensor, reduce: str, include_self: bool) -> FxTensor:
    aten = x.builder.aten
    if reduce == "mean":
        total = _reduced(x, dim, index, src, "sum", include_self)
        # Float16 cannot count beyond 2,048.
        ones, votes = (aten.ones_like(each, dtype=torch.int32) for each in (x, index))
        count = _reduced(ones, dim, index, votes, "sum", include_self)
        count = aten._to_copy(count, dtype=x.meta.dtype)
        return total / count if x.meta.is_floating_point() else total // count
    if not include_self:
        # Any one of a position's values is neutral for their maximum or minimum, whatever their dtype.
        neutral = src if reduce in ("amax", "amin") else aten.full_like(src, int(reduce == "prod"))
        x = aten.scatter.src(x, dim, index, neutral)
    if reduce == "sum":
        return aten.scatter_add(x, dim, index, src)
    return aten.scatter_reduce(x, dim, index, src, reduce)


def masked_scatter(
    builder: ReplacementBuilder, x: FxTensor, mask: FxTensor, source: FxTensor, *, by_rows: bool
) -> FxTensor:
    """`aten.masked_scatter` as a gather from `source`. With `by_rows`, the mask has one entry for each row."""
    aten, shape = builder.aten, builder.result.shape
    chosen = broadcast(mask, [*shape[:-1], 1] if by_rows else shape)
    # The count of chosen positions so far says which entry of the source is next. The others read any entry.
    counts = aten.cumsum(reshape(chosen, [-1]).to(torch.int32), 0, dtype=torch.int32)
    entries = reshape(source, [-1, shape[-1] if by_rows else 1])
    return aten.where(chosen, reshape(aten.index_select(entries, 0, aten.clamp(counts - 1, 0)), shape), x)
