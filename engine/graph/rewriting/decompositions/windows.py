"""Cuts images into windows, and adds windows up to images. Each list has an entry for the height and the width."""

from __future__ import annotations

import math
from typing import Any

from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.axes import reshape


def im2col(x: FxTensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> FxTensor:
    """The elements of `aten.im2col` in their order, from a slice for each row and each column of the kernel."""
    aten = x.builder.aten

    def taps(image: FxTensor, dim: int, axis: int) -> list[FxTensor]:
        # Each slice stops at a distance from the end, so that the image's size may be dynamic.
        size, step = kernel[axis], dilation[axis]
        return [aten.slice(image, dim, n * step, (n + 1 - size) * step or None, stride[axis]) for n in range(size)]

    planes = aten.constant_pad_nd(reshape(x, [-1, *x.shape[-2:]]), [padding[1]] * 2 + [padding[0]] * 2)
    rows = aten.stack(taps(planes, dim=1, axis=0), 1)
    return aten.stack(taps(rows, dim=3, axis=1), 2)


def col2im(
    x: FxTensor, size: list[Any], kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> FxTensor:
    """The planes of `aten.col2im` in their order, added up by a transposed convolution."""
    aten, area = x.builder.aten, math.prod(kernel)
    counts = [
        (size[axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1
        for axis in range(2)
    ]
    # The weight sends each channel of a window to its own pixel.
    one_hot = aten.view(aten.eye(area, dtype=x.meta.dtype), [area, 1, *kernel])
    planes = aten.conv_transpose2d(reshape(x, [-1, area, *counts]), one_hot, None, stride, [0, 0], [0, 0], 1, dilation)
    if max(stride) > 1:  # The last window may end before the image does.
        planes = aten.constant_pad_nd(planes, [0, stride[1] - 1, 0, stride[0] - 1])
    for axis in range(2):
        planes = aten.slice(planes, 2 + axis, padding[axis], padding[axis] + size[axis])
    return planes
