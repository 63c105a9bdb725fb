"""The sampling of a deformable convolution, as gathers."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.axes import reshape

# An offset this large leaves any image, and still fits float16.
_FARTHEST = 60000.0


def deformed_patches(
    x: FxTensor, offset: FxTensor, mask: Any, kernel: list[int], geometry: list[list[int]], groups: int
) -> FxTensor:
    """The bilinear samples that a deformable convolution reads, with a channel for each channel and tap of `x`.
    `geometry` has the stride, the padding and the dilation of each axis."""
    aten = x.builder.aten
    batch, channels, *image = x.shape
    taps, depth, result = kernel[0] * kernel[1], channels // groups, offset.shape[2:]
    # A border of zeros stands for all that is outside the image. Each pixel of each group is one row of the table.
    bordered = aten.constant_pad_nd(x, [1, 1, 1, 1])
    pixels = (image[0] + 2) * (image[1] + 2)
    table = reshape(aten.transpose(reshape(bordered, [batch * groups, depth, pixels]), 1, 2), [-1, depth])
    shifts = aten.clamp.default(reshape(offset, [batch * groups, taps, 2, *result]), -_FARTHEST, _FARTHEST)
    tap = _counting(x, taps, 2)
    neighbours = []
    for axis, in_kernel in enumerate([tap // kernel[1], tap % kernel[1]]):
        stride, padding, dilation = geometry[axis]
        unshifted = _counting(x, result[axis], 1 - axis) * stride + (in_kernel * dilation + (1 - padding))
        neighbours.append(_neighbours(aten.select(shifts, 2, axis), unshifted, image[axis] + 1))
    start = _counting(x, batch * groups, 3) * pixels
    terms = []
    for (row, row_share), (column, column_share) in itertools.product(*neighbours):
        found = aten.index_select(table, 0, reshape(start + row * (image[1] + 2) + column, [-1]))
        terms.append(found * reshape(row_share * column_share, [-1, 1]))
    samples = sum(terms[1:], terms[0])
    if mask is not None:
        samples = samples * reshape(mask, [-1, 1])
    by_channel = aten.transpose(reshape(samples, [batch * groups, taps * result[0] * result[1], depth]), 1, 2)
    return reshape(by_channel, [batch, channels * taps, *result])


def _counting(like: FxTensor, count: Any, axes_after: int) -> FxTensor:
    return reshape(like.builder.aten.arange.default(count), [-1] + [1] * axes_after)


def _neighbours(shift: FxTensor, unshifted: FxTensor, last: Any) -> list[tuple[FxTensor, FxTensor]]:
    """The two positions around each sample, and their weights. Only the shift is a float, so a wide image is exact."""
    aten = shift.builder.aten
    whole = aten.floor(shift)
    before, fraction = unshifted + aten._to_copy(whole, dtype=torch.int64), shift - whole
    return [(aten.clamp.default(at, 0, last), share) for at, share in [(before, 1 - fraction), (before + 1, fraction)]]
