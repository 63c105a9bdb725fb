"""Resizes images, sequences and volumes with gathers and matrix products, where MIL's own ops sample otherwise."""

from __future__ import annotations

from typing import Any

import torch

from engine import limits
from engine.graph import ops
from engine.graph.facts.shape_functions import as_fraction
from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.resampling import gathered, interpolated, multiplied, without_infinities

# A triangle filter gives no weight to a pixel this far away, since that weight is only a rounding error.
_ALMOST_ONE = 0.99999


class _Axis:
    """Where the new pixels of one axis lie among the old ones.

    They are computed in float32, in the same steps as in torch, since a nearest pixel depends on their rounding.
    """

    def __init__(self, aten: Any, old: Any, new: Any, factor: float | None, align_corners: bool) -> None:
        self.aten, self.old, self.new, self.align_corners = aten, old, new, align_corners
        # The step is how far apart the new pixels are, in old pixels.
        if align_corners:
            self.step = (self.number(old) - 1) / aten.clamp(self.number(new) - 1, 1)
        else:
            self.step = self.number(old) / self.number(new) if factor is None else aten.scalar_tensor(1 / factor)
        self.pixels = aten.arange(new).to(torch.float32)
        self._last = aten.scalar_tensor(old - 1, dtype=torch.int64)

    def number(self, size: Any) -> FxTensor:
        return self.aten.scalar_tensor(size, dtype=torch.float32)

    def starts(self) -> FxTensor:
        return self.pixels * self.step

    def centers(self) -> FxTensor:
        return (self.pixels + 0.5) * self.step

    def positions(self) -> FxTensor:
        """Measured from the center of the first old pixel."""
        return self.starts() if self.align_corners else self.centers() - 0.5

    def index_below(self, positions: FxTensor) -> FxTensor:
        return self.aten.floor(positions).to(torch.int64)

    def up_to_last(self, index: FxTensor) -> FxTensor:
        return self.aten.minimum(index, self._last)


def _axes(x: FxTensor, size: list[Any] | None, factors: list[float] | None, align_corners: bool) -> list[_Axis]:
    aten, old = x.builder.aten, x.shape[2:]
    if factors is None:
        return [_Axis(aten, a, b, None, align_corners) for a, b in zip(old, size or [], strict=True)]
    return [_Axis(aten, a, _scaled(a, f), f, align_corners) for a, f in zip(old, factors, strict=True)]


def _scaled(size: Any, factor: float) -> Any:
    """Core ML computes a size with integers."""
    if (fraction := as_fraction(factor)) is None:
        raise ValueError(f"the scale factor {factor} is not a plain fraction")
    return size * fraction[0] // fraction[1]


def resize_nearest(x: FxTensor, size: list[Any] | None, factors: list[float] | None, *, exact: bool) -> FxTensor:
    """A resize to `size` or by `factors` that gathers the nearest pixel. Any size may be dynamic. With `exact`, a new
    pixel is sampled at its center and not at its start."""
    axes = _axes(x, size, factors, align_corners=False)
    return gathered(x, [axis.up_to_last(axis.index_below(axis.centers() if exact else axis.starts())) for axis in axes])


def resize_linear(x: FxTensor, size: list[Any] | None, factors: list[float] | None, align_corners: bool) -> FxTensor:
    """A linear resize, as a weighted sum of two gathers along each axis. Any size may be dynamic."""
    return interpolated(without_infinities(x), [_linear_taps(axis) for axis in _axes(x, size, factors, align_corners)])


def _linear_taps(axis: _Axis) -> list[list[FxTensor]]:
    positions = axis.aten.clamp(axis.positions(), 0)
    below, share = axis.index_below(positions), positions % 1
    return [[axis.up_to_last(below), 1 - share], [axis.up_to_last(below + 1), share]]


def resize_cubic(x: FxTensor, size: list[Any] | None, factors: list[float] | None, align_corners: bool) -> FxTensor:
    """A cubic resize, as a weighted sum of four gathers along each axis. Any size may be dynamic."""
    return interpolated(without_infinities(x), [_cubic_taps(axis) for axis in _axes(x, size, factors, align_corners)])


def _cubic_taps(axis: _Axis) -> list[list[FxTensor]]:
    positions = axis.positions()
    below, t = axis.index_below(positions), positions % 1
    u = 1 - t
    # The cubic convolution kernel with a = -0.75, at the distances 1 + t, t, u and 1 + u.
    weights = [t * u * u * -0.75, (t * 1.25 - 2.25) * t * t + 1, (u * 1.25 - 2.25) * u * u + 1, u * t * t * -0.75]
    # The negative weights come first. The other two add up to more than 1, and their sum alone could overflow float16.
    return [[axis.up_to_last(axis.aten.clamp(below + tap - 1, 0)), weights[tap]] for tap in (0, 3, 1, 2)]


