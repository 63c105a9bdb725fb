"""Bounds the values after a norm, from the weights alone.

A norm's result has a fixed length, whatever the input is. The next linear layer is largest when that result points
along a row of its weight, which some input can make it do. Bounds beyond that layer assume that every channel is at its
largest at once, so they may be far too high.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.backend.coreml.float16.scales import float_operands
from engine.backend.coreml.float16.survey import Survey, kind_of
from engine.graph.op_groups import ops_in_group


@dataclass(frozen=True)
class _Normalized:
    """Rows of the form `gain * unit + offset`, where `unit` has a length of at most 1."""

    gain: np.ndarray
    offset: np.ndarray


class WeightBounds:
    def __init__(self, function: Any, survey: Survey, beyond_first_layer: bool) -> None:
        self._survey, self._goes_on = survey, beyond_first_layer
        self._normalized: dict[Any, _Normalized] = {}
        # For each value that follows from a norm, its largest magnitude: one number, or one for each channel.
        self._bounds: dict[Any, np.ndarray] = {}
        # The bounds that some input of the norm attains.
        self.attainable: dict[Any, float] = {}
        with np.errstate(all="ignore"):
            for op in function.operations:
                if op.outputs and op.outputs[0] in survey.peaks and op.outputs[0].val is None:
                    self._visit(op, op.outputs[0])

    def of(self, variable: Any) -> float:
        """Returns 0 if nothing is known."""
        return float(np.nan_to_num(np.max(self._bounds.get(variable, 0.0)), nan=math.inf, posinf=math.inf))

    def _visit(self, op: Any, result: Any) -> None:
        if rows := self._as_normalized(op, result):
            self._normalized[result], self._bounds[result] = rows, np.abs(rows.gain) + np.abs(rows.offset)
        elif (layer := _as_linear(op)) is not None:
            source, weight, bias = layer
            if rows := self._normalized.get(source):
                lengths = np.sqrt(np.einsum("oi,oi,i->o", weight, weight, np.square(rows.gain)))
                self._bounds[result] = lengths + np.abs(weight @ rows.offset + bias)
                self.attainable[result] = self.of(result)
            elif self._goes_on and source in self._bounds:
                self._bounds[result] = np.abs(weight) @ np.broadcast_to(self._bounds[source], weight.shape[1:]) + abs(
                    bias
                )
        elif self._goes_on and (bound := self._from_operands(op)) is not None:
            self._bounds.update(dict.fromkeys(op.outputs, bound))

    def _as_normalized(self, op: Any, result: Any) -> _Normalized | None:
        width = result.shape[-1] if result.rank else None
        if not isinstance(width, int):
            return None
        unit = _Normalized(np.full(width, math.sqrt(width), np.float32), np.zeros(width, np.float32))
        if self._survey.is_normalized(result):
            return unit
        kind, operands = kind_of(op), float_operands(op)
        if kind in ops_in_group("MIL_SCALE_NORMS") and "axes" in op.inputs:
            gain, offset = (
                _by_channel(op.inputs.get(name), width, unset) for name, unset in (("gamma", 1), ("beta", 0))
            )
            is_last_axis = [axis % result.rank for axis in op.axes.val] == [result.rank - 1]
            return (
                _Normalized(unit.gain * gain, offset)
                if is_last_axis and gain is not None and offset is not None
                else None
            )
        rows = next((self._normalized[v] for v in operands if v in self._normalized and v.shape[-1] == width), None)
        if rows is None or len(operands) != 2:
            return None
        other = _by_channel(operands[1] if operands[0] in self._normalized else operands[0], width)
        if other is not None and kind in ops_in_group("MIL_SCALINGS") & ops_in_group("MIL_SCALE_PRODUCTS"):
            return _Normalized(rows.gain * other, rows.offset * other)
        if other is not None and kind in ops_in_group("MIL_SUMS"):
            return _Normalized(rows.gain, np.abs(rows.offset) + np.abs(other))
        return None

    def _from_operands(self, op: Any) -> np.ndarray | None:
        kind, operands = kind_of(op), float_operands(op)
        if kind in ops_in_group("MIL_WITHIN_ONE"):
            return np.ones((), np.float32)
        if not any(variable in self._bounds for variable in operands):
            return None
        if kind in ops_in_group("MIL_WITHIN_OPERAND"):
            return self._bounds.get(operands[0])
        # An operand that no norm precedes is taken at its measured peak.
        bounds = [self._bounds[v] if v in self._bounds else np.asarray(self._peak(v), np.float32) for v in operands]
        if kind in ops_in_group("MIL_SUMS"):
            return bounds[0] + bounds[1]
        if kind in ops_in_group("MIL_SCALINGS") & ops_in_group("MIL_SCALE_PRODUCTS"):
            return bounds[0] * bounds[1]
        if kind in ops_in_group("MIL_SCALE_PRESERVING") - ops_in_group("MIL_ACCUMULATING"):
            return np.asarray(max(bound.max() for bound in bounds))
        return None

    def _peak(self, variable: Any) -> float:
        return self._survey.peaks.get(variable, 0.0) if variable.val is None else np.abs(variable.val).max(initial=0)


def _by_channel(constant: Any, width: int, unset: float = 0) -> np.ndarray | None:
    """Returns a constant as one number for each channel, or None if it varies in another way."""
    value = np.asarray(unset) if constant is None else constant.val
    if value is None or (np.size(value) != 1 and (np.size(value), np.shape(value)[-1]) != (width, width)):
        return None
    return np.broadcast_to(np.ravel(value).astype(np.float32), [width])


def _as_linear(op: Any) -> tuple[Any, np.ndarray, Any] | None:
    """Returns the input, the weight with a row for each output channel, and the bias, if the op is such a layer."""
    operands = (
        float_operands(op)
        if kind_of(op) in ops_in_group("MIL_SUMS_OVER_ROWS") & ops_in_group("MIL_SCALE_PRODUCTS")
        else []
    )
    if len(operands) < 2 or operands[1].rank != 2 or any(variable.val is None for variable in operands[1:]):
        return None
    source, weight, *bias = operands
    if "transpose_x" in op.inputs and op.transpose_x.val:
        return None
    by_column = "transpose_y" in op.inputs and not op.transpose_y.val
    values = np.asarray(weight.val, np.float32)
    return source, values.T if by_column else values, bias[0].val if bias else 0.0
