"""The general helpers of `convert:`, and of a `replace:` on MIL. The decompositions are built from them too."""

from __future__ import annotations

from typing import Any

import numpy as np

from engine.backend.coreml import internals
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast, promote
from engine.numerics.dtypes import FLOAT16_MAX

_MOST_STORED_COPIES = 4096


def is_one(size: Any) -> bool:
    return isinstance(size, int | np.integer) and size == 1


def where(condition: Any, then: Any, otherwise: Any) -> MilTensor:
    """`then` where the condition holds, else `otherwise`."""
    condition, (then, otherwise) = cast(condition, "bool"), promote([then, otherwise])
    # MIL declares the result's shape from the two branches alone.
    covered = common_shape([then.var.shape, otherwise.var.shape])
    if list(map(is_one, common_shape([covered, condition.var.shape]))) != list(map(is_one, covered)):
        if _would_store_many_copies(then, condition):
            then = cast(condition, then.dtype) * then
        else:
            then = broadcast(then, common_shape([condition.shape, then.shape]))
    return call("select", cond=condition, a=then, b=otherwise)


def _would_store_many_copies(value: MilTensor, condition: MilTensor) -> bool:
    """A broadcast constant is folded into the file. A finite one can instead get its shape from a product."""
    sizes = condition.var.shape
    is_large = all(isinstance(size, int | np.integer) for size in sizes) and np.prod(sizes) > _MOST_STORED_COPIES
    is_finite = (
        value.dtype.startswith("float") and value.var.val is not None and np.all(np.abs(value.var.val) <= FLOAT16_MAX)
    )
    return bool(is_large and is_finite and not condition.constant)


def common_shape(shapes: list[Any]) -> list[Any]:
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + list(shape) for shape in shapes]
    return [next((size for size in sizes if not is_one(size)), 1) for sizes in zip(*padded, strict=True)]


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
    repeats = [wanted if is_one(size) else 1 for size, wanted in zip(x.var.shape, shape, strict=True)]
    return x if all(map(is_one, repeats)) else call("tile", x=x, reps=repeats)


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


def cropped(x: MilTensor, shape: Any) -> MilTensor:
    """The part of `x` that starts at its first element and has this shape. A size of -1 keeps the whole axis."""
    return call("slice_by_size", x=x, begin=[0] * x.rank, size=shape)


def affine(x: MilTensor, weight: MilTensor | None, bias: MilTensor | None) -> MilTensor:
    """`x * weight + bias`. Either may be None."""
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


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


def permuted(x: MilTensor, order: list[int]) -> MilTensor:
    return x if order == sorted(order) else call("transpose", x=x, perm=order)
