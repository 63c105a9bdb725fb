"""Pooling from slices, masks and matrix products."""

from __future__ import annotations

import math
from typing import Any

import torch

from engine.graph.facts.tensors import plain_number
from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.axes import broadcast, reshape, summed_product, unexpanded
from engine.graph.rewriting.decompositions.resampling import multiplied, window_maxima, without_infinities
from engine.language.expressions.unknowns import equal

# Core ML's integers have 32 bits.
_LOWEST_INTEGER = -(2**31)


def max_pool_by_slices(
    x: FxTensor, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], counts: list[int]
) -> list[FxTensor]:
    """The values and the indices of a 2-D max pool, from a slice for each element of the kernel. Each list has an entry
    for the height and one for the width, and `counts` has the number of windows."""
    aten = x.builder.aten
    # In ceil mode the last window may overhang the padding, by less than a stride.
    amounts = [padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0]]
    padded = aten.constant_pad_nd(x, amounts, -math.inf if x.meta.is_floating_point() else _LOWEST_INTEGER)

    def taps(image: FxTensor, axis: int) -> list[FxTensor]:
        """For each element of the kernel along the axis, what it sees in all windows."""
        reach = (counts[axis] - 1) * stride[axis] + 1
        starts = range(0, kernel[axis] * dilation[axis], dilation[axis])
        return [aten.slice(image, axis, start, start + reach, stride[axis]) for start in starts]

    def position(window: FxTensor, tap: FxTensor, axis: int) -> FxTensor:
        found = window * stride[axis] - padding[axis] + tap * dilation[axis]
        # In a window that is all -inf the padding ties with the image, and torch gives the first element of the image.
        return aten.where(found < 0, found % dilation[axis], found)

    maxima, best = aten.max.dim(aten.stack([tap for row in taps(padded, -2) for tap in taps(row, -1)], -1), -1)
    rows = position(aten.view(aten.arange(counts[0]), [-1, 1]), best // kernel[1], -2)
    columns = position(aten.arange(counts[1]), best % kernel[1], -1)
    return [maxima, rows * x.shape[-1] + columns]


def adaptive_max_by_slices(x: FxTensor, output_size: list[int]) -> FxTensor:
    """Adaptive max pooling, from a slice for each window. An axis must be static, unless it is pooled to 1."""
    aten, sizes = x.builder.aten, x.shape
    for axis in range(-1, -len(output_size) - 1, -1):
        windows = [aten.slice(x, axis, start, stop) for start, stop in _windows(sizes[axis], output_size[axis])]
        x = aten.cat([aten.amax(window, [axis], True) for window in windows], axis)
    return x


def _windows(size: Any, count: int) -> Any:
    """Where each window of adaptive pooling starts and stops."""
    if count == 1:
        return [(None, None)]
    return ((n * size // count, -(-(n + 1) * size // count)) for n in range(count))


def adaptive_max_by_masks(x: FxTensor, output_size: list[Any]) -> FxTensor:
    """Adaptive max pooling, from a mask for each axis. Any size may be dynamic."""
    return window_maxima(x, _window_masks(x, output_size))


def adaptive_mean_by_masks(x: FxTensor, output_size: list[Any]) -> FxTensor:
    """Adaptive average pooling, as a matrix product for each axis. Any size may be dynamic."""
    aten = x.builder.aten
    masks = [None if mask is None else mask.to(torch.float32) for mask in _window_masks(x, output_size)]
    weights = [None if mask is None else mask / aten.sum(mask, [1], True) for mask in masks]
    return multiplied(without_infinities(x), weights)


def _window_masks(x: FxTensor, output_size: list[Any]) -> list[FxTensor | None]:
    """For each pooled axis, a mask with a row for each window. It is None for an axis that keeps its size."""
    aten, masks = x.builder.aten, list[FxTensor | None]()
    for size, count in zip(x.shape[-len(output_size) :], output_size, strict=True):
        if equal(_range_of(size), _range_of(count)) is True:
            masks.append(None)
            continue
        # On an axis of size * count steps, a window is `size` steps long and an element `count`. They must overlap.
        windows, elements = aten.unsqueeze(aten.arange(count), 1) * size, aten.arange(size) * count
        masks.append(aten.logical_and(windows - elements < count, elements - windows < size))
    return masks


def _range_of(size: Any) -> Any:
    return plain_number(size.meta) if isinstance(size, FxTensor) else size


def adaptive_mean_of_volume(x: FxTensor, output_size: list[int]) -> FxTensor:
    """3-D adaptive average pooling, as a 2-D pool of each plane and then one along the depth."""
    aten, (depth, height, width) = x.builder.aten, output_size
    planes = aten.adaptive_avg_pool2d(reshape(x, [-1, *x.shape[-3:]]), [height, width])
    columns = reshape(planes, [-1, 1, x.shape[-3], height * width])
    return reshape(aten.adaptive_avg_pool2d(columns, [depth, height * width]), [*x.meta.shape[:-3], *output_size])


def sum_as_product(factors: list[FxTensor], dims: list[int], keepdim: bool, along: int) -> FxTensor:
    """The float32 sum over `dims` of the product of two factors. The dim `along` is summed by a matrix product."""
    a, b = (factor.to(torch.float32) for factor in factors)
    return a.builder.aten.sum(summed_product(a, b, along), dims, keepdim)


def sum_before_expand(total: FxTensor, operand: Any, dims: list[int] | None) -> FxTensor:
    """`total`, which sums `operand` over `dims`, computed before the operand's other dims were expanded."""
    operand = total.builder.operand(operand)
    return broadcast(total.with_operand(unexpanded(operand, dims or list(range(operand.rank)))), total.shape)
