"""Takes a finite mask out of a softmax's scores, so that only the mask needs the range of float32."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.fx.traceback import NodeSource

from engine.graph.op_groups import ops_in_group
from engine.graph.program import cone
from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.axes import broadcast, reshape, with_rank
from engine.numerics.dtypes import FLOAT16_MAX

# A float32 sum drops a term that is this many powers of two below the other.
_FLOAT32_BITS = 24
# No score that float16 can tell from its neighbours is above 2 to this power.
_SCORE_BITS = 11


class _Terms(NamedTuple):
    """A value as a sum. Each term is a tensor, a number, or None for 0."""

    scores: Any
    mask: Any
    # Whether the model adds the two, as opposed to choosing one of them for each element.
    overlap: bool = False


def mask_normalized(x: FxTensor, dim: int) -> FxTensor:
    """`x`, a sum of scores and finite masks, less the largest entry of the masks along `dim`. It has the same softmax,
    and fits float16."""
    aten = x.builder.aten
    scores, mask, overlap = _terms(x.builder, x.builder.call.graph.values[x.fx])
    if not isinstance(scores, FxTensor) or mask is None:
        return x
    scores, mask = scores.to(x.meta.dtype), with_rank(_tensor(x, mask), x.rank)
    top = aten.amax(mask, [dim], True)
    top = aten.where.self(top == -math.inf, _tensor(x, 0.0), top)
    below = mask - top
    near = aten.clamp.default(below, -FLOAT16_MAX, 0.0)
    # A finite mask stays finite, since it wins a row whose other scores are -inf.
    bias = aten.where.self(below == -math.inf, _tensor(x, -math.inf), near)
    _credit_to_mask(bias, x)
    if overlap:
        # No score may lift a mask that was clamped.
        limit = aten.where.self(below < -FLOAT16_MAX, _tensor(x, math.inf), _absorbed_below(top))
        _credit_to_mask(limit, x)
        scores = aten.where.self(abs(scores) < limit, _tensor(x, 0.0), scores)
    return broadcast(scores + bias, x.shape)


def _credit_to_mask(result: FxTensor, masked: FxTensor) -> None:
    """All nodes with one ancestor share a precision, so the new ones behind `result` become descendants of the mask."""
    builder = result.builder
    new, read = cone([result.fx], builder.added.__contains__)
    source = next(fx for fx in (*read, masked.fx) if builder.call.graph.values[fx].holds_finite_mask)
    for fx in new:
        fx.meta["from_node"] = source.meta.get("from_node") or [NodeSource(source)]


def _absorbed_below(top: FxTensor) -> FxTensor:
    """The size of the scores that vanish when float32 adds them to `top`, which makes a masked row uniform in torch."""
    aten = top.builder.aten
    bits = aten.floor(aten.log2(abs(top) + 1)) - _FLOAT32_BITS
    size = aten.exp(aten.clamp.default(bits, -10, _SCORE_BITS) * math.log(2))
    return aten.where.self(bits > _SCORE_BITS, _tensor(top, math.inf), size * (bits >= -10))


def _tensor(like: FxTensor, term: Any) -> FxTensor:
    if isinstance(term, FxTensor):
        return term
    return like.builder.aten.scalar_tensor(float(term or 0), dtype=torch.float32)


def _terms(builder: Any, value: Any) -> _Terms:
    if isinstance(value, int | float):
        return _Terms(None, value) if abs(value) > FLOAT16_MAX else _Terms(value or None, None)
    whole = builder.operand(value)
    if not getattr(value, "holds_finite_mask", False):
        return _Terms(whole, None)
    terms = None if value.constant or value.producer is None else _terms_of_call(builder, value.producer, whole)
    # Where no scores are found, the model's own ops already compute the mask.
    has_scores = terms is not None and isinstance(terms.scores, FxTensor) and not terms.scores.constant
    return terms if terms is not None and has_scores else _Terms(None, whole)


def _terms_of_call(builder: Any, call: Any, whole: FxTensor) -> _Terms | None:
    def is_in(group: str) -> bool:
        return call.target_name in ops_in_group(group)

    if is_in("MASK_SUMS"):
        first, second = (_terms(builder, each) for each in call.args[:2])
        factor = call.argument("alpha") * (-1 if is_in("MASK_SUBTRACTIONS") else 1)
        second = _each(second, lambda term: term if factor == 1 else term * factor)
        return _Terms(_sum(first.scores, second.scores), _sum(first.mask, second.mask), True)
    if is_in("MASK_FILLS"):
        order = ("mask", "value", "self") if is_in("MASKED_FILLS") else ("condition", "self", "other")
        condition, *branches = map(call.argument, order)
        then, otherwise = (_terms(builder, each) for each in branches)
        if not any(isinstance(each.scores, FxTensor) and not each.scores.constant for each in (then, otherwise)):
            return None
        scores, mask = (
            builder.aten.where.self(condition, _tensor(whole, a), _tensor(whole, b))
            for a, b in zip(then[:2], otherwise[:2], strict=True)
        )
        return _Terms(scores, mask, then.overlap or otherwise.overlap)
    source, *rest = call.args
    if is_in("MASK_SCALINGS") and all(isinstance(each, int | float) and abs(each) <= FLOAT16_MAX for each in rest):
        terms = _terms(builder, source) if source.holds_finite_mask else None
        return terms and _each(terms, lambda term: _tensor(whole, term).apply(call.fx.target, *rest))
    if is_in("MASK_RESHAPES") and source.dtype == whole.dtype:
        terms = _terms(builder, source)
        if terms.scores is None or not is_in("MASK_VIEWS"):
            return terms
        shape = builder.operand(source).shape
        return _each(terms, lambda term: reshape(broadcast(_tensor(whole, term), shape), whole.shape))
    return None


def _each(terms: _Terms, change: Any) -> _Terms:
    scores, mask = (None if term is None else change(term) for term in terms[:2])
    return _Terms(scores, mask, terms.overlap)


def _sum(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second


def attention_written_out(query: Any, key: Any, value: Any, mask: Any, scale: float | None) -> FxTensor:
    """Attention with a float mask, as two products and a softmax. As in torch, a row of -inf gives zeros."""
    aten = query.builder.aten
    keys, values = (_for_each_head(each, query) for each in (key, value))
    if isinstance(depth := query.shape[-1], FxTensor) and scale is None:
        depth = aten.scalar_tensor(depth, dtype=torch.float32)
    scaled = query * (depth**-0.5 if scale is None else scale)
    scores = aten.matmul(scaled, aten.transpose(keys, -1, -2))
    sees = aten.amax(with_rank(mask, 1), [-1], True) > -math.inf
    opened = aten.where.self(sees, mask, _tensor(mask, 0.0))
    _credit_to_mask(opened, mask)
    return aten.matmul(aten._softmax(scores + opened, -1, False), values) * sees


def _for_each_head(x: FxTensor, query: FxTensor) -> FxTensor:
    """With grouped queries, consecutive heads share one head of keys and values."""
    if min(x.rank, query.rank) < 3 or x.meta.shape[-3] in (1, query.meta.shape[-3]) or query.meta.shape[-3] == 1:
        return x
    return x.builder.aten.repeat_interleave.self_int(x, query.meta.shape[-3] // x.meta.shape[-3], -3)
