"""Runs a MIL function on samples before the float16 cast, both in float32 and in simulated float16."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import types

from engine.coreml import internals
from engine.coreml.float16.sums import SumTracker
from engine.coreml.running import MilInputs, Values
from engine.facts.tensors import FLOAT16_MAX
from engine.numerics.comparison import Comparison
from engine.numerics.thresholds import MASK_CONSTANT
from engine.numerics.tolerance import Tolerance


class Measurement:
    def __init__(
        self,
        function: Any,
        samples: list[MilInputs],
        mask_carriers: Container[str],
        sums: SumTracker,
        returned: Container[str],
    ) -> None:
        """mask_carriers: the ops that propagate a mask's values from an operand to their result.
        returned: the names of the outputs that the model itself returns.
        """
        self.function, self._samples, self._mask_carriers, self._returned = function, samples, mask_carriers, returned
        self._masked: set[Any] = set()
        # The largest finite magnitude of each float input and result, over all samples.
        self.peaks: dict[Any, float] = {}
        self._wanted = [self._run_in_float32(sample, sums) for sample in samples]
        self._reruns = [
            sample.reruns(function, "fp16", unrounded=wanted.copy)
            for sample, wanted in zip(samples, self._wanted, strict=True)
        ]
        # The ops whose running sums get large.
        self.sums = sums.reached
        # coremltools keeps these in float32 anyway, because they read a constant too large for float16.
        self.always_float32 = {op for op in function.operations if not internals.narrows(op)}

    def _run_in_float32(self, sample: MilInputs, sums: SumTracker) -> Values:
        for variable, value in sample.by_variable(self.function).items():
            self._record_peak(variable, value)
        return sample.run(self.function, observe=self._observe, inspector=sums)

    def _observe(self, op: Any, results: list[torch.Tensor]) -> None:
        carries = f"mil.{op.op_type}" in self._mask_carriers and any(map(self._is_mask, op.get_flattened_inputs()))
        for variable, result in zip(op.outputs, results, strict=True):
            self._masked.update([variable] * carries)
            self._record_peak(variable, result)

    def _is_mask(self, variable: Any) -> bool:
        if variable.val is None or not types.is_float(variable.dtype):
            return variable in self._masked
        return np.size(variable.val) > 0 and float(np.min(variable.val)) <= MASK_CONSTANT

    def _record_peak(self, variable: Any, value: torch.Tensor) -> None:
        if value.is_floating_point() and value.numel():
            low, high = map(float, torch.aminmax(value))
            if variable.op is None and low <= -FLOAT16_MAX * 1e3:
                self._masked.add(variable)
            if not math.isfinite(high - low) or (variable in self._masked and low <= MASK_CONSTANT / 2):
                kept = value.isfinite() & ((value > MASK_CONSTANT / 2) | (variable not in self._masked))
                low, high = map(float, torch.aminmax(torch.where(kept, value, 0)))
            self.peaks[variable] = max(self.peaks.get(variable, 0.0), -low, high)

    def mismatch(self, stays_float32: Callable[[Any], bool], min_snr_db: int) -> Comparison | None:
        """Runs every op that `stays_float32` rejects in float16, and returns the first failed comparison, if any."""

        def float16_ops(op: Any) -> bool:
            return not (op in self.always_float32 or stays_float32(op))

        for sample, wanted, reruns in zip(self._samples, self._wanted, self._reruns, strict=True):
            got = self._with_masks_of(wanted, sample.run(self.function, float16_ops=float16_ops))
            comparison = Comparison(got, wanted, Tolerance("fp16", reference="float32"), reruns, min_snr_db)
            if comparison.missed:
                return comparison
        return None

    def _with_masks_of(self, wanted: Values, got: Values) -> Values:
        """Ignores differences in mask values passed to other delegates or CPU ops, since -inf masks just as well."""
        for position, variable in enumerate(self.function.outputs):
            actual, expected = got[position], wanted[position]
            if variable in self._masked and variable.name not in self._returned and actual.shape == expected.shape:
                got[position] = torch.where((actual <= MASK_CONSTANT) & (expected <= MASK_CONSTANT), expected, actual)
        return got
