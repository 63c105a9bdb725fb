"""Attention in other arrangements than the model's."""

from __future__ import annotations

from typing import Any

import torch

from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import is_one, reshape


def attention_scores(query: FxTensor, keys: FxTensor, factor: Any, divisor: Any, mask: Any) -> FxTensor:
    """The product of queries and keys, times `factor` or divided by `divisor`, plus `mask`. Each may be None."""
    aten = query.builder.aten
    scores = aten.matmul(query, aten.transpose(keys, keys.rank - 2, keys.rank - 1))
    if factor is not None:
        scores = scores * factor
    if divisor is not None:
        scores = scores / divisor
    return scores if mask is None else scores + mask


def attention_on_shared_keys(
    builder: ReplacementBuilder, query: FxTensor, keys: FxTensor, values: FxTensor, mask: Any, is_causal: bool
) -> FxTensor:
    """The attention call, with the query heads that share a key head stacked into one longer head."""
    aten = builder.aten
    batch, query_heads, length, depth = query.shape
    heads = keys.shape[1]
    group = query_heads // heads
    # A stacked query's row is no longer its position, so a causal mask must be written out.
    if is_causal:
        mask = aten.tril(aten.ones([length, keys.shape[2]], dtype=torch.bool))
    if mask is not None and mask.rank > 1 and not is_one(mask.meta.shape[-2]):
        mask = aten.repeat(mask, [1] * (mask.rank - 2) + [group, 1])
    stacked = reshape(query, [batch, heads, group * length, depth])
    return reshape(builder.stock(stacked, keys, values, mask, is_causal=False, enable_gqa=False), builder.result.shape)
