"""Helpers that do an op's work on fewer axes. A view of higher rank at either end is for a rule to remove."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from engine.graph.facts.tensors import plain_number
from engine.graph.rewriting.builder import MOST_AXES, FxTensor
from engine.language.expressions.unknowns import Size

_aten = torch.ops.aten


def is_dynamic(size: Any) -> bool:
    return isinstance(plain_number(size), Size | FxTensor)


def is_one(size: Any) -> bool:
    return not is_dynamic(size) and plain_number(size) == 1


def reshape(x: Any, shape: Sequence[Any]) -> FxTensor:
    """As `aten.reshape`, but a lone dynamic size is written as -1, so that no size has to reach the op."""
    aten = x.builder.aten
    if sum(map(is_dynamic, shape)) == 1 and not any(type(size) is int and size <= 0 for size in shape):
        shape = [-1 if is_dynamic(size) else size for size in shape]
    try:
        return aten.view.default(x, shape)
    except (RuntimeError, ValueError):  # Its strides allow no such view.
        return aten.view.default(aten.clone(x, memory_format=torch.contiguous_format), shape)


def broadcast(x: FxTensor, shape: Sequence[Any]) -> FxTensor:
    """As `aten.expand`, but `x` itself where that changes nothing."""
    own = [1] * (len(shape) - x.rank) + list(x.meta.shape)
    sizes = [wanted if is_one(size) else -1 for size, wanted in zip(own, shape, strict=True)]
    grows = x.rank < len(shape) or any(is_one(a) and not is_one(b) for a, b in zip(own, shape, strict=True))
    return x.builder.aten.expand(x, sizes) if grows else x


def with_rank(x: FxTensor, rank: int) -> FxTensor:
    return x if x.rank >= rank else with_rank(x.builder.aten.unsqueeze(x, 0), rank)


def before_axes(x: FxTensor, count: int) -> FxTensor:
    """`x` with this many new last axes of size 1."""
    for _ in range(count):
        x = x.builder.aten.unsqueeze(x, -1)
    return x


def unexpanded(x: FxTensor, dims: list[int]) -> FxTensor:
    """`x` as it was before an `expand`, looking through casts. It keeps its rank, and its sizes along `dims`."""

    def narrow(tensor: FxTensor) -> FxTensor:
        fx = tensor.fx
        if fx.target not in (_aten.expand.default, _aten._to_copy.default, _aten.clone.default):
            return tensor
        source = narrow(FxTensor(x.builder, fx.args[0]))
        if fx.target is _aten.expand.default:
            return with_rank(source, tensor.rank)
        return tensor if source.fx is fx.args[0] else source.apply(fx.target, **fx.kwargs)

    kept = [dim % x.rank for dim in dims]
    return broadcast(narrow(x), [size if dim in kept else 1 for dim, size in enumerate(x.meta.shape)])


def summed_product(a: FxTensor, b: FxTensor, dim: int) -> FxTensor:
    """`sum(a * b, dim, keepdim=True)` as a matrix product. An operand that was expanded is read as it was before."""
    aten = a.builder.aten
    a, b = with_rank(a, b.rank), with_rank(a.builder.operand(b), a.rank)
    dim, length = dim % a.rank, b.meta.shape[dim] if is_one(a.meta.shape[dim]) else a.meta.shape[dim]
    a, b = (broadcast(unexpanded(x, []), [length if d == dim else 1 for d in range(x.rank)]) for x in (a, b))
    # The columns of the product are an axis that only one operand has.
    columns = [d for d in range(a.rank) if is_one(a.meta.shape[d]) != is_one(b.meta.shape[d])][-1:]
    if not columns:
        a, b = (aten.unsqueeze(x, -1) for x in (a, b))
    column = columns[0] if columns else a.rank - 1
    row, matrix = (a, b) if is_one(a.meta.shape[column]) else (b, a)
    batch = [d for d in range(a.rank) if d not in (dim, column)]
    order = [*batch, dim, column]
    product = aten.matmul(_in_order(row, [*batch, column, dim]), _in_order(matrix, order))
    product = _in_order(product, [order.index(d) for d in range(a.rank)])
    return product if columns else aten.squeeze.dim(product, -1)


def _in_order(x: FxTensor, order: list[int]) -> FxTensor:
    return x if order == sorted(order) else x.builder.aten.permute(x, order)


def _merged(x: FxTensor, shape: Sequence[Any], bounds: Sequence[int]) -> FxTensor:
    return reshape(x, [math.prod(shape[start:stop]) for start, stop in itertools.pairwise([0, *bounds, len(shape)])])


def collapse_to_3d(x: FxTensor, dims: list[int]) -> FxTensor:
    """`x` with three axes: all before `dims`, those dims as one, and all after. Dims that lie apart are moved last."""
    dims = sorted(dim % x.rank for dim in dims)
    if dims[-1] - dims[0] >= len(dims):
        order = [dim for dim in range(x.rank) if dim not in dims] + dims
        return _merged(_moved(x, order), [x.meta.shape[dim] for dim in order], [x.rank - len(dims), x.rank])
    return _merged(x, x.meta.shape, [dims[0], dims[-1] + 1])


def permuted(x: FxTensor, order: list[int]) -> FxTensor:
    """`aten.permute`, in steps of at most 5 dims."""
    return reshape(_moved(x, [dim % x.rank for dim in order]), [x.meta.shape[dim] for dim in order])


def transposed(x: FxTensor, dim0: int, dim1: int) -> FxTensor:
    """`aten.transpose`, in steps of at most 5 dims."""
    order = list(range(x.rank))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permuted(x, order)


def _moved(x: FxTensor, order: list[int]) -> FxTensor:
    """The elements in their new order, in whatever shape the last step left."""
    sizes = list(x.meta.shape)
    wanted = [dim for dim in order if not is_one(sizes[dim])]
    now = sorted(wanted)
    while now != wanted:
        runs = _runs(now, wanted)
        if len(runs) <= MOST_AXES:
            step = sorted(range(len(runs)), key=lambda run: wanted.index(runs[run][0]))
        else:  # The first run that is out of place swaps with all that stands in its way.
            settled = next(position for position, dim in enumerate(now) if dim != wanted[position])
            start = now.index(wanted[settled])
            stop = start + len(next(run for run in runs if run[0] == wanted[settled]))
            runs, step = [now[:settled], now[settled:start], now[start:stop], now[stop:]], [0, 2, 1, 3]
        x = x.builder.aten.permute(reshape(x, [math.prod(sizes[dim] for dim in run) for run in runs]), step)
        now = [dim for run in step for dim in runs[run]]
    return x


def _runs(now: list[int], wanted: list[int]) -> list[list[int]]:
    """The dims that follow each other in both orders."""
    shifts = itertools.groupby(enumerate(now), lambda pair: wanted.index(pair[1]) - pair[0])
    return [[dim for _, dim in run] for _, run in shifts]


def axis_by_axis(x: FxTensor, steps: Sequence[tuple[int, Callable[[FxTensor], FxTensor]]]) -> FxTensor:
    """Each step sees its dim as the middle one of three, and may change its size."""
    shape = list(x.meta.shape)
    for dim, step in steps:
        dim %= len(shape)
        x = step(_merged(x, shape, [dim, dim + 1]))
        shape[dim] = x.meta.shape[1]
    return reshape(x, shape)


def aligned(operands: list[Any], last: int = 0) -> list[Any]:
    """Operands that broadcast, with at most 5 dims: axes that all treat alike are merged, but for the `last` few."""
    tensors = {n: x for n, x in enumerate(operands) if isinstance(x, FxTensor) and x.rank > last}
    rank = max(x.rank for x in tensors.values())
    shapes = {n: [1] * (rank - x.rank) + list(x.meta.shape) for n, x in tensors.items()}
    long = [dim for dim in range(rank - last) if not all(is_one(shape[dim]) for shape in shapes.values())]
    alike = itertools.groupby(long, lambda dim: [is_one(shape[dim]) for shape in shapes.values()])
    starts = [next(run) for _, run in alike]
    # Where that leaves too many, the leading axes are broadcast for real, and then merge too.
    if (extra := len(starts) + last - MOST_AXES) > 0:
        starts = starts[extra:]
        leading = [dim for dim in long if dim < starts[1]]
        sizes = {dim: next(shape[dim] for shape in shapes.values() if not is_one(shape[dim])) for dim in leading}
        for n, shape in shapes.items():
            if not all(is_one(shape[dim]) for dim in leading):
                steps = [(dim, _expander(sizes[dim])) for dim in leading if is_one(shape[dim])]
                tensors[n] = axis_by_axis(reshape(tensors[n], shape), steps)
                shapes[n] = list(tensors[n].meta.shape)
    bounds = [*starts[1:], *range(rank - last, rank)]
    return [_merged(tensors[n], shapes[n], bounds) if n in tensors else x for n, x in enumerate(operands)]


def _expander(size: Any) -> Callable[[FxTensor], FxTensor]:
    return lambda x: x.builder.aten.expand(x, [-1, size, -1])
