"""Roots of sums of squares. A square overflows float16 from 256 on, so each operand is divided by its peak first."""

from __future__ import annotations

import math
from typing import Any

import torch

from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import is_dynamic, reshape

# The bounds of a peak. The lower keeps zeros from being divided by themselves, and the upper does so for an infinity.
_FLOAT16_PEAKS, _FLOAT32_PEAKS = (1e-4, 60000.0), (1e-30, 1e38)
_LARGEST_SUM = 32768
# For a sum whose length is known only at run time. It allows half a million terms.
_DYNAMIC_HEADROOM = 4
# The inverse of a smaller root overflows float16. The floor leaves room for its own rounding, as it is subnormal there.
_TINY_ROOT, _ROOT_FLOOR = 2e-5, 1.7e-5


def hypot(builder: ReplacementBuilder, a: FxTensor, b: FxTensor, *, in_float16: bool) -> FxTensor:
    """`aten.hypot` in the dtype of the call's result, without squaring anything larger than 1."""
    aten = builder.aten
    a, b = (side.to(builder.result.meta.dtype) for side in (a, b))
    peak = aten.clamp(aten.maximum(abs(a), abs(b)), *(_FLOAT16_PEAKS if in_float16 else _FLOAT32_PEAKS))
    return aten.sqrt(aten.square(a / peak) + aten.square(b / peak)) * peak


def root_of_squares(
    builder: ReplacementBuilder,
    x: FxTensor,
    dims: list[int],
    eps: float,
    total: FxTensor,
    *,
    is_mean: bool,
    inverse: bool,
) -> FxTensor:
    """The call's `sqrt(total + eps)` or its inverse, where `total` is the sum or the mean of the squares of `x`."""
    aten, shape, root_eps = builder.aten, builder.result.shape, eps**0.5
    wide = aten._to_copy(x, dtype=torch.float32)
    peak = aten.clamp(aten.amax(abs(wide), dims, True), max(root_eps, _FLOAT16_PEAKS[0]), _FLOAT16_PEAKS[1])
    headroom = 1 if is_mean else _headroom([x.meta.shape[dim] for dim in dims])
    scaled = wide / peak if headroom == 1 else wide / peak / headroom

    # From here on, the unit is the peak times the headroom.
    radicand, unit = reshape(total.with_operand(scaled * scaled), shape), reshape(peak, shape)
    if root_eps:
        radicand = radicand + aten.square(root_eps / headroom / unit)
    if not inverse:
        root = aten.sqrt(radicand) * unit
        return root if headroom == 1 else root * headroom
    inverse_root = _finite_rsqrt(radicand, root_eps, unit, headroom)
    return (inverse_root if headroom == 1 else inverse_root / headroom) / unit


def root_of_variance(
    builder: ReplacementBuilder, x: FxTensor, dims: list[int], eps: float, variance: FxTensor, *, inverse: bool
) -> FxTensor:
    """The call's `sqrt(variance + eps)` or its inverse, where `variance` is that of `x`."""
    aten, shape, root_eps = builder.aten, builder.result.shape, eps**0.5
    wide = aten._to_copy(x, dtype=torch.float32)
    mean = aten.mean(wide, dims, True)
    peak = aten.clamp(aten.amax(abs(wide - mean), dims, True), max(root_eps, _FLOAT16_PEAKS[0]), _FLOAT16_PEAKS[1])
    # A difference of halves cannot overflow.
    deviations, unit = (wide * 0.5 - mean * 0.5) / (peak * 0.5), reshape(peak, shape)
    radicand = reshape(variance.with_operand(deviations), shape) + aten.square(root_eps / unit)
    return _finite_rsqrt(radicand, root_eps, unit) / unit if inverse else aten.sqrt(radicand) * unit


def _headroom(sizes: list[Any]) -> float:
    """The square of each scaled element is at most 1, so a long sum needs its elements divided by this as well."""
    if any(map(is_dynamic, sizes)):
        return _DYNAMIC_HEADROOM
    return max(1, (math.prod(map(int, sizes)) / _LARGEST_SUM) ** 0.5)


def _finite_rsqrt(radicand: FxTensor, root_eps: float, unit: FxTensor, headroom: float = 1) -> FxTensor:
    """With a tiny epsilon, the inverse root for a row of zeros is finite in torch. A floor keeps it so in float16."""
    aten = radicand.builder.aten
    if 0 < root_eps < _TINY_ROOT:
        radicand = aten.maximum(radicand, aten.square(_ROOT_FLOOR / headroom / unit))
    return aten.rsqrt(radicand)
