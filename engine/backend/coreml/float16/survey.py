"""Records how large and how small the values of a MIL function are, when it runs in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import types

from engine.backend.coreml.float16.sum_survey import SumSurvey
from engine.backend.coreml.function_runner import MilInputs, Values
from engine.graph.evaluation.quantization_ties import StepRecorder
from engine.graph.op_groups import ops_in_group
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import MASK_CONSTANT

# A value's level is the peak of the row at this quantile. A few nearly empty rows say nothing about the signal.
_SMALL_ROWS = 0.1
# A row counts as normalized if its root mean square is this near to 1.
_NORMALIZED_WITHIN = 0.005


def kind_of(op: Any) -> str:
    """Returns the op's name as the groups in rule files spell it."""
    return f"mil.{op.op_type}"


def all_ops(block: Any) -> Iterator[Any]:
    """Yields the block's ops, and those of its branches and loops."""
    for op in block.operations:
        yield op
        for nested in op.blocks:
            yield from all_ops(nested)


@dataclass(frozen=True)
class ScaledValues:
    """What a rescaling did: each changed or new value, with the old value and the power of two that give it."""

    origins: Mapping[Any, tuple[Any, float]]

    def magnitudes(self, before: Mapping[Any, float]) -> dict[Any, float]:
        changed = {v: before[origin] * scale for v, (origin, scale) in self.origins.items() if origin in before}
        return {**before, **changed}


class Survey:
    def __init__(self, function: Any, sums: SumSurvey | None = None, with_levels: bool = False) -> None:
        self._function, self._with_levels = function, with_levels
        self._mask_carriers = ops_in_group("MIL_SCALE_PRESERVING") | ops_in_group("MIL_MASK_CARRIERS")
        self._logs, self._scalings = ops_in_group("MIL_LOGS"), ops_in_group("MIL_SCALINGS")
        self._arithmetic, self.sums = sums, sums.records if sums else {}
        # Over all runs, for each float input and result: its largest finite magnitude, and its lowest level.
        self.peaks: dict[Any, float] = {}
        self.levels: dict[Any, float] = {}
        # For the operand of each log, its smallest positive element.
        self.smallest: dict[Any, float] = {}
        # The values that hold a mask's huge negative number, which is no peak.
        self.masked: set[Any] = set()
        self._constant_masks: dict[Any, bool] = {}
        self._is_normalized: dict[Any, bool] = {}
        # Of the latest run: the peaks that float16 cannot hold, and the codes of the quantized activations.
        self._quantizers = ops_in_group("MIL_ACTIVATION_QUANTIZERS")
        self.latest_overflows: dict[Any, float] = {}
        self.latest_steps = StepRecorder(self._quantizers)

    def run(self, sample: MilInputs) -> Values:
        self.latest_overflows = {}
        for variable, value in sample.by_variable(self._function).items():
            self._record(variable, value)
        self.latest_steps = StepRecorder(self._quantizers)
        return sample.run(
            self._function, observe=self._observe, inspector=self.latest_steps, arithmetic=self._arithmetic
        )

    def repeated(self, sums: SumSurvey) -> Survey:
        """Returns an empty survey of the same function."""
        return Survey(self._function, sums)

    def follow(self, scaled: ScaledValues) -> None:
        """A power of two scales every magnitude exactly, so the function need not run again."""
        self.peaks, self.levels = scaled.magnitudes(self.peaks), scaled.magnitudes(self.levels)
        origins = scaled.origins.items()
        self.masked |= {variable for variable, (origin, _) in origins if origin in self.masked}
        self._is_normalized |= {v: scale == 1 and self.is_normalized(origin) for v, (origin, scale) in origins}
        for op, record in self.sums.items():
            _, scale = scaled.origins.get(op.outputs[0], (None, 1.0))
            record.peak, record.averaged_peak = record.peak * scale, record.averaged_peak * scale

    def is_normalized(self, variable: Any) -> bool:
        """Whether every row had a root mean square of 1. That finds a norm however the model spells it."""
        return self._is_normalized.get(variable, False)

    def _observe(self, op: Any, results: list[torch.Tensor]) -> None:
        carries = kind_of(op) in self._mask_carriers and any(map(self._is_mask, op.get_flattened_inputs()))
        for variable, result in zip(op.outputs, results, strict=True):
            self.masked.update([variable] * carries)
            self._record(variable, result)
            if kind_of(op) in self._scalings and self._is_normalized.get(variable, variable in self.peaks):
                self._is_normalized[variable] = _has_unit_rows(result, self.peaks[variable])

    def _is_mask(self, variable: Any) -> bool:
        if variable.val is None or not types.is_float(variable.dtype):
            return variable in self.masked
        # A weight is not searched for a mask's value each time that it is read.
        if variable not in self._constant_masks:
            self._constant_masks[variable] = np.size(variable.val) > 0 and float(np.min(variable.val)) <= MASK_CONSTANT
        return self._constant_masks[variable]

    def _record(self, variable: Any, value: torch.Tensor) -> None:
        if not (value.is_floating_point() and value.numel()):
            return
        low, high = map(float, torch.aminmax(value))
        if variable.op is None and low <= -FLOAT16_MAX * 1e3:
            self.masked.add(variable)
        if not math.isfinite(high - low) or (variable in self.masked and low <= MASK_CONSTANT / 2):
            kept = value.isfinite() & ((value > MASK_CONSTANT / 2) | (variable not in self.masked))
            value = torch.where(kept, value, 0)
            low, high = map(float, torch.aminmax(value))
        self.peaks[variable] = max(self.peaks.get(variable, 0.0), -low, high)
        if max(-low, high) > FLOAT16_MAX:
            self.latest_overflows[variable] = max(-low, high)
        if self._with_levels and (low or high):
            rows = value.abs().amax(-1).flatten()
            level = float((rows := rows[rows > 0]).kthvalue(1 + int(_SMALL_ROWS * len(rows))).values)
            self.levels[variable] = min(self.levels.get(variable, math.inf), level)
            if high > 0 and any(kind_of(op) in self._logs for op in variable.child_ops):
                self.smallest[variable] = min(self.smallest.get(variable, math.inf), float(value[value > 0].min()))


def _has_unit_rows(value: torch.Tensor, peak: float) -> bool:
    if not value.dim() or not value.numel() or not 1 < peak <= 1.01 * math.sqrt(value.shape[-1]):
        return False
    roots = value.norm(dim=-1) / math.sqrt(value.shape[-1])
    return bool((((roots - 1).abs() < _NORMALIZED_WITHIN) | (roots == 0)).all())


def values_in_float16(
    magnitudes: Mapping[Any, float], in_float16: Callable[[Any], bool]
) -> Iterator[tuple[Any, float]]:
    """Yields each op that makes or reads one of these values in float16, with the value's magnitude."""
    for variable, magnitude in magnitudes.items():
        yield from ((op, magnitude) for op in (variable.op, *variable.child_ops) if in_float16(op))
