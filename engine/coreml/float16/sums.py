"""Tracks the running sum inside a matmul or convolution. The Neural Engine's accumulator has less range than float16.

There a sum starts from the bias, and stays infinite once it reaches the limit, even if later products would reduce it.
The order of summation is not published. Following the summed axis agrees with measurements.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.interpreter.kernels import KERNELS
from engine.rules.chips import ACCUMULATOR

# The summed axis is followed in this many steps, each of which runs the op twice.
_STEPS = 32
# A layer's sums are followed in at most this many of its input's rows.
_ROWS = 64


@dataclass(frozen=True)
class SumPeak:
    # The larger of the bias and the final sum, which every summation order reaches.
    at_least: float
    # An upper bound on the running sum, with each step's products in their worst order.
    at_most: float

    def __str__(self) -> str:
        chips = " or an ".join(ACCUMULATOR.measured_on)
        limit = f"on the Neural Engine of an {chips} a sum is infinite from {ACCUMULATOR.limit:,.0f}"
        if self.at_least >= ACCUMULATOR.limit:
            return f"its sum reaches {self.at_least:,.0f}, and {limit}"
        return f"its sum ends within {self.at_least:,.0f} but may reach {self.at_most:,.0f} on the way, and {limit}"


class SumTracker:
    """An interpreter inspector that records the ops whose running sums reach `floor`."""

    def __init__(self, group: Callable[[str], frozenset[str]], floor: float) -> None:
        self._axes = dict.fromkeys(group("MIL_SUMS_OVER_CHANNELS"), 1) | dict.fromkeys(group("MIL_SUMS_OVER_ROWS"), -1)
        self._from_integers, self._floor = group("MIL_FROM_INTEGERS"), floor
        self.reached: dict[Any, SumPeak] = {}

    def __call__(self, op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> None:
        axis = self._axes.get(f"mil.{op.op_type}")
        if axis is None or not results[0].is_floating_point() or not results[0].numel():
            return
        product = _Product(op, arguments)
        if all(var.op and f"mil.{var.op.op_type}" in self._from_integers for var in product.variables):
            return
        if (peak := product.peak(results[0], axis, self._floor)) and peak.at_most >= self._floor:
            earlier = self.reached.get(op, peak)
            self.reached[op] = SumPeak(max(peak.at_least, earlier.at_least), max(peak.at_most, earlier.at_most))


class _Product:
    """An op that multiplies its first two operands and sums the products.

    Partial sums are computed with its own kernel.
    """

    def __init__(self, op: Any, arguments: Mapping[str, Any]) -> None:
        self._kernel, self._arguments = KERNELS[op.op_type], arguments
        self._names = first, second = list(op.input_spec.input_types)[:2]
        self._is_pair = isinstance(arguments[first], list)
        self.variables = op.inputs[first] if self._is_pair else [op.inputs[first], op.inputs[second]]
        self._factors = arguments[first] if self._is_pair else [arguments[first], arguments[second]]

    def _run(self, *factors: Tensor) -> Tensor:
        changed = {self._names[0]: list(factors)} if self._is_pair else dict(zip(self._names, factors, strict=True))
        return self._kernel({**self._arguments, **changed})[0]

    def peak(self, result: Tensor, axis: int, floor: float) -> SumPeak | None:
        """Returns the sum's peak, or None if no summation order reaches the floor. Cheaper bounds are tried first."""
        x, y = self._factors
        # A partial sum is the result minus some of the products.
        products = _sum_bound(x, y, axis)
        if not math.isfinite(products) or float(result.abs().max()) + products < floor:
            return None  # An operand that has already overflowed is a separate problem.
        if axis == -1 and y.dim() == 2 and x.numel() > _ROWS * x.shape[-1] and not self._arguments.get("transpose_x"):
            x = (rows := x.flatten(0, -2))[_loudest_rows(rows, result.flatten(0, -2))]
        start, sizes = self._run(torch.zeros_like(x), y), y.abs()

        def farthest(running: Tensor, part: Tensor) -> tuple[float, Tensor]:
            added, spread = self._run(part, y) - start, self._run(part.abs(), sizes) - start
            # The positive products come to (spread + added) / 2, and the negative ones to (spread - added) / 2.
            return float(((running + added / 2).abs() + spread / 2).max()), running + added

        if farthest(start, x)[0] < floor:
            return None
        at_least = at_most = max(float(start.abs().max()), float(result.abs().max()))
        running = start
        for positions in torch.arange(x.shape[axis]).chunk(_STEPS):
            part = torch.zeros_like(x).index_copy_(axis, positions, x.index_select(axis, positions))
            highest, running = farthest(running, part)
            at_most = max(at_most, highest)
        return SumPeak(at_least, at_most)


def _loudest_rows(inputs: Tensor, results: Tensor) -> Tensor:
    """Returns the positions of the rows with the largest inputs, and of those with the largest results."""
    return torch.cat([sizes.topk(_ROWS // 2).indices for sizes in (inputs.norm(dim=-1), results.abs().amax(-1))])


def _sum_bound(x: Tensor, y: Tensor, axis: int) -> float:
    """Bounds any sum of products by Cauchy-Schwarz, trying each axis that could be the summed one."""
    if axis == 1:
        return math.prod(y.shape[2:]) * _largest_norm(x, [1]) * _largest_norm(y, [0, 1])
    shared = {*x.shape} & {*y.shape}
    return math.prod(_largest_norm(t, [d for d in range(t.dim())[-3:] if t.shape[d] in shared]) for t in (x, y))


def _largest_norm(factor: Tensor, axes: list[int]) -> float:
    # torch's norm is quick only along the last axis.
    norms = (factor.norm(dim=-1) if axis == factor.dim() - 1 else factor.square().sum(axis).sqrt() for axis in axes)
    return max(float(norm.max()) for norm in norms)
