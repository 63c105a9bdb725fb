"""Normalization layers, from reductions and arithmetic."""

from __future__ import annotations

from engine.backend.coreml.conversion.helpers import affine, reshape
from engine.backend.coreml.conversion.tensors import MilTensor, call

# The least that a row is divided by, so that a row of zeros is not divided by itself. Half of it is normal in float16.
_LEAST_UNIT = 2.0**-13


def rms_norm(x: MilTensor, axes: list[int], eps: float) -> MilTensor:
    """torch's `rms_norm` without its weight. `x` is divided by its peak first, so that float16 can square it."""
    peak = call("maximum", x=call("reduce_max", x=abs(x), axes=axes, keep_dims=True), y=_least_unit(eps))
    x = x / peak
    return x * _inverse_root(x, axes, eps, peak)


def layer_norm_with_statistics(
    x: MilTensor, axes: list[int], weight: MilTensor | None, bias: MilTensor | None, eps: float
) -> list[MilTensor]:
    """torch's `native_layer_norm`: the result, the mean and the inverse standard deviation."""
    mean, unit, deviations, inverse = _moments(x, axes, eps)
    return [affine(deviations * inverse, weight, bias), mean, inverse / unit]


def _moments(x: MilTensor, axes: list[int], eps: float) -> tuple[MilTensor, MilTensor, MilTensor, MilTensor]:
    """The mean, a unit, and in that unit the deviations from the mean and the inverse standard deviation."""
    mean = _mean(x, axes)
    # Float16 cannot square large or small deviations, so they are divided by the largest first.
    peak = call("reduce_max", x=abs(x - mean), axes=axes, keep_dims=True)
    unit = call("clip", x=peak, alpha=_least_unit(eps), beta=6e4)
    # A difference of halves cannot overflow.
    deviations = (x * 0.5 - mean * 0.5) / (unit * 0.5)
    # The mean of close values is rounded by as much as they differ, so its error is subtracted too.
    deviations = deviations - _mean(deviations, axes)
    return mean, unit, deviations, _inverse_root(deviations, axes, eps, unit)


def _least_unit(eps: float) -> float:
    return max(abs(eps) ** 0.5, _LEAST_UNIT)


def _inverse_root(x: MilTensor, axes: list[int], eps: float, unit: MilTensor) -> MilTensor:
    """1 / sqrt(mean square + eps), where `x` and the result are in `unit`. Float16 may hold only the root of `eps`."""
    scaled_eps = call("square", x=abs(eps) ** 0.5 / unit) * (-1 if eps < 0 else 1)
    return call("rsqrt", x=_mean(call("square", x=x), axes) + scaled_eps, epsilon=0.0)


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
