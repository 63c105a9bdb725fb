"""Branches, loops, and the lists that loops collect their results in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import Unsupported, kernel
from engine.numerics.interpreter.kernels.values import TensorList

Blocks = Sequence[Callable[..., list[Any]]]

# A loop that was converted wrongly may never end.
MAX_ITERATIONS = 100_000


@kernel
def cond(pred: bool, blocks: Blocks) -> list[Any]:
    if_true, if_false = blocks
    return if_true() if pred else if_false()


@kernel
def while_loop(loop_vars: Sequence[Any], blocks: Blocks) -> Sequence[Any]:
    condition, body = blocks
    for _ in range(MAX_ITERATIONS):
        if not condition(*loop_vars)[0]:
            return loop_vars
        loop_vars = body(*loop_vars)
    raise Unsupported(f"the loop is still running after {MAX_ITERATIONS} iterations")


@kernel
def make_list(init_length: int, dynamic_length: bool, elem_shape: list[Any], dtype: str) -> TensorList:
    """A new list is all zeros, as coremltools' op tests expect. A symbolic size arrives as its name."""
    static = not any(isinstance(size, str) for size in elem_shape)
    zeros = torch.zeros([int(size) for size in elem_shape]) if static else None
    return TensorList((None,) * init_length, dynamic_length, zeros)


@kernel
def list_length(ls: TensorList) -> Tensor:
    return torch.tensor(len(ls.items))


@kernel
def list_read(ls: TensorList, index: int) -> Tensor:
    if not 0 <= index < len(ls.items):
        raise ValueError(f"index {index} is outside a list of {len(ls.items)} elements")
    item = ls.default if ls.items[index] is None else ls.items[index]
    if item is None:
        raise ValueError(f"element {index} of the list has not been written")
    return item


@kernel
def list_gather(ls: TensorList, indices: list[int]) -> Tensor:
    return torch.stack([list_read(ls, index) for index in indices])


@kernel
def list_write(ls: TensorList, index: int, value: Tensor) -> TensorList:
    return list_scatter(ls, [index], value[None])


@kernel
def list_scatter(ls: TensorList, indices: list[int], value: Tensor) -> TensorList:
    items = list(ls.items)
    for index, item in zip(indices, value, strict=True):
        if index < 0 or (index >= len(items) and not ls.growable):
            raise ValueError(f"index {index} is outside a list of {len(items)} elements")
        items += [None] * (index + 1 - len(items))
        items[index] = item
    return TensorList(tuple(items), ls.growable, ls.default)
