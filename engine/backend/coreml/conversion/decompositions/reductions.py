"""Sums of exponentials and of powers, in forms whose steps stay within float16's range."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from engine.backend.coreml.conversion.helpers import reshape
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast
from engine.numerics.dtypes import FLOAT16_MAX

# Float16 can sum this many terms of at most 1.
_MOST_TERMS = 60000


def log_softmax(x: MilTensor, dim: int, *, in_float16: bool) -> MilTensor:
    """`x - logsumexp(x)` along `dim`, which keeps the small classes that a softmax loses to underflow."""
    x = cast(x, "float32")
    shifted = x - call("reduce_max", x=x, axes=[dim], keep_dims=True)
    if in_float16 and (shift := _shift_for_long_sum(x, [dim])) is not None:
        shifted = shifted - shift
    return shifted - _log_of_sum(shifted, [dim], keep_dims=True)


def logsumexp(x: MilTensor, dims: list[int], keepdim: bool) -> MilTensor:
    """torch's `logsumexp`, with the maximum subtracted first so that it fits float16. No `dims` stands for all."""
    axes = dims or None
    # The maximum is clipped, so that a row of infinities does not give inf - inf.
    top = call("clip", x=call("reduce_max", x=x, axes=axes, keep_dims=True), alpha=-FLOAT16_MAX, beta=FLOAT16_MAX)
    shift = _shift_for_long_sum(x, dims or range(x.rank))
    total = _log_of_sum(x - top if shift is None else x - top - shift, axes, keepdim)
    total = total + reshape(top, total.shape)
    return total if shift is None else total + shift


def _shift_for_long_sum(x: MilTensor, dims: Sequence[int]) -> MilTensor | None:
    """Each exponential is at most 1. For a very long sum, they must be made smaller by this much more."""
    terms = math.prod(x.var.shape[dim] for dim in dims) if x.rank else 1
    if isinstance(terms, int | np.integer):
        return call("log", x=int(terms) / _MOST_TERMS, epsilon=0.0) if terms > _MOST_TERMS else None
    # A count that is known only at run time is divided as an integer, since float16 cannot hold it.
    parts = math.prod(x.shape[dim] for dim in dims) // _MOST_TERMS + 1
    return call("log", x=cast(parts, "float32"), epsilon=0.0)


def _log_of_sum(exponents: MilTensor, axes: list[int] | None, keep_dims: bool) -> MilTensor:
    return call("log", x=call("reduce_sum", x=call("exp", x=exponents), axes=axes, keep_dims=keep_dims), epsilon=0.0)


def pairwise_distances(x1: MilTensor, x2: MilTensor, p: float) -> MilTensor:
    """torch's `cdist`: the norm of order `p` of the difference between each row of `x1` and each row of `x2`."""
    gaps = abs(call("expand_dims", x=x1, axes=[-2]) - call("expand_dims", x=x2, axes=[-3]))
    if p == math.inf:
        return call("reduce_max", x=gaps, axes=[-1])
    if p == 2:
        return call("reduce_l2_norm", x=gaps, axes=[-1])
    if p <= 1:
        return _norm(gaps, p)
    # A power of the gaps leaves float16's range long before the distance does, so the largest gap is taken out first.
    unit = call("clip", x=call("reduce_max", x=gaps, axes=[-1]), alpha=1e-4, beta=6e4)
    return _norm(gaps / call("expand_dims", x=unit, axes=[-1]), p) * unit


def _norm(gaps: MilTensor, p: float) -> MilTensor:
    return call("reduce_sum", x=gaps ** float(p), axes=[-1]) ** (1 / p)
