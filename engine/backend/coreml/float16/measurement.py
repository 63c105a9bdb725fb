"""Runs a MIL function before the float16 cast, and compares simulated float16 with float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from engine.backend.coreml import internals
from engine.backend.coreml.float16.survey import ScaledValues, Survey, all_ops
from engine.backend.coreml.function_runner import MilInputs, Values
from engine.errors import first_line
from engine.graph.evaluation.quantization_ties import StepRecorder
from engine.graph.inputs.probes import InputSource
from engine.numerics.comparison import CachedReruns, Comparison, is_all_nan
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.interpreter.execution import ArithmeticOf, InvalidProgram
from engine.numerics.thresholds import FIX_BELOW_DB, MASK_CONSTANT, TIE_SHARE
from engine.numerics.tolerance import ElementErrors, Tolerance

# A delegate's inputs in each call from a source.
Calls = Callable[[InputSource], list[MilInputs]]
# Random ids are no text, and no model is trained on such large inputs, so accuracy on them would mislead. It would on a
# tone too, since no signal is as pure.
_COMPARED_ON_OVERFLOW = (InputSource.OTHER_IDS, InputSource.AMPLIFIED)
_CALLS_FOR_FIGURES = 4
# A figure is given as at most this, so that it is a number. Float16 itself keeps about 74 dB.
_EXACT_DB = 99.0


class SurveyedCalls:
    """Runs calls in a survey. One that the function refuses is left out, and `notes` says so."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.notes: dict[InputSource, str] = {}

    def run(self, survey: Survey, source: InputSource) -> Iterator[tuple[MilInputs, Values]]:
        """Yields each call's inputs and results."""
        calls, errors = self._calls(source), []
        for inputs in calls:
            try:
                results = survey.run(inputs)
            except (InvalidProgram, ValueError) as error:
                errors.append(first_line(error, 160))
            else:
                yield inputs, results
        if errors:
            some = f"{len(errors)} of {len(calls)} calls with " * (len(calls) > 1)
            self.notes[source] = f"float16 was not measured on {some}{source.value}, which it refuses ({errors[0]})"


@dataclass(frozen=True)
class Miss:
    source: InputSource
    problem: str

    def __str__(self) -> str:
        return f"in float16, the results on {self.source.value} have {self.problem}"


@dataclass(frozen=True)
class _ComparedCall:
    source: InputSource
    inputs: MilInputs
    wanted: Values
    reruns: CachedReruns
    steps: StepRecorder
    # The values that float16 cannot hold, with their peaks.
    overflows: dict[Any, float]


@dataclass(frozen=True)
class OutputRoles:
    """What a delegate's outputs are to the model, by position."""

    returned: Container[int]
    # Those that are float32 or float64 in torch.
    wide: Container[int]


