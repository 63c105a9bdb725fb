"""Runs a float32 MIL function on samples, as it is and as float16 would, before it is narrowed."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import types

from engine.coreml import internals
from engine.coreml.float16.sums import Sums
from engine.coreml.probing import Probe, Values
from engine.facts.tensors import FLOAT16_MAX

# A constant this far below zero stands for "never", as in an attention mask, and no precision is lost with it.
_MASK = -16384.0
# The share of an output's integers or bools that may differ, as they do at ties.
_FLIPS = 0.02


class Measurement:
    def __init__(self, function: Any, probes: list[Probe], mask_carriers: Container[str], sums: Sums) -> None:
        """`mask_carriers` are the ops whose result holds a mask's values if an operand does."""
        self.function, self._probes, self._mask_carriers = function, probes, mask_carriers
        self._masked: set[Any] = set()
        # For each float that is computed or given, its largest finite magnitude in any sample.
        self.peaks: dict[Any, float] = {}
        self._wanted = [probe.run(function, observe=self._observe, seen=self._note, inspector=sums) for probe in probes]
        # The ops whose sums run high.
        self.sums = sums.reached
        # coremltools leaves these in float32 by itself, for a constant that is too large.
        self.stays_wide = {op for op in function.operations if not internals.narrows(op)}

    def _observe(self, op: Any, results: Values) -> None:
        carries = f"mil.{op.op_type}" in self._mask_carriers and any(map(self._is_mask, op.get_flattened_inputs()))
        for variable, result in zip(op.outputs, results, strict=True):
            self._masked.update([variable] * carries)
            self._note(variable, result)

    def _is_mask(self, variable: Any) -> bool:
        if variable.val is None or not types.is_float(variable.dtype):
            return variable in self._masked
        return np.size(variable.val) > 0 and float(np.min(variable.val)) <= _MASK

    def _note(self, variable: Any, value: torch.Tensor) -> None:
        if value.is_floating_point() and value.numel():
            low, high = map(float, torch.aminmax(value))
            if variable.op is None and low <= -FLOAT16_MAX * 1e3:
                self._masked.add(variable)
            if not math.isfinite(high - low) or (variable in self._masked and low <= _MASK / 2):
                kept = value.isfinite() & ((value > _MASK / 2) | (variable not in self._masked))
                low, high = map(float, torch.aminmax(torch.where(kept, value, 0)))
            self.peaks[variable] = max(self.peaks.get(variable, 0.0), -low, high)

    def decibels(self, stays: Callable[[Any], bool]) -> float:
        """Signal to noise of the worst output on the worst sample, if all ops but those that stay were float16."""

        def halves(op: Any) -> bool:
            return not (op in self.stays_wide or stays(op))

        runs = zip(self._probes, self._wanted, strict=True)
        pairs = (
            pair for probe, wanted in runs for pair in zip(probe.run(self.function, halves=halves), wanted, strict=True)
        )
        return min((_decibels(got, want) for got, want in pairs), default=math.inf)


def _decibels(got: torch.Tensor, want: torch.Tensor) -> float:
    if got.shape != want.shape:
        return -math.inf
    if not want.is_floating_point():
        return math.inf if int((got != want).sum()) <= max(_FLIPS * want.numel(), 1) else 0.0
    counts = want.isfinite() & ~((want <= _MASK) & (got <= _MASK))
    got, want = torch.where(counts, got, 0), torch.where(counts, want, 0)
    noise, signal = float((got - want).double().norm()), float(want.double().norm())
    if want.dim() and want.shape[-1] > 16:
        # Logits share an offset that says nothing. But a result that is all offset has no other signal.
        signal = max(float((want - want.mean(-1, keepdim=True)).double().norm()), signal / 20)
    if not math.isfinite(noise):
        return -math.inf
    # What is nearly zero in float32 is rounding already.
    return 20 * math.log10(signal / noise) if noise and signal > 1e-5 * math.sqrt(want.numel()) else math.inf
