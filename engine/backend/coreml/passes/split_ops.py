"""Helpers of a guard's `replace:` that build its op as several smaller ones, with the same result."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from engine.backend.coreml.conversion.helpers import cut, is_one
from engine.backend.coreml.conversion.tensors import MilTensor, call
from engine.backend.coreml.passes.replacement import STOCK_OP
from engine.language.expressions.frame import Frame
from engine.language.expressions.vocabulary import by_name

# Long parts end at multiples of this, so that a weight quantizer's blocks still divide them.
_BLOCK = 128
_MAX_PARTS = 1024
_MAX_STREAMS = 8
_stock = STOCK_OP.run


def spans(size: int, most: int) -> list[list[int]]:
    """The [start, stop] pairs that split `size` entries into the fewest near-equal parts of at most `most`."""
    if not 0 < size <= _MAX_PARTS * most:
        raise ValueError(f"{size} entries do not make 1 to {_MAX_PARTS} parts of at most {most}")
    step = math.ceil(size / math.ceil(size / most))
    if step > 4 * _BLOCK:
        step = min(math.ceil(step / _BLOCK) * _BLOCK, most)
    return [[start, min(start + step, size)] for start in range(0, size, step)]


def stall_free_spans(size: int, entry_bytes: int, period: int, margin: int) -> list[list[int]]:
    """The fewest spans of `size` entries of which none has within `margin` of a multiple of `period` bytes. It is empty
    if 8 spans do not do."""

    def stalls(start: int, stop: int) -> bool:
        length = (stop - start) * entry_bytes
        return length >= margin and not margin <= length % period <= period - margin

    # The slack lets long parts end at a multiple of the block.
    slack = _BLOCK - 1 if size > 8 * _BLOCK else 0
    splits = (spans(size, math.ceil(size / count) + slack) for count in range(1, _MAX_STREAMS + 1))
    return next((split for split in splits if not any(itertools.starmap(stalls, split))), [])


def part(x: MilTensor | None, axis: int, start: int, stop: int | None) -> Any:
    """Like `cut`, but a slice of a constant is a constant, and None stays None."""
    if x is None or (start == 0 and stop in (None, x.var.shape[axis])):
        return x
    if x.var.val is None:
        return cut(x, axis, start, stop)
    view = x.var.val[(slice(None),) * (axis % x.var.rank) + (slice(start, stop),)]
    # Copies would hold every split weight twice. But passes write into weights, so one with other readers is copied.
    return call("const", val=view if len(x.var.child_ops) == 1 else np.array(view))


def added(items: list[MilTensor]) -> MilTensor:
    """The sum of tensors, in their own dtype."""
    return functools.reduce(lambda total, item: call("add", x=total, y=item), items)


def concat_of_parts(frame: Frame, axis: int, most: int, /, **cuts: int) -> MilTensor:
    """The op in parts that each give at most `most` entries along the result's `axis`. Each keyword names an operand,
    and the axis along which it is cut, as in `concat_of_parts(-1, 65536, weight=0, bias=0)`."""
    size = frame.subject.lookup("result").shape[axis]
    parts = [_stock(frame, **_cut_operands(frame, cuts, start, stop)) for start, stop in spans(size, most)]
    return call("concat", values=parts, axis=axis)


def sum_of_parts(frame: Frame, bounds: list[list[int]], /, **cuts: int) -> MilTensor:
    """A product as a sum of products, one for each [start, stop] pair of the summed axis. Each keyword names a factor,
    and its summed axis. A bias goes into the first part only."""
    no_bias = {} if frame.subject.lookup("bias") is None else {"bias": None}
    operands = [_cut_operands(frame, cuts, start, stop) | (no_bias if start else {}) for start, stop in bounds]
    return added([_stock(frame, **each) for each in operands])


def _cut_operands(frame: Frame, cuts: dict[str, int], start: int, stop: int) -> dict[str, Any]:
    return {name: part(frame.subject.lookup(name), axis, start, stop) for name, axis in cuts.items()}


def conv_by_group(frame: Frame, groups: int, *, whole_weight: bool) -> MilTensor:
    """The grouped convolution as one convolution for each group. With `whole_weight`, for a weight that cannot be cut,
    each group is convolved with all of it, and keeps only its own outputs."""
    x, weight, bias = map(frame.subject.lookup, ("x", "weight", "bias"))
    inputs, outputs = x.shape[1] // groups, weight.shape[0] // groups
    parts = []
    for group in range(groups):
        channels, own = cut(x, 1, group * inputs, (group + 1) * inputs), (group * outputs, (group + 1) * outputs)
        if whole_weight:
            parts.append(cut(_stock(frame, x=channels, groups=1), 1, *own))
        else:
            own_bias = None if bias is None else cut(bias, 0, *own)
            parts.append(_stock(frame, x=channels, weight=cut(weight, 0, *own), bias=own_bias, groups=1))
    return call("concat", values=parts, axis=1)


def attention_in_slices(
    frame: Frame,
    queries: MilTensor,
    keys: MilTensor,
    transpose_keys: Any,
    factor: MilTensor | None,
    divisor: MilTensor | None,
    mask: MilTensor | None,
    *,
    slices: int,
) -> MilTensor:
    """The op, which is attention's product with the values, for one slice of the queries at a time. The scores are
    multiplied by `factor`, divided by `divisor` and added to `mask`. Any of those may be None."""
    count = queries.shape[-2]
    if not 0 < slices <= min(count, _MAX_PARTS):
        raise ValueError(f"{count} queries do not make {slices} slices")
    parts = []
    for start, stop in itertools.pairwise(count * n // slices for n in range(slices + 1)):
        scores = call("matmul", x=cut(queries, -2, start, stop), y=keys, transpose_y=transpose_keys)
        if factor is not None:
            scores = scores * factor
        if divisor is not None:
            scores = scores / divisor
        if mask is not None:
            is_one_row = mask.rank < 2 or is_one(mask.var.shape[-2])
            scores = scores + (mask if is_one_row else cut(mask, -2, start, stop))
        parts.append(_stock(frame, x=call("softmax", x=scores, axis=-1)))
    return call("concat", values=parts, axis=-2)


class _Windows:
    """How a convolution or a pool moves along each spatial axis."""

    def __init__(self, frame: Frame) -> None:
        op = frame.subject.op.operation
        given = {name: var.val for name, var in op.inputs.items()}
        self.x, self.sizes = MilTensor(op.x), op.x.shape[2:]
        self.kernel = [int(n) for n in (op.weight.shape[2:] if "weight" in given else given["kernel_sizes"])]
        self.strides = given["strides"].tolist()
        self.dilations = given["dilations"].tolist() if "dilations" in given else [1] * len(self.kernel)
        self.counts = op.outputs[0].shape[2:]
        self.pads = [self._pads(axis, given) for axis in range(len(self.kernel))]

    def extent(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def _pads(self, axis: int, given: dict[str, Any]) -> list[int]:
        """Returns the padding before and after an axis, including what `ceil_mode` adds."""
        kind, stride = given["pad_type"].lower(), self.strides[axis]
        before, after = given["pad"][2 * axis : 2 * axis + 2].tolist() if kind == "custom" else (0, 0)
        if kind.startswith("same"):
            total = self.extent(axis) - 1 if stride == 1 else self._overhang(axis)
            before = total // 2 if kind == "same" else total - total // 2
            return [before, total - before]
        return [before, max(after, self._overhang(axis) - before) if given.get("ceil_mode") and stride > 1 else after]

    def _overhang(self, axis: int) -> int:
        return max(int((self.counts[axis] - 1) * self.strides[axis] + self.extent(axis) - self.sizes[axis]), 0)


def _padded(pads: list[list[int]]) -> dict[str, Any]:
    return {"pad_type": "custom", "pad": [amount for pair in pads for amount in pair]}


def kernel_in_parts(frame: Frame, most: list[int]) -> MilTensor:
    """The convolution as a sum of convolutions with slices of its kernel. `most` limits the kernel's last axes."""
    windows, weight = _Windows(frame), frame.subject.lookup("weight")
    limits = (windows.kernel[: -len(most)] + most)[-len(windows.kernel) :]
    # Pad the input up front, since a slice of the kernel may be shorter than the padding.
    padded = windows.x
    if any(amounts := _padded(windows.pads)["pad"]):
        padded = call("pad", x=padded, pad=amounts, mode="constant", constant_val=0.0)
    parts: list[MilTensor] = []
    for box in itertools.product(*map(spans, windows.kernel, limits)):
        x, taps = padded, weight
        for axis, (start, stop) in enumerate(box):
            step, unused = windows.dilations[axis], windows.kernel[axis] - stop
            x, taps = part(x, 2 + axis, start * step, -unused * step or None), part(taps, 2 + axis, start, stop)
        bias = {"bias": None} if parts else {}
        parts.append(_stock(frame, x=x, weight=taps, **_padded([[0, 0]] * len(box)), **bias))
    return added(parts)


