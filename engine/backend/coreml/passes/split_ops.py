"""Helpers of a guard's `replace:` that build its op as several smaller ones, with the same result."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from engine.backend.coreml.conversion.helpers import cut
from engine.backend.coreml.conversion.tensors import MilTensor, call
from engine.backend.coreml.passes.replacement import STOCK_OP
from engine.language.expressions.frame import Frame
from engine.language.expressions.vocabulary import Function

# Long parts end at multiples of this, so that a weight quantizer's blocks still divide them.
_BLOCK = 128
_MAX_PARTS = 1024
_stock = STOCK_OP.run


def spans(size: int, most: int) -> list[list[int]]:
    """The [start, stop] pairs that split `size` entries into the fewest near-equal parts of at most `most`."""
    if not 0 < size <= _MAX_PARTS * most:
        raise ValueError(f"{size} entries do not make 1 to {_MAX_PARTS} parts of at most {most}")
    step = math.ceil(size / math.ceil(size / most))
    if step > 4 * _BLOCK:
        step = min(math.ceil(step / _BLOCK) * _BLOCK, most)
    return [[start, min(start + step, size)] for start in range(0, size, step)]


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


def _helper(run: Callable[..., Any], parameters: str, takes_frame: bool = False) -> tuple[str, Function]:
    signature = f"{run.__name__}({parameters})"
    return run.__name__, Function(run, "any", signature, run.__doc__ or "", takes_frame=takes_frame)


SPANS = dict([_helper(spans, "size, most")])
SPLITTING = dict(
    [
        _helper(part, "x, axis, start, stop"),
        _helper(added, "items"),
        _helper(kernel_in_parts, "most", takes_frame=True),
        _helper(input_in_parts, "axis, most", takes_frame=True),
        _helper(maximum_in_steps, "most", takes_frame=True),
    ]
)
