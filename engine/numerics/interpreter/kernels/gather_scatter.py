"""Reading and writing at computed indices.

An index out of range is an error whatever `validate_indices` says: without validation the result is undefined.
"""

import math
from collections.abc import Callable

import torch
from coremltools import target
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import choose, kernel


def _checked(indices: Tensor, size: int, opset: target) -> Tensor:
    """The indices counted from the front. Counting from the back was dropped in iOS 17."""
    lowest = 0 if opset >= target.iOS17 else -size
    outside = (indices < lowest) | (indices >= size)
    if outside.any():
        raise ValueError(f"index {int(indices[outside][0])} is outside [{lowest}, {size})")
    return torch.where(indices < 0, indices + size, indices)


def _batch_size(x: Tensor, indices: Tensor, batch_dims: int) -> int:
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"data {tuple(x.shape)} and indices {tuple(indices.shape)} differ in their batch axes")
    return math.prod(x.shape[:batch_dims])


@kernel
def gather(
    x: Tensor, indices: Tensor, axis: int, opset: target, batch_dims: int = 0, validate_indices: bool = False
) -> Tensor:
    axis = range(x.ndim)[axis]
    batch = _batch_size(x, indices, batch_dims)
    before, size, after, picked = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :], indices.shape[batch_dims:]
    rows = x.reshape(batch, math.prod(before[batch_dims:]), size, math.prod(after))
    chosen = _checked(indices, size, opset).reshape(batch, math.prod(picked))
    return rows[torch.arange(batch)[:, None], :, chosen].transpose(1, 2).reshape(before + picked + after)


@kernel
def gather_along_axis(x: Tensor, indices: Tensor, axis: int, opset: target, validate_indices: bool = False) -> Tensor:
    return x.gather(axis, _checked(indices, x.shape[axis], opset))


@kernel
def gather_nd(x: Tensor, indices: Tensor, opset: target, batch_dims: int = 0, validate_indices: bool = False) -> Tensor:
    batch = _batch_size(x, indices, batch_dims)
    depth = indices.shape[-1]
    points = indices.reshape(batch, math.prod(indices.shape[batch_dims:-1]), depth)
    coordinates = [_checked(points[..., axis], x.shape[batch_dims + axis], opset) for axis in range(depth)]
    chosen = x.reshape(batch, *x.shape[batch_dims:])[torch.arange(batch)[:, None], *coordinates]
    return chosen.reshape(indices.shape[:-1] + x.shape[batch_dims + depth :])


# Of several updates to one position, MIL does not say which wins under `update`. The last does, as in PyTorch on a CPU.
_SCATTER_MODES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "update": lambda data, at, updates: data.scatter(0, at, updates),
    "add": lambda data, at, updates: data.scatter_add(0, at, updates),
    "sub": lambda data, at, updates: data.scatter_add(0, at, -updates),
    "mul": lambda data, at, updates: data.scatter_reduce(0, at, updates, "prod"),
    "div": lambda data, at, updates: data.double() / torch.ones_like(data).scatter_reduce(0, at, updates, "prod"),
    "max": lambda data, at, updates: data.scatter_reduce(0, at, updates, "amax"),
    "min": lambda data, at, updates: data.scatter_reduce(0, at, updates, "amin"),
}


def _positions(data: Tensor) -> Tensor:
    """Each element's flat offset. A scatter writes where the matching gather reads, so gathering these locates it."""
    return torch.arange(data.numel()).reshape(data.shape)


def _write(data: Tensor, positions: Tensor, updates: Tensor, mode: str) -> Tensor:
    if positions.shape != updates.shape:
        raise ValueError(f"updates have shape {tuple(updates.shape)}, but the indices select {tuple(positions.shape)}")
    combine = choose(_SCATTER_MODES, mode, "mode")
    return combine(data.flatten(), positions.flatten(), updates.flatten()).reshape(data.shape)


@kernel
def scatter(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int, mode: str, opset: target, validate_indices: bool = False
) -> Tensor:
    return _write(data, gather(_positions(data), indices, axis, opset), updates, mode)


@kernel
def scatter_along_axis(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int, mode: str, opset: target, validate_indices: bool = False
) -> Tensor:
    return _write(data, gather_along_axis(_positions(data), indices, axis, opset), updates, mode)


@kernel
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, mode: str, opset: target, validate_indices: bool = False
) -> Tensor:
    return _write(data, gather_nd(_positions(data), indices, opset), updates, mode)
