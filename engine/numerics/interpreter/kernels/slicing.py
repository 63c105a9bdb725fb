"""Reading and replacing slices. NumPy does the indexing, because torch has no negative strides."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import kernel


def _index(
    begin: list[int],
    end: list[int],
    stride: list[int] | None,
    begin_mask: list[bool] | None,
    end_mask: list[bool] | None,
    squeeze_mask: list[bool] | None,
) -> tuple[Any, ...]:
    index: list[int | slice] = []
    for axis in range(len(begin)):
        # A masked bound is open as in Python, so under a negative stride a masked `begin` is the last element.
        start = None if begin_mask and begin_mask[axis] else begin[axis]
        stop = None if end_mask and end_mask[axis] else end[axis]
        if squeeze_mask and squeeze_mask[axis]:
            index.append(start or 0)
        else:
            index.append(slice(start, stop, stride[axis] if stride else 1))
    return (*index, ...)  # The ellipsis keeps a single element an array.


@kernel
def slice_by_index(
    x: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    return torch.from_numpy(x.numpy()[_index(begin, end, stride, begin_mask, end_mask, squeeze_mask)].copy())


@kernel
def slice_update(
    x: Tensor,
    update: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    result = x.numpy().copy()
    region = result[_index(begin, end, stride, begin_mask, end_mask, squeeze_mask)]
    if region.shape != tuple(update.shape):
        raise ValueError(f"the update has shape {tuple(update.shape)}, but the slice {region.shape}")
    np.copyto(region, update.numpy())
    return torch.from_numpy(result)


@kernel
def torch_tensor_assign(
    x: Tensor,
    updates: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: list[bool] | None = None,
    end_mask: list[bool] | None = None,
    squeeze_mask: list[bool] | None = None,
) -> Tensor:
    """The frontend's stand-in for slice_update before iOS 18."""
    return slice_update(x, updates, begin, end, stride, begin_mask, end_mask, squeeze_mask)


@kernel
def slice_by_size(x: Tensor, begin: list[int], size: list[int]) -> Tensor:
    for axis, (start, length) in enumerate(zip(begin, size, strict=True)):
        remaining = x.shape[axis] - start if start >= 0 else -start
        x = x.narrow(axis, start, remaining if length == -1 else length)
    return x


@kernel
def crop(x: Tensor, crop_height: list[int], crop_width: list[int]) -> Tensor:
    for axis, (before, after) in ((-2, crop_height), (-1, crop_width)):
        if min(before, after) < 0:
            raise ValueError(f"the amounts to crop, {before} and {after}, must not be negative")
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x
