"""Ops on tensors of more than 5 dims, done on merged axes. A rule removes the views of high rank at either end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import axis_by_axis, collapse_to_3d, is_dynamic, is_one, reshape


def in_3d(builder: ReplacementBuilder, operands: list[FxTensor], /, **along: Any) -> FxTensor | list[FxTensor]:
    """The call with `operands` collapsed to three axes around the dims of the named argument, as in
    `in_3d([self], dim=dim)`. None or an empty list stands for every dim."""
    ((name, given),) = along.items()
    is_list = isinstance(given, list)
    dims = list(range(operands[0].rank)) if given is None or given == [] else given if is_list else [given]
    collapsed = {x.fx: collapse_to_3d(x, dims) for x in operands}
    changes = torch.fx.map_arg(builder.written, lambda fx: collapsed.get(fx, fx))
    made = builder.stock(**{**changes, name: None if given is None else [1] if is_list else 1})
    if isinstance(made, list):
        return [reshape(each, result.shape) for each, result in zip(made, builder.results, strict=True)]
    return reshape(made, builder.result.shape)


def on_rows(builder: ReplacementBuilder, x: FxTensor, row_shape: list[Any]) -> FxTensor:
    """The call with `x` as its first operand, reshaped to a batch of rows of this shape."""
    return reshape(builder.stock(reshape(x, [-1, *row_shape])), builder.result.shape)


def stack_in_3d(builder: ReplacementBuilder, tensors: list[FxTensor], dim: int) -> FxTensor:
    """The call's `stack`, as a `cat` of three axes."""
    aten = builder.aten
    return reshape(aten.cat([collapse_to_3d(aten.unsqueeze(x, dim), [dim]) for x in tensors], 1), builder.result.shape)


def select_scatter_in_3d(x: FxTensor, src: FxTensor, dim: int, index: Any) -> FxTensor:
    """`aten.select_scatter` on three axes."""
    aten = x.builder.aten
    entry = aten.squeeze(collapse_to_3d(aten.unsqueeze(src, dim), [dim]), 1)
    return reshape(aten.select_scatter(collapse_to_3d(x, [dim]), entry, 1, index), x.meta.shape)


def index_in_3d(x: FxTensor, indices: list[FxTensor | None]) -> FxTensor:
    """`aten.index` on three axes. One entry of `indices` holds integers, and the others are None."""
    ((dim, index),) = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    found = x.builder.aten.index(collapse_to_3d(x, [dim]), [None, reshape(index, [-1])])
    return reshape(found, [*x.meta.shape[:dim], *index.meta.shape, *x.meta.shape[dim + 1 :]])


def expand_in_3d(x: FxTensor, size: list[Any]) -> FxTensor:
    """`aten.expand`, one axis at a time."""
    aten, x = x.builder.aten, _with_leading_axes(x, len(size))
    grown = [(dim, n) for dim, n in enumerate(size) if is_one(x.meta.shape[dim]) and not _is_among(n, 1, -1)]
    return axis_by_axis(x, [(dim, _step(aten.expand, [-1, n, -1])) for dim, n in grown])


def repeat_in_3d(x: FxTensor, repeats: list[Any]) -> FxTensor:
    """`aten.repeat`, one axis at a time."""
    aten, x = x.builder.aten, _with_leading_axes(x, len(repeats))
    return axis_by_axis(x, [(dim, _step(aten.repeat, [1, n, 1])) for dim, n in enumerate(repeats) if not is_one(n)])


def flip_in_3d(x: FxTensor, dims: list[int]) -> FxTensor:
    """`aten.flip`, one axis at a time."""
    return axis_by_axis(x, [(dim, _step(x.builder.aten.flip, [1])) for dim in dims])


def roll_in_3d(x: FxTensor, shifts: list[Any], dims: list[int]) -> FxTensor:
    """`aten.roll`, one axis at a time."""
    aten = x.builder.aten
    return axis_by_axis(x, [(dim, _step(aten.roll, [shift], [1])) for dim, shift in zip(dims, shifts, strict=True)])


def pad_in_3d(x: FxTensor, pad: list[Any], value: Any) -> FxTensor:
    """`aten.constant_pad_nd`, one axis at a time."""
    # `pad` has the amounts before and after each dim, from the last dim backwards.
    pairs = {-1 - n // 2: pad[n : n + 2] for n in range(0, len(pad), 2)}
    padded = {dim: pair for dim, pair in pairs.items() if not all(_is_among(amount, 0) for amount in pair)}
    op = x.builder.aten.constant_pad_nd
    return axis_by_axis(x, [(dim, _step(op, [0, 0, *pair], value)) for dim, pair in padded.items()])


def _step(op: Callable[..., FxTensor], *args: Any) -> Callable[[FxTensor], FxTensor]:
    return lambda x: op(x, *args)


def _is_among(size: Any, *numbers: int) -> bool:
    return not is_dynamic(size) and size in numbers


def _with_leading_axes(x: FxTensor, rank: int) -> FxTensor:
    return reshape(x, [1] * (rank - x.rank) + x.shape)
