"""Helper functions for `convert:`, for logic that would be unreadable as an expression."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from engine.backend.coreml import internals
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast, promote
from engine.backend.coreml.weights.constexpr_ops import dequantized, palettized
from engine.language.expressions.vocabulary import Function
from engine.numerics.dtypes import FLOAT16_MAX

_MAX_SLICES = 32
_MOST_STORED_COPIES = 4096
_SCATTER_MODES: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_FLOAT32_MAX = float(np.finfo(np.float32).max)
# A saturated value is beyond this, even after a score has been added to it.
_SATURATED = 65000


def _is_one(size: Any) -> bool:
    return isinstance(size, int | np.integer) and size == 1


def where(condition: Any, then: Any, otherwise: Any) -> MilTensor:
    """`then` where the condition holds, else `otherwise`."""
    condition, (then, otherwise) = cast(condition, "bool"), promote([then, otherwise])
    # MIL declares the result's shape from the two branches alone.
    covered = _common_shape([then.var.shape, otherwise.var.shape])
    if list(map(_is_one, _common_shape([covered, condition.var.shape]))) != list(map(_is_one, covered)):
        if _would_store_many_copies(then, condition):
            then = cast(condition, then.dtype) * then
        else:
            then = broadcast(then, _common_shape([condition.shape, then.shape]))
    return call("select", cond=condition, a=then, b=otherwise)


def _would_store_many_copies(value: MilTensor, condition: MilTensor) -> bool:
    """A broadcast constant is folded into the file. A finite one can instead get its shape from a product."""
    sizes = condition.var.shape
    is_large = all(isinstance(size, int | np.integer) for size in sizes) and np.prod(sizes) > _MOST_STORED_COPIES
    is_finite = (
        value.dtype.startswith("float") and value.var.val is not None and np.all(np.abs(value.var.val) <= FLOAT16_MAX)
    )
    return bool(is_large and is_finite and not condition.constant)


def _common_shape(shapes: list[Any]) -> list[Any]:
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
    return [next((size for size in sizes if not _is_one(size)), 1) for sizes in zip(*padded, strict=True)]


def reshape(x: MilTensor, shape: list[Any]) -> MilTensor:
    """Like `mil.reshape`, but also works to and from rank 0."""
    if not shape and x.dtype in ("bool", "float16") and x.var.val is not None:
        # coremltools cannot fold a slice to one such number.
        return call("const", val=bool(np.all(x.var.val)) if x.dtype == "bool" else np.ravel(x.var.val)[0])
    if not shape:
        # Not a squeeze, whose integers coremltools narrows to 16 bits.
        flags = [True] * x.rank
        return call("slice_by_index", x=x, begin=[0] * x.rank, end=[1] * x.rank, squeeze_mask=flags) if x.rank else x
    return call("reshape", x=x if x.rank else call("expand_dims", x=x, axes=[0]), shape=shape)


def broadcast(x: Any, shape: list[Any]) -> MilTensor:
    """`x` expanded to a shape."""
    x = x if isinstance(x, MilTensor) else promote([x])[0]
    if x.rank != len(shape):
        x = reshape(x, ([1] * len(shape) + x.shape)[x.rank :])
    repeats = [wanted if _is_one(size) else 1 for size, wanted in zip(x.var.shape, shape, strict=True)]
    return x if all(map(_is_one, repeats)) else call("tile", x=x, reps=repeats)


def fill(shape: list[Any], value: Any, dtype: str) -> MilTensor:
    """A tensor filled with one value, which may be known only at run time."""
    value = reshape(cast(value, dtype), [])
    return call("fill", shape=shape, value=value) if shape and value.constant else broadcast(value, shape)


def from_start(index: Any, size: Any) -> Any:
    """The index with negative entries converted to the equivalent non-negative ones."""
    if not isinstance(index, MilTensor):
        return index + size if index < 0 else index
    return index if index.constant and index.low >= 0 else index + cast(index < 0, "int32") * size


def cut(x: MilTensor, axis: int, start: Any, stop: Any, step: int = 1) -> MilTensor:
    """`x[start:stop:step]` along one axis. `stop` may be None."""
    along = [dim == axis % x.rank for dim in range(x.rank)]
    begin, end = ([bound if here and bound is not None else 0 for here in along] for bound in (start, stop))
    stride, open_ended = [step if here else 1 for here in along], [stop is None or not here for here in along]
    return call("slice_by_index", x=x, begin=begin, end=end, stride=stride, end_mask=open_ended)


def pad_exactly(x: MilTensor, pad: list[int], value: Any) -> MilTensor:
    """torch's constant padding, for any dtype and for negative amounts too."""
    x = cast(x, x.dtype)
    for axis, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False):
        if before > 0 or after > 0:
            edges = [
                [fill([*x.shape[:axis], n, *x.shape[axis + 1 :]], value, x.dtype)] if n > 0 else []
                for n in (before, after)
            ]
            x = call("concat", values=[*edges[0], x, *edges[1]], axis=axis)
        if before < 0 or after < 0:
            x = cut(x, axis, max(-before, 0), after if after < 0 else None)
    return x


