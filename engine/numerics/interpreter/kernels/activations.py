"""Activation functions."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.numerics.interpreter.kernels.elementwise import register_unary
from engine.numerics.interpreter.kernels.layout import along_axis
from engine.numerics.interpreter.kernels.registry import choose, kernel

register_unary("relu", torch.relu)
register_unary("relu6", functional.relu6)
register_unary("sigmoid", torch.sigmoid)
register_unary("silu", functional.silu)
register_unary("softplus", functional.softplus)
register_unary("softsign", functional.softsign)

_GELU_MODES = {
    "EXACT": functional.gelu,
    "TANH_APPROXIMATION": lambda x: functional.gelu(x, approximate="tanh"),
    "SIGMOID_APPROXIMATION": lambda x: x * torch.sigmoid(1.702 * x),
}


@kernel
def gelu(x: Tensor, mode: str) -> Tensor:
    return choose(_GELU_MODES, mode, "mode")(x)


@kernel
def elu(x: Tensor, alpha: float) -> Tensor:
    return functional.elu(x, alpha)


@kernel
def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return functional.leaky_relu(x, alpha)


@kernel
def clamped_relu(x: Tensor, alpha: float, beta: float) -> Tensor:
    return functional.leaky_relu(x, alpha).clamp(max=beta)


@kernel
def prelu(x: Tensor, alpha: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * along_axis(alpha, 1, x.ndim))


@kernel
def thresholded_relu(x: Tensor, alpha: float) -> Tensor:
    return torch.where(x >= alpha, x, 0)


@kernel
def linear_activation(x: Tensor, alpha: float, beta: float) -> Tensor:
    return alpha * x + beta


@kernel
def scaled_tanh(x: Tensor, alpha: float, beta: float) -> Tensor:
    return alpha * torch.tanh(beta * x)


@kernel
def sigmoid_hard(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@kernel
def softplus_parametric(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return along_axis(alpha, 1, x.ndim) * functional.softplus(along_axis(beta, 1, x.ndim) * x)


@kernel
def softmax(x: Tensor, axis: int) -> Tensor:
    return torch.softmax(x, axis)
