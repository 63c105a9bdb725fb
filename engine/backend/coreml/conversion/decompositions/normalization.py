"""Normalization layers, from reductions and arithmetic."""

from __future__ import annotations

from engine.backend.coreml.conversion.helpers import affine, reshape
from engine.backend.coreml.conversion.tensors import MilTensor, call


def rms_norm(x: MilTensor, axes: list[int], eps: float) -> MilTensor:
    """torch's `rms_norm` without its weight. `x` is divided by its peak first, so that float16 can square it."""
    root_eps = abs(eps) ** 0.5
    # The floor keeps a row of zeros from being divided by itself.
    peak = call("maximum", x=call("reduce_max", x=abs(x), axes=axes, keep_dims=True), y=max(root_eps, 1e-4))
    x = x / peak
    scaled_eps = call("square", x=root_eps / peak) * (-1 if eps < 0 else 1)
    return x * call("rsqrt", x=_mean_square(x, axes) + scaled_eps, epsilon=0.0)


def layer_norm_statistics(x: MilTensor, axes: list[int], eps: float) -> list[MilTensor]:
    """The mean and the inverse standard deviation that `native_layer_norm` returns."""
    mean, unit, _, inverse = _moments(x, axes, eps)
    return [mean, inverse / unit]


def _moments(x: MilTensor, axes: list[int], eps: float) -> tuple[MilTensor, MilTensor, MilTensor, MilTensor]:
    """The mean, a unit, and in that unit the deviations from the mean and the inverse standard deviation."""
    mean = _mean(x, axes)
    # Squares overflow float16 from 256, so large deviations are divided by the largest first.
    unit = call("clip", x=call("reduce_max", x=abs(x - mean), axes=axes, keep_dims=True), alpha=1.0, beta=6e4)
    # A difference of halves cannot overflow.
    deviations = (x * 0.5 - mean * 0.5) / (unit * 0.5)
    # The mean of close values is rounded by as much as they differ, so its error is subtracted too.
    deviations = deviations - _mean(deviations, axes)
    inverse = call("rsqrt", x=_mean_square(deviations, axes) + float(eps) / unit / unit, epsilon=0.0)
    return mean, unit, deviations, inverse


def group_norm(
    x: MilTensor, groups: int, weight: MilTensor | None, bias: MilTensor | None, eps: float, *, statistics: bool
) -> MilTensor | list[MilTensor]:
    """torch's `group_norm`. With `statistics`, it is followed by each group's mean and inverse standard deviation."""
    mean, unit, deviations, inverse = _moments(reshape(x, [x.shape[0], groups, -1]), [2], eps)
    weight, bias = (None if each is None else _by_channel(each, x) for each in (weight, bias))
    normed = affine(reshape(deviations * inverse, x.shape), weight, bias)
    return [normed, reshape(mean, [-1, groups]), reshape(inverse / unit, [-1, groups])] if statistics else normed


def batch_norm(
    x: MilTensor,
    mean: MilTensor,
    variance: MilTensor,
    weight: MilTensor | None,
    bias: MilTensor | None,
    eps: float,
    *,
    in_halves: bool,
) -> MilTensor:
    """torch's `batch_norm` with stored statistics. `in_halves` computes half of the result and doubles it, for a
    product that only the bias brings back into float16's range."""
    scale = (1 if weight is None else weight) / call("sqrt", x=variance + eps)
    # The mean is subtracted first, since its product with the scale may overflow float16.
    centered = x - _by_channel(mean, x)
    if bias is None:
        return centered * _by_channel(scale, x)
    if in_halves:
        return affine(centered, _by_channel(scale * 0.5, x), _by_channel(bias * 0.5, x)) * 2.0
    return affine(centered, _by_channel(scale, x), _by_channel(bias, x))


def _by_channel(values: MilTensor, x: MilTensor) -> MilTensor:
    return reshape(values, [-1] + [1] * (x.rank - 2))


def _mean(x: MilTensor, axes: list[int]) -> MilTensor:
    return call("reduce_mean", x=x, axes=axes, keep_dims=True)


def _mean_square(x: MilTensor, axes: list[int]) -> MilTensor:
    return _mean(call("square", x=x), axes)
