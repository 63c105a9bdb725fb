"""Runs a MIL function before the float16 cast, and compares simulated float16 with float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from engine.coreml import internals
from engine.coreml.float16.survey import Survey
from engine.coreml.running import MilInputs, Values
from engine.facts.tensors import FLOAT16_MAX
from engine.interpreter.execution import InvalidProgram
from engine.numerics.comparison import CachedReruns, Comparison
from engine.numerics.probes import InputSource
from engine.numerics.steps import StepRecorder
from engine.numerics.thresholds import FIX_BELOW_DB, MASK_CONSTANT
from engine.numerics.tolerance import Tolerance

# A delegate's inputs in each call from a source.
Calls = Callable[[InputSource], list[MilInputs]]


@dataclass(frozen=True)
class Miss:
    source: InputSource
    comparison: Comparison

    def __str__(self) -> str:
        snr_db = self.comparison.snr_db
        if snr_db >= FIX_BELOW_DB:
            problem = f"wrong elements, such as {self.comparison.problem}"
        else:
            problem = f"a signal to noise of {snr_db:.0f} dB" if math.isfinite(snr_db) else "infinities or NaNs"
        return f"in float16, the results on {self.source.value} have {problem}"


@dataclass(frozen=True)
class _ComparedCall:
    source: InputSource
    inputs: MilInputs
    wanted: Values
    reruns: CachedReruns
    steps: StepRecorder
    overflows: bool


def run_each(survey: Survey, calls: Calls, source: InputSource) -> Iterator[tuple[MilInputs, Values]]:
    """Yields each call's inputs and results. A probe that the function does not accept is left out."""
    for inputs in calls(source):
        try:
            yield inputs, survey.run(inputs)
        except (InvalidProgram, ValueError):
            if source is InputSource.SAMPLES:
                raise


class Measurement:
    def __init__(self, function: Any, survey: Survey, returned: Container[str]) -> None:
        """`returned` has the names of the outputs that the model itself returns."""
        self.function, self.survey, self._returned = function, survey, returned
        self._compared: list[_ComparedCall] = []
        # coremltools keeps these in float32 anyway, because they read a constant too large for float16.
        self.always_float32 = {op for op in function.operations if not internals.narrows(op)}

    def add(self, calls: Calls, source: InputSource) -> None:
        """Surveys the calls, and keeps those on which float16 must be accurate."""
        for inputs, wanted in run_each(self.survey, calls, source):
            # Random ids are no text, and no signal is as pure as a tone, so accuracy on them would mislead.
            overflows = self.survey.latest_peak > FLOAT16_MAX
            if source is not InputSource.FULL_SCALE and (overflows or source is not InputSource.OTHER_IDS):
                reruns = inputs.reruns(self.function, "fp16", unrounded=wanted.copy)
                self._compared.append(
                    _ComparedCall(source, inputs, wanted, reruns, self.survey.latest_steps, overflows)
                )

    def drop_overflowing_calls(self) -> None:
        self._compared = [call for call in self._compared if not call.overflows]

    def miss(self, stays_float32: Callable[[Any], bool], min_snr_db: int) -> Miss | None:
        """Runs every op that `stays_float32` rejects in float16, and returns the first failed comparison, if any."""

        def float16_ops(op: Any) -> bool:
            return not (op in self.always_float32 or stays_float32(op))

        tolerance = Tolerance("fp16", reference="float32")
        for call in self._compared:
            got = call.inputs.run(self.function, float16_ops=float16_ops, inspector=call.steps.follow)
            got = self._with_masks_of(call.wanted, got)
            if (comparison := Comparison(got, call.wanted, tolerance, call.reruns, min_snr_db)).missed:
                return Miss(call.source, comparison)
        return None

    def _with_masks_of(self, wanted: Values, got: Values) -> Values:
        """Ignores differences in mask values passed to other delegates or CPU ops, since -inf masks just as well."""
        for position, variable in enumerate(self.function.outputs):
            actual, expected = got[position], wanted[position]
            if (
                variable in self.survey.masked
                and variable.name not in self._returned
                and actual.shape == expected.shape
            ):
                got[position] = torch.where((actual <= MASK_CONSTANT) & (expected <= MASK_CONSTANT), expected, actual)
        return got
