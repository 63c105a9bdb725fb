"""Normalization layers."""

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.layout import pad_last_axes
from engine.numerics.interpreter.kernels.registry import kernel


def _standardize(x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    centered = x - x.mean(axes, keepdim=True)
    return centered / torch.sqrt(centered.square().mean(axes, keepdim=True) + epsilon)


def _spread(parameter: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    """A parameter with one value per position along `axes`, shaped to broadcast against `x`."""
    return parameter.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)])


def _scale_and_shift(x: Tensor, axes: list[int], gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    if gamma is not None:
        x = x * _spread(gamma, x, axes)
    return x if beta is None else x + _spread(beta, x, axes)


@kernel
def batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, epsilon: float, gamma: Tensor | None = None, beta: Tensor | None = None
) -> Tensor:
    standardized = (x - _spread(mean, x, [1])) / _spread(torch.sqrt(variance + epsilon), x, [1])
    return _scale_and_shift(standardized, [1], gamma, beta)


@kernel
def instance_norm(x: Tensor, epsilon: float, gamma: Tensor | None = None, beta: Tensor | None = None) -> Tensor:
    return _scale_and_shift(_standardize(x, list(range(2, x.ndim)), epsilon), [1], gamma, beta)


@kernel
def layer_norm(
    x: Tensor, axes: list[int], epsilon: float, gamma: Tensor | None = None, beta: Tensor | None = None
) -> Tensor:
    axes = [range(x.ndim)[axis] for axis in axes]
    return _scale_and_shift(_standardize(x, axes, epsilon), axes, gamma, beta)


@kernel
def l2_norm(x: Tensor, epsilon: float) -> Tensor:
    return x / torch.sqrt(x.square().sum((-3, -2, -1), keepdim=True) + epsilon)


@kernel
def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    # The definition does not place a window of even size. It leans towards the lower channels, as in PyTorch.
    squares = pad_last_axes(x.square().movedim(1, -1), [(size // 2, (size - 1) // 2)])
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return x / (k + alpha / size * sums) ** beta
