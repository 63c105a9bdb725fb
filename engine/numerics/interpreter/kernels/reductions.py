"""Reductions and running sums."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import kernel, register

# Each reduces the last axis.
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "reduce_l1_norm": lambda x: x.abs().sum(-1),
    "reduce_l2_norm": lambda x: x.double().square().sum(-1).sqrt(),
    "reduce_log_sum": lambda x: x.sum(-1).log(),
    "reduce_log_sum_exp": lambda x: x.logsumexp(-1),
    "reduce_max": lambda x: x.amax(-1),
    "reduce_mean": lambda x: (x if x.is_floating_point() else x.double()).mean(-1),
    "reduce_min": lambda x: x.amin(-1),
    "reduce_prod": lambda x: x.prod(-1),
    "reduce_sum": lambda x: x.sum(-1),
    "reduce_sum_square": lambda x: x.square().sum(-1),
}


def _register_reduction(op_type: str, reduce_last: Callable[[Tensor], Tensor]) -> None:
    def reduce(x: Tensor, keep_dims: bool, axes: list[int] | None = None) -> Tensor:
        every_axis = range(x.ndim)
        reduced = list(every_axis) if axes is None else [every_axis[axis] for axis in axes]
        kept = [axis for axis in every_axis if axis not in reduced]
        # The added axis leaves something to flatten when no axis is reduced.
        result = reduce_last(x.permute(kept + reduced).unsqueeze(-1).flatten(len(kept)))
        return result.reshape([x.shape[axis] if axis in kept else 1 for axis in every_axis]) if keep_dims else result

    register(op_type, reduce)


for _op_type, _reduce_last in _REDUCTIONS.items():
    _register_reduction(_op_type, _reduce_last)


# MIL lets any of several equal extremes win. These two take the first, as PyTorch does.
@kernel
def reduce_argmax(x: Tensor, axis: int, keep_dims: bool, output_dtype: str = "int32") -> Tensor:
    return x.argmax(axis, keepdim=keep_dims)


@kernel
def reduce_argmin(x: Tensor, axis: int, keep_dims: bool, output_dtype: str = "int32") -> Tensor:
    return x.argmin(axis, keepdim=keep_dims)


@kernel
def cumsum(x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    sums = (x.flip(axis) if reverse else x).cumsum(axis)
    if exclusive and sums.numel():
        sums = sums.roll(1, axis).index_fill(axis, torch.tensor([0]), 0)
    return sums.flip(axis) if reverse else sums
