"""Ops that make a tensor from a shape, a range or a set of positions."""

import math

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import kernel


@kernel
def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@kernel
def fill(shape: list[int], value: Tensor) -> Tensor:
    return torch.full(shape, value.item(), dtype=value.dtype)


@kernel
def fill_like(ref_tensor: Tensor, value: Tensor) -> Tensor:
    return fill(list(ref_tensor.shape), value)


@kernel
def range_1d(start: float, end: float, step: float) -> Tensor:
    # float64 holds every int32 exactly.
    count = max(0, math.ceil((end - start) / step))
    return start + step * torch.arange(count, dtype=torch.float64)


@kernel
def one_hot(indices: Tensor, one_hot_vector_size: int, axis: int, on_value: Tensor, off_value: Tensor) -> Tensor:
    hot = indices.unsqueeze(-1) == torch.arange(one_hot_vector_size)
    return torch.where(hot, on_value, off_value).movedim(-1, axis)