class Measurement:
    def __init__(self, function: Any, survey: Survey, roles: OutputRoles, output_casts: Container[Any]) -> None:
        """`output_casts` are the casts to float16 that may stay in float32."""
        self.function, self.survey, self._roles = function, survey, roles
        self.surveyed: list[tuple[InputSource, MilInputs]] = []
        self._compared: list[_ComparedCall] = []
        self._latest: dict[int, tuple[Any, Values]] = {}
        self._output_casts = output_casts
        self.always_float32 = self._never_narrowed()

    def _never_narrowed(self) -> set[Any]:
        """coremltools keeps these in float32 anyway, because they read a constant too large for float16."""
        return {op for op in all_ops(self.function) if not (internals.narrows(op) or op in self._output_casts)}

    def add(self, calls: SurveyedCalls, source: InputSource) -> None:
        """Surveys the calls, and keeps those on which float16 must be accurate."""
        for inputs, wanted in calls.run(self.survey, source):
            self.surveyed.append((source, inputs))
            overflows = self.survey.latest_overflows
            if source is not InputSource.FULL_SCALE and (overflows or source not in _COMPARED_ON_OVERFLOW):
                reruns = inputs.reruns(self.function, "fp16", unrounded=wanted.copy)
                self._compared.append(
                    _ComparedCall(source, inputs, wanted, reruns, self.survey.latest_steps, overflows)
                )

    def follow(self, scaled: ScaledValues) -> None:
        """Takes a rescaling into account. It leaves the results in float32 as they are."""
        self.survey.follow(scaled)
        self.always_float32, self._latest = self._never_narrowed(), {}
        calls = [replace(call, overflows=_beyond_float16(scaled.magnitudes(call.overflows))) for call in self._compared]
        self._compared = [call for call in calls if call.overflows or call.source not in _COMPARED_ON_OVERFLOW]

    @property
    def has_run(self) -> bool:
        return bool(self.surveyed)

    @property
    def compares_only_nans(self) -> bool:
        return bool(self._compared) and all(is_all_nan(v) for call in self._compared for v in call.wanted.values())

    def drop_overflowing_calls(self) -> None:
        self._compared = [call for call in self._compared if not call.overflows]

    def miss(self, stays_float32: Callable[[Any], bool], min_snr_db: int, tie_share: float = TIE_SHARE) -> Miss | None:
        """Runs every op that `stays_float32` rejects in float16, and returns the first failed comparison, if any."""

        tolerance = Tolerance("fp16", reference="float32")
        for call in self._compared:
            try:
                got = self._in_float16(call, stays_float32)
            except InvalidProgram as error:  # A rounded value may become an index that is out of range.
                return Miss(call.source, f"no value, since an op fails ({first_line(error, 160)})")
            comparison = Comparison(got, call.wanted, tolerance, call.reruns, min_snr_db, tie_share=tie_share)
            if comparison.missed:
                return Miss(call.source, _described(comparison))
        return None

    def decibels(self, stays_float32: Callable[[Any], bool], arithmetic: ArithmeticOf | None = None) -> list[float]:
        """The signal to noise of the worst float result, for a few of the calls from first to last."""
        calls = [call for call in self._compared if call.source not in _COMPARED_ON_OVERFLOW]
        last, found = len(calls) - 1, []
        for position in sorted({last * n // (_CALLS_FOR_FIGURES - 1) for n in range(_CALLS_FOR_FIGURES) if calls}):
            call = calls[position]
            try:
                got = self._in_float16(call, stays_float32, arithmetic)
            except InvalidProgram:
                got = {}
            pairs = [(got[n], want) for n, want in call.wanted.items() if n in got and got[n].shape == want.shape]
            errors = (ElementErrors(*pair, Tolerance("fp16")) for pair in pairs if pair[1].numel())
            figures = (each.scales.decibels(each.error) for each in errors if not each.discrete)
            found.append(min(max(min(figures, default=math.inf if got else 0), 0.0), _EXACT_DB))
        return found

    def _in_float16(
        self, call: _ComparedCall, stays_float32: Callable[[Any], bool], arithmetic: ArithmeticOf | None = None
    ) -> Values:
        def float16_ops(op: Any) -> bool:
            return not (op in self.always_float32 or stays_float32(op))

        # The figures are asked for right after the comparison, with the same ops in float16.
        key = arithmetic, frozenset(filter(float16_ops, all_ops(self.function)))
        if self._latest.get(id(call), (None,))[0] != key:
            got = call.inputs.run(self.function, None, None, float16_ops, call.steps.follow, arithmetic)
            self._latest[id(call)] = key, self._with_own_overflows(call.wanted, self._with_masks_of(call.wanted, got))
        return self._latest[id(call)][1]

    def _with_masks_of(self, wanted: Values, got: Values) -> Values:
        """Ignores differences in mask values passed to other delegates or CPU ops, since -inf masks just as well."""
        for position, variable in enumerate(self.function.outputs):
            actual, expected = got[position], wanted[position]
            is_passed_on = variable in self.survey.masked and position not in self._roles.returned
            if is_passed_on and actual.shape == expected.shape:
                got[position] = torch.where((actual <= MASK_CONSTANT) & (expected <= MASK_CONSTANT), expected, actual)
        return got

    def _with_own_overflows(self, wanted: Values, got: Values) -> Values:
        """An output that is float16 in torch overflows there too. The model may expect that, as T5 does."""
        for position in range(len(self.function.outputs)):
            actual, expected = got[position], wanted[position]
            if position not in self._roles.wide and actual.is_floating_point() and actual.shape == expected.shape:
                got[position] = torch.where(actual.isinf() & (actual == expected.half()), expected, actual)
        return got


def _beyond_float16(peaks: dict[Any, float]) -> dict[Any, float]:
    return {variable: peak for variable, peak in peaks.items() if peak > FLOAT16_MAX}


def _described(comparison: Comparison) -> str:
    if (snr_db := comparison.snr_db) >= FIX_BELOW_DB:
        return f"wrong elements, such as {comparison.problem}"
    return f"a signal to noise of {snr_db:.0f} dB" if math.isfinite(snr_db) else "infinities or NaNs"