def input_in_parts(frame: Frame, axis: int, most: int) -> MilTensor:
    """The convolution on overlapping parts of one spatial axis, each at most `most` long with its padding."""
    windows, own = _Windows(frame), axis - 2
    size, stride, extent = int(windows.sizes[own]), windows.strides[own], windows.extent(own)
    parts, pads = [], list(windows.pads)
    for first, stop in spans(int(windows.counts[own]), (most - extent) // stride + 1):
        start = first * stride - windows.pads[own][0]
        end = start + (stop - 1 - first) * stride + extent
        pads[own] = [max(-start, 0), max(end - size, 0)]
        parts.append(_stock(frame, x=part(windows.x, axis, max(start, 0), min(end, size)), **_padded(pads)))
    return call("concat", values=parts, axis=axis)


def maximum_in_steps(frame: Frame, most: int) -> MilTensor:
    """The max pool as a chain of pools, each at most `most` wide."""
    windows = _Windows(frame)
    x, kernel, strides, pads = windows.x, windows.kernel[:-1], windows.strides[:-1], windows.pads[:-1]
    for width, stride, pad in _steps(windows.kernel[-1], windows.strides[-1], windows.pads[-1], most):
        sizes = {"kernel_sizes": [*kernel, width], "strides": [*strides, stride]}
        x = _stock(frame, x=x, ceil_mode=False, **sizes, **_padded([*pads, pad]))
        # The first step has dealt with the other axes.
        kernel, strides, pads = [1] * len(kernel), [1] * len(kernel), [[0, 0]] * len(kernel)
    return x


def _steps(width: int, stride: int, pad: list[int], most: int) -> list[tuple[int, int, list[int]]]:
    if width <= most:
        return [(width, stride, pad)]
    # First pool the blocks that no window boundary crosses, which shrinks the input.
    if not any(pad) and (block := max(n for n in range(1, most + 1) if math.gcd(width, stride) % n == 0)) > 1:
        return [(block, block, pad), *_steps(width // block, stride // block, pad, most)]
    # Windows of a and then of b entries make one of a + b - 1. Each takes its share of the padding.
    reach = spans(width - 1, most - 1)[0][1]
    own = [math.ceil(n * reach / (width - 1)) for n in pad]
    return [(reach + 1, 1, own), *_steps(width - reach, stride, [pad[0] - own[0], pad[1] - own[1]], most)]


# These build nothing, so a condition may call them too.
SPANS = by_name(spans, stall_free_spans)
SPLIT_HELPERS = by_name(part, added, concat_of_parts, sum_of_parts)
SPLIT_DECOMPOSITIONS = by_name(kernel_in_parts, input_in_parts, maximum_in_steps, conv_by_group, attention_in_slices)
SPLITTING = SPLIT_HELPERS | SPLIT_DECOMPOSITIONS