def typed(x: MilTensor | list[MilTensor]) -> Any:
    """`x`, or each of a list. Where it is the known part of a partly known tensor, its value gets its dtype."""
    for each in x if isinstance(x, list) else [x]:
        if each.var.val is not None and np.asarray(each.var.val).dtype == np.dtype(object):
            internals.give_dtype(each.var)
    return x


def saturate(x: Any) -> Any:
    """A constant with its finite values clamped to float16's range. Anything else is returned unchanged."""
    data = x.var.val if isinstance(x, MilTensor) and x.dtype == "float32" else x if isinstance(x, float) else None
    if data is None:
        return x
    clamped = np.where(np.isfinite(data), np.clip(data, -FLOAT16_MAX, FLOAT16_MAX), data).astype(np.float32)
    return call("const", val=clamped[()]) if isinstance(x, MilTensor) else float(clamped)


def saturate_masked_rows(mask: MilTensor | None) -> MilTensor | None:
    """`saturate` for the rows of a constant that mask everything. In the others, a large score could outweigh it."""
    if mask is None or not mask.constant or mask.dtype != "float32":
        return mask
    is_open = call("reduce_max", x=mask, axes=[-1], keep_dims=True) > -FLOAT16_MAX
    return where(is_open, call("minimum", x=mask, y=FLOAT16_MAX), saturate(mask))


def unsaturate(x: Any) -> Any:
    """A run-time tensor, with each value at float16's limit moved back to float32's. Anything else is unchanged."""
    if not isinstance(x, MilTensor) or x.constant or x.dtype != "float32":
        return x
    highs = where(x > _SATURATED, call("maximum", x=x, y=_FLOAT32_MAX), x)
    return where(x < -_SATURATED, call("minimum", x=x, y=-_FLOAT32_MAX), highs)


def scattered(x: MilTensor, axis: int, indices: MilTensor, updates: MilTensor, mode: str) -> MilTensor:
    """MIL's `scatter_along_axis`, also for constants and for sizes that MIL cannot tell are equal."""
    axis %= x.rank
    if mode != "update" and all(each.var.val is not None for each in (x, indices, updates)):
        # coremltools would fold it as an overwrite.
        data, at = np.array(x.var.val), list(np.indices(indices.var.shape))
        at[axis] = indices.var.val
        _SCATTER_MODES[mode].at(data, tuple(at), updates.var.val)
        return call("const", val=data)
    # Even equal symbols differ once the saved model is read back.
    others = [(x.var.shape[d], indices.var.shape[d]) for d in range(x.rank) if d != axis]
    if all(isinstance(own, int | np.integer) and own == other for own, other in others):
        return call("scatter_along_axis", data=x, indices=indices, updates=updates, axis=axis, mode=mode)
    offsets: Any = 0
    for d, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        along = [-1] + [1] * (x.rank - 1 - d)
        at_d = indices if d == axis else reshape(call("range_1d", start=0, end=count, step=1), along)
        offsets = offsets * size + at_d
    flat, offsets, updates = (reshape(each, [-1]) for each in (x, offsets, updates))
    return reshape(scattered(flat, 0, offsets, updates, mode), x.shape)


def _permuted(x: MilTensor, order: list[int]) -> MilTensor:
    return x if order == sorted(order) else call("transpose", x=x, perm=order)


