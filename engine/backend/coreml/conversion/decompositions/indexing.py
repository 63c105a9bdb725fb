"""Reads and writes through an index, and strided reads."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from engine.backend.coreml.conversion.helpers import broadcast, common_shape, cut, from_start, permuted, reshape
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast, promote

_SCATTER_MODES: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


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


def put(x: MilTensor, indices: list[MilTensor | None], values: MilTensor, accumulate: bool) -> MilTensor:
    """torch's `index_put` for integer indices: the indexed dims are moved to the front and scattered."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    dims, rest = list(given), [dim for dim in range(x.rank) if dim not in given]
    common = common_shape([[1], *(index.shape for index in given.values())])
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
        values = permuted(values, [*range(at, at + rank), *range(at), *range(at + rank, values.rank)])
    data, updates = promote([permuted(x, dims + rest), reshape(values, [-1, *kept])], "int32")
    result = call("scatter_nd", data=data, indices=positions, updates=updates, mode="add" if accumulate else "update")
    return permuted(result, [(dims + rest).index(dim) for dim in range(x.rank)])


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


def diagonal(x: MilTensor, offset: int, dim1: int, dim2: int, length: int) -> MilTensor:
    """torch's `diagonal`, which has `length` entries, as a strided slice of the flattened matrix."""
    rest = [dim for dim in range(x.rank) if dim not in (dim1 % x.rank, dim2 % x.rank)]
    flat = reshape(call("transpose", x=x, perm=[*rest, dim1, dim2]), [*(x.shape[dim] for dim in rest), -1])
    width = x.shape[dim2]
    start, step = offset if offset >= 0 else -offset * width, width + 1
    return cut(flat, -1, start, start + (length - 1) * step + 1, step)


def as_strided(x: MilTensor, size: list[int], stride: list[int], offset: int) -> MilTensor:
    """torch's `as_strided` of a contiguous tensor, as a gather from its flattened elements."""
    steps = [
        reshape(call("range_1d", start=0, end=count, step=1), [-1] + [1] * (len(size) - dim - 1)) * stride[dim]
        for dim, count in enumerate(size)
    ]
    positions = reshape(cast(sum(steps) + offset, "int32"), [-1])
    return reshape(call("gather", x=reshape(promote([x], "int32")[0], [-1]), indices=positions), size)
