"""Runs a float32 MIL function on samples, as it is and as float16 would, before it is narrowed."""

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
        """mask_carriers: the ops whose result holds a mask's values if an operand does.
        returned: the names of the outputs that the model itself returns.
        """
        self.function, self._samples, self._mask_carriers, self._returned = function, samples, mask_carriers, returned
        self._masked: set[Any] = set()
        # For each float that is computed or given, its largest finite magnitude in any sample.
        self.peaks: dict[Any, float] = {}
        self._wanted = [self._run_in_float32(sample, sums) for sample in samples]
        self._reruns = [
            sample.reruns(function, "fp16", unrounded=wanted.copy)
            for sample, wanted in zip(samples, self._wanted, strict=True)
        ]
        # The ops whose sums run high.
        self.sums = sums.reached
        # coremltools leaves these in float32 by itself, for a constant that is too large.
        self.stays_wide = {op for op in function.operations if not internals.narrows(op)}

    def _run_in_float32(self, sample: MilInputs, sums: SumTracker) -> Values:
        for variable, value in sample.by_variable(self.function).items():
            self._note(variable, value)
        return sample.run(self.function, observe=self._observe, inspector=sums)

    def _observe(self, op: Any, results: list[torch.Tensor]) -> None:
        carries = f"mil.{op.op_type}" in self._mask_carriers and any(map(self._is_mask, op.get_flattened_inputs()))
        for variable, result in zip(op.outputs, results, strict=True):
            self._masked.update([variable] * carries)
            self._note(variable, result)

    def _is_mask(self, variable: Any) -> bool:
        if variable.val is None or not types.is_float(variable.dtype):
            return variable in self._masked
        return np.size(variable.val) > 0 and float(np.min(variable.val)) <= MASK_CONSTANT

    def _note(self, variable: Any, value: torch.Tensor) -> None:
        if value.is_floating_point() and value.numel():
            low, high = map(float, torch.aminmax(value))
            if variable.op is None and low <= -FLOAT16_MAX * 1e3:
                self._masked.add(variable)
            if not math.isfinite(high - low) or (variable in self._masked and low <= MASK_CONSTANT / 2):
                kept = value.isfinite() & ((value > MASK_CONSTANT / 2) | (variable not in self._masked))
                low, high = map(float, torch.aminmax(torch.where(kept, value, 0)))
            self.peaks[variable] = max(self.peaks.get(variable, 0.0), -low, high)

    def mismatch(self, stays: Callable[[Any], bool], min_snr_db: int) -> Comparison | None:
        """The first sample that would be wrong if all ops but those that stay were float16."""

        def halves(op: Any) -> bool:
            return not (op in self.stays_wide or stays(op))

        for sample, wanted, reruns in zip(self._samples, self._wanted, self._reruns, strict=True):
            got = self._with_masks_of(wanted, sample.run(self.function, halves=halves))
            comparison = Comparison(got, wanted, Tolerance("fp16", reference="float32"), reruns, min_snr_db)
            if comparison.missed:
                return comparison
        return None

    def _with_masks_of(self, wanted: Values, got: Values) -> Values:
        """A mask that goes on to other ops masks as well at -inf as at its own value."""
        for position, variable in enumerate(self.function.outputs):
            own, right = got[position], wanted[position]
            if variable in self._masked and variable.name not in self._returned and own.shape == right.shape:
                got[position] = torch.where((own <= MASK_CONSTANT) & (right <= MASK_CONSTANT), right, own)
        return got