def put(x: MilTensor, indices: list[MilTensor | None], values: MilTensor, accumulate: bool) -> MilTensor:
    """torch's `index_put` for integer indices: the indexed dims are moved to the front and scattered."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims, rest = list(given), [dim for dim in range(x.rank) if dim not in given]
    common = _common_shape([[1], *(index.shape for index in given.values())])
    rank = len(common)
    columns = [broadcast(from_start(cast(index, "int32"), x.shape[dim]), common) for dim, index in given.items()]
    positions = call("concat", values=[reshape(column, [-1, 1]) for column in columns], axis=1)

    # torch puts the index's dims where the indexed dims were if those are adjacent, and first otherwise.
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    kept = [x.shape[dim] for dim in rest]
    if all(index.rank == 0 for index in given.values()):
        values = broadcast(values, kept)
    else:
        values = broadcast(values, kept[:at] + common + kept[at:])
        values = _permuted(values, [*range(at, at + rank), *range(at), *range(at + rank, values.rank)])
    data, updates = promote([_permuted(x, dims + rest), reshape(values, [-1, *kept])], "int32")
    result = call("scatter_nd", data=data, indices=positions, updates=updates, mode="add" if accumulate else "update")
    return _permuted(result, [(dims + rest).index(dim) for dim in range(x.rank)])


def gather_in_pieces(x: MilTensor, index: MilTensor, axis: int, most: int) -> MilTensor:
    """A gather by a constant index: one slice if it is evenly spaced, else gathers of at most `most` entries each."""
    axis, shape = axis % x.rank, x.shape
    size, entries = shape[axis], index.data().flatten().tolist()
    entries = [from_start(entry, size) for entry in entries] if isinstance(size, int) else entries
    steps = {b - a for a, b in itertools.pairwise(entries)}
    x = promote([x], "int32")[0]
    if len(steps) == 1 and min(entries) >= 0 and (step := steps.pop()) > 0:
        result = cut(x, axis, entries[0], entries[-1] + 1, step)
    else:
        parts = [entries[i : i + most] for i in range(0, len(entries), most)]
        indices = [part if min(part) >= 0 else from_start(call("const", val=part), size) for part in parts]
        pieces = [call("gather", x=x, indices=part, axis=axis) for part in indices]
        result = call("concat", values=pieces, axis=axis)
    return result if index.rank == 1 else reshape(result, shape[:axis] + index.shape + shape[axis + 1 :])


def adaptive_mean(x: MilTensor, axis: int, count: int) -> MilTensor:
    """torch's adaptive average pooling along one axis, which must be static unless `count` is 1."""
    if count == 1:
        return call("reduce_mean", x=x, axes=[axis], keep_dims=True)
    size = int(x.var.shape[axis])
    windows = [cut(x, axis, i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    return call("concat", values=[adaptive_mean(window, axis, 1) for window in windows], axis=axis)


def windows(x: MilTensor, axis: int, size: int, step: int) -> MilTensor:
    """torch's `unfold`: each window of `size` along an axis, `step` apart, in a new last axis."""
    axis, x = axis % x.rank, promote([x], "int32")[0]
    rows = _permuted(x, [*range(axis), *range(axis + 1, x.rank), axis])
    *others, length = rows.shape
    count, block = (length - size) // step + 1, math.gcd(size, step)
    if size // block <= _MAX_SLICES:
        # A window is a run of whole blocks, so each of its blocks is one strided slice for all windows.
        used = (count - 1) * step + size
        blocks = reshape(cut(rows, -1, 0, used), [*others, used // block, block])
        last = (count - 1) * (step // block) + 1
        parts = [cut(blocks, -2, first, first + last, step // block) for first in range(size // block)]
        result = call("concat", values=parts, axis=-1)
    else:
        starts = reshape(call("range_1d", start=0, end=count, step=1) * step, [-1, 1])
        result = call("gather", x=rows, indices=starts + call("range_1d", start=0, end=size, step=1), axis=x.rank - 1)
    return _permuted(result, [*range(axis), x.rank - 1, *range(axis, x.rank - 1), x.rank])


def _helper(run: Callable[..., Any], parameters: str, doc: str | None = None) -> tuple[str, Function]:
    return run.__name__, Function(run, "any", f"{run.__name__}({parameters})", doc or run.__doc__ or "")


HELPERS = dict(
    [
        _helper(cast, "x, dtype", "Casts a tensor, number or list to bool, int32 or float32, whichever fits `dtype`."),
        _helper(promote, "items", "Tensors and numbers in their common dtype."),
        _helper(where, "condition, then, otherwise"),
        _helper(reshape, "x, shape"),
        _helper(broadcast, "x, shape"),
        _helper(fill, "shape, value, dtype"),
        _helper(from_start, "index, size"),
        _helper(cut, "x, axis, start, stop, step"),
        _helper(pad_exactly, "x, pad, value"),
        _helper(saturate, "x"),
        _helper(saturate_masked_rows, "mask"),
        _helper(unsaturate, "x"),
        _helper(typed, "x"),
        _helper(put, "x, indices, values, accumulate"),
        _helper(scattered, "x, axis, indices, updates, mode"),
        _helper(adaptive_mean, "x, axis, count"),
        _helper(windows, "x, axis, size, step"),
        _helper(gather_in_pieces, "x, index, axis, most"),
        _helper(dequantized, "codes, block, scales, zero_points"),
        _helper(palettized, "codes, palettes"),
    ]
)
