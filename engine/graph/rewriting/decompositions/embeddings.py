"""Pools the rows of an embedding in bags. A mask has a row for each bag, and a column for each looked-up entry."""

from __future__ import annotations

from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.resampling import window_maxima


def bag_members(
    weight: FxTensor, indices: FxTensor, offsets: FxTensor, include_last_offset: bool, padding_idx: int | None
) -> FxTensor:
    """A mask of the entries that count in each bag, from the arguments of `embedding_bag`."""
    aten = weight.builder.aten
    # An entry is in the last bag that starts at or before it.
    bag_of_entry = aten.sum(aten.unsqueeze(offsets, 1) <= aten.arange(indices.shape[0]), [0]) - 1
    members = aten.unsqueeze(aten.arange(offsets.shape[0] - int(include_last_offset)), 1) == bag_of_entry
    if padding_idx is None:
        return members
    return aten.logical_and(members, indices != (padding_idx if padding_idx >= 0 else weight.shape[0] + padding_idx))


def bag_sums(rows: FxTensor, members: FxTensor, weights: FxTensor | None) -> FxTensor:
    """The sum of each bag's rows. `weights` has a factor for each row, or is None."""
    shares = members.to(rows.meta.dtype)
    return rows.builder.aten.matmul(shares if weights is None else shares * weights, rows)


def bag_means(rows: FxTensor, members: FxTensor) -> FxTensor:
    """The mean of each bag's rows. An empty bag gives zeros."""
    aten, shares = rows.builder.aten, members.to(rows.meta.dtype)
    return aten.matmul(shares, rows) / aten.clamp(aten.sum(shares, [1], True), 1)


def bag_maxima(rows: FxTensor, members: FxTensor) -> FxTensor:
    """The maximum of each bag's rows. An empty bag gives zeros."""
    aten = rows.builder.aten
    counts = aten.sum(members.to(rows.meta.dtype), [1], True)
    return aten.masked_fill(window_maxima(rows, [members, None]), counts == 0, 0)