def resize_antialiased(
    x: FxTensor, size: list[Any] | None, factors: list[float] | None, align_corners: bool, *, cubic: bool
) -> FxTensor:
    """An antialiased linear or cubic resize, as a matrix product along each axis. Any size may be dynamic."""
    matrices = [_filter_matrix(axis, cubic) for axis in _axes(x, size, factors, align_corners)]
    return multiplied(without_infinities(x), matrices)


def _filter_matrix(axis: _Axis, cubic: bool) -> FxTensor:
    aten = axis.aten
    if axis.align_corners:  # A single new pixel has no step in torch, and so its filter is not stretched.
        axis.step = axis.step * aten.clamp(axis.number(axis.new) - 1, None, 1)
    gaps = abs(aten.arange(axis.old).to(torch.float32) - aten.unsqueeze(axis.centers(), 1) + 0.5)
    # The distance from each new pixel to each old one. The filter is stretched where the image shrinks.
    t = aten.clamp(gaps * (1 / aten.clamp(axis.step, 1)), None, 2)
    if cubic:  # The cubic convolution kernel with a = -0.5.
        weights = aten.where(t < 1, (t * 1.5 - 2.5) * t * t + 1, (((t - 5) * t + 8) * t - 4) * -0.5)
    else:
        weights = aten.where(t < _ALMOST_ONE, 1 - t, t * 0)
    return weights / aten.sum(weights, [1], True)


def resize_by_stored_weights(builder: ReplacementBuilder, x: FxTensor, factors: list[float]) -> FxTensor:
    """The call's 2-D resize of static sizes, as two matrix products. The weights are what its op makes of an identity
    matrix. `factors` is empty if the call has only an output size."""
    aten = builder.aten
    rows, columns = (
        builder.constant(_weights(builder, x.shape[2 + axis], builder.result.shape[2 + axis], factors[axis : axis + 1]))
        for axis in range(2)
    )
    finite = without_infinities(aten._to_copy(x, dtype=torch.float32))
    return aten.matmul(aten.matmul(aten.transpose(rows, 1, 2), finite), columns)


def _weights(builder: ReplacementBuilder, old: int, new: int, factor: list[float]) -> torch.Tensor:
    """The weight of each old pixel in each new one, as `[1, old, new]`."""
    if old * max(old, new) > limits.TABLE_ELEMENTS:
        raise ValueError(f"a table of {old} by {max(old, new)} is more than {limits.TABLE_ELEMENTS:,} elements")
    # Each channel has one bright row. There are two columns, since torch treats an axis of size 1 as a special case.
    identity = torch.eye(old).view(1, old, old, 1).expand(-1, -1, -1, 2)
    if builder.call.argument("scale_factors"):
        return _resized_now(builder, identity, scale_factors=[*factor, 1.0])[..., 0]
    scale = factor[0] if factor else None
    return _resized_now(builder, identity, output_size=[new, 2], scales_h=scale, scales_w=None)[..., 0]


def resize_by_stored_positions(builder: ReplacementBuilder, x: FxTensor) -> FxTensor:
    """The call's 2-D nearest resize of static sizes, as two gathers at the positions that its op samples."""
    channels, height, width = x.shape[1:]
    # torch picks its kernel by the image's size, by its layout, and by whether it has 4 channels or more. The kernels
    # sample other pixels, so the probes are like the image in all three.
    shape = 1, min(channels, 4) if isinstance(channels, int) else 4, height, width
    layout = torch.channels_last if x.meta.stride(1) == 1 else torch.contiguous_format
    rows, columns = (
        _resized_now(builder, positions.float().expand(shape).contiguous(memory_format=layout))[0, 0]
        for positions in (torch.arange(height)[:, None], torch.arange(width))
    )
    sources = [rows[:, 0], columns[0]]
    return gathered(x, [builder.constant(source.long()) for source in sources])


def _resized_now(builder: ReplacementBuilder, image: torch.Tensor, **changes: Any) -> torch.Tensor:
    """Runs the call's op on a real tensor."""
    fx = builder.call.fx
    args, kwargs = ops.with_arguments(builder.call.target_name, (image, *fx.args[1:]), fx.kwargs, changes)
    return fx.target(*args, **kwargs)
