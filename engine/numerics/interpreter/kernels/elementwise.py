"""Arithmetic, comparisons and logic, element by element."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import kernel, register

_UNARY = {
    "abs": torch.abs,
    "acos": torch.acos,
    "asin": torch.asin,
    "atan": torch.atan,
    "atanh": torch.atanh,
    "ceil": torch.ceil,
    "cos": torch.cos,
    "cosh": torch.cosh,
    "erf": torch.erf,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "floor": torch.floor,
    "logical_not": torch.logical_not,
    # The definition settles only 0.5, which goes to 0. Ties go to even, as the frontend's torch.round needs.
    "round": torch.round,
    "sign": torch.sign,
    "sin": torch.sin,
    "sinh": torch.sinh,
    "sqrt": torch.sqrt,
    "square": torch.square,
    "tan": torch.tan,
    "tanh": torch.tanh,
}

_BINARY = {
    "add": torch.add,
    "equal": torch.eq,
    "floor_div": torch.floor_divide,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "less": torch.lt,
    "less_equal": torch.le,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "logical_xor": torch.logical_xor,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    # The definition gives no sign. Devices are reported to take the dividend's, unlike constant folding.
    "mod": torch.fmod,
    "mul": torch.mul,
    "not_equal": torch.ne,
    "pow": torch.pow,
    "sub": torch.sub,
}


def register_unary(op_type: str, function: Callable[[Tensor], Tensor]) -> None:
    register(op_type, lambda x: function(x))


def _register_binary(op_type: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    register(op_type, lambda x, y: function(x, y))


for _op_type, _function in _UNARY.items():
    register_unary(_op_type, _function)
for _op_type, _function in _BINARY.items():
    _register_binary(_op_type, _function)


@kernel
def real_div(x: Tensor, y: Tensor) -> Tensor:
    # Integers keep their type, and float32 cannot hold every int32 quotient.
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


@kernel
def inverse(x: Tensor, epsilon: float) -> Tensor:
    return 1 / (x + epsilon)


@kernel
def log(x: Tensor, epsilon: float) -> Tensor:
    return torch.log(x + epsilon)


@kernel
def rsqrt(x: Tensor, epsilon: float) -> Tensor:
    return torch.rsqrt(x + epsilon)


@kernel
def clip(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(x, alpha), beta)


@kernel
def threshold(x: Tensor, alpha: Tensor) -> Tensor:
    return torch.maximum(x, alpha)


@kernel
def select(cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(cond.bool(), a, b)


@kernel
def cast(x: Tensor, dtype: str) -> Tensor:
    """Rounding the result to its declared type, which happens after every op, is the whole cast."""
    return x
