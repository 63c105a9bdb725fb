"""Prepares a delegate for the cast to float16.

The rules' overrides are applied first. Then the delegate is measured on the samples and on probes. Where float16
fails, values are rescaled, and ops are kept in float32 as a last resort, since float32 ops cannot run on the Neural
Engine.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from engine.backend.coreml import internals
from engine.backend.coreml.float16.bounds import WeightBounds
from engine.backend.coreml.float16.findings import Float16Findings
from engine.backend.coreml.float16.float32_ops import can_be_widened, widen
from engine.backend.coreml.float16.float32_search import ops_needing_float32
from engine.backend.coreml.float16.headroom import RangeEvidence, ScaleChooser
from engine.backend.coreml.float16.measurement import Measurement, Miss, OutputRoles, SurveyedCalls
from engine.backend.coreml.float16.outputs import OutputCasts
from engine.backend.coreml.float16.overrides import Float16Overrides
from engine.backend.coreml.float16.powers import PowerChains
from engine.backend.coreml.float16.remaining_headroom import RemainingHeadroom
from engine.backend.coreml.float16.scales import ScaleAlgebra, is_float, rescale, scale_inside
from engine.backend.coreml.float16.sum_accuracy import SumsFit
from engine.backend.coreml.float16.sum_survey import SumSurvey
from engine.backend.coreml.float16.survey import ScaledValues, Survey, all_ops, kind_of, values_in_float16
from engine.backend.coreml.function_runner import MilInputs
from engine.backend.coreml.passes.guards import ConversionLog, Float16Hook
from engine.errors import first_line
from engine.graph.inputs.probes import InputSource
from engine.graph.op_groups import ops_in_group
from engine.graph.planning.records import ANE_SUMS, FLOAT16_ERROR, FLOAT16_RANGE
from engine.language.rules.chips import ACCUMULATOR
from engine.language.rules.rulebook import Rulebook
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.interpreter.execution import NotChecked
from engine.numerics.thresholds import (
    FIX_BELOW_DB,
    LEAST_HEADROOM,
    MIN_SNR_DB,
    PROMISED_HEADROOM,
)

# The inputs that any model is measured on, the cheapest first.
_MEASURED_ON = (InputSource.SAMPLES, InputSource.STAND_IN, InputSource.OTHER_IDS, InputSource.LARGEST)

Samples = list[dict[str, torch.Tensor]]


class _NeedsWidening(Exception):
    """A repair is due in a function that has float16 ops of its own."""


class Float16Fitter(Float16Hook):
    def __init__(
        self,
        rulebook: Rulebook,
        overrides: Float16Overrides,
        samples: Callable[[InputSource], Samples] | None,
        neural_engine: bool,
        outputs: Sequence[str],
    ) -> None:
        """Without `samples`, nothing is measured. Sums are measured only if `neural_engine` is allowed.

        `outputs` names the delegate's outputs in order. MIL renames one that a no-op makes, such as a clone.
        """
        returned, wide = (
            {position for position, name in enumerate(outputs) if name in names}
            for names in (overrides.returned, overrides.float32_outputs)
        )
        self._roles = OutputRoles(returned, wide)
        self._rulebook, self._overrides, self._samples = rulebook, overrides, samples
        self._neural_engine = neural_engine
        self._float32_nodes: set[Any] = set(overrides.float32)
        self._inputs: dict[str, Any] | None = None
        self._repairs_range, self._repairs_error = (
            rule not in rulebook.ignore for rule in (FLOAT16_RANGE, FLOAT16_ERROR)
        )

    def begin(self, function: Any) -> None:
        self._inputs = self._inputs or dict(function.inputs)

    def prepare(self, function: Any, log: ConversionLog) -> Callable[[Any], bool]:
        self._function, self._findings, self._algebra = function, Float16Findings(log), ScaleAlgebra.bundled()
        self._runs = SurveyedCalls(self._calls)
        # A model that comes in float16 is widened only once something must change in it, and is else left as it is.
        casts = ops_in_group("MIL_CASTS")
        narrow = [op for op in function.operations if can_be_widened(op) and kind_of(op) not in casts]
        self._is_narrow, self._outputs = bool(narrow), OutputCasts(function, self._roles.wide)
        if not {*self._overrides.float32, *self._overrides.scales}.isdisjoint(map(internals.debug_handle, narrow)):
            self._widen()
        self._apply_scales_of_rules()
        try:
            if not (self._repairs_range or self._repairs_error):
                log.notes.append(f"float16 was not measured, since {FLOAT16_RANGE} and {FLOAT16_ERROR} are ignored")
            elif self._samples:
                log.notes += self._fit_widening_if_needed()
        except NotChecked as error:
            log.notes.append(f"float16 was not measured ({first_line(error, 160)})")
        self._outputs.settle(self._stays_float32)
        return self._stays_float32

    def _widen(self) -> None:
        self._outputs.settle(lambda op: False)
        widen(self._function)
        self._is_narrow, self._outputs = False, OutputCasts(self._function, self._roles.wide)

    def _require_widened(self) -> None:
        if self._is_narrow:
            raise _NeedsWidening

    def _fit_widening_if_needed(self) -> list[str]:
        """Returns a note for everything that could not be measured."""
        try:
            self._fit()
        except _NeedsWidening:
            self._widen()
            self._fit()
        notes, peaks = list(self._runs.notes.values()), self._measured.survey.peaks
        if not self._measured.has_run:
            return [*notes[:1], "float16 was not measured, since there are no inputs that it runs on; pass samples"]
        if self._measured.compares_only_nans:
            notes.append("float16's accuracy was not measured, since every result is NaN in float32 too; pass samples")
        for op in all_ops(self._function):
            for block in op.blocks:
                computed = [v for each in block.operations for v in each.outputs if v.val is None and is_float(v)]
                if computed and peaks.keys().isdisjoint(computed):
                    notes.append(f"float16 was not measured in a part of {op.name} that no input reaches; pass samples")
        return notes

    def _calls(self, source: InputSource) -> list[MilInputs]:
        inputs = self._inputs or {}
        names, calls = set(map(internals.delegate_input_name, inputs)), self._samples(source) if self._samples else []
        complete = (given for given in calls if given.keys() >= names)
        return [replace(MilInputs.of(inputs, given, varied=False), draws=True) for given in complete]

    def _stays_float32(self, op: Any) -> bool:
        return internals.debug_handle(op) in self._float32_nodes

    def _in_float16(self, op: Any) -> bool:
        return op is not None and op not in self._measured.always_float32 and not self._stays_float32(op)

    def _apply_scales_of_rules(self) -> None:
        rules = self._overrides.scaled_results(self._function)
        touched, _ = self._rescale({result: each.scale for result, each in rules.items()})
        for op, cause in touched.items():
            if internals.debug_handle(op) not in self._overrides.scales:
                self._findings.touched_by_scale(op, cause, rules[cause].scale, rules[cause].rule)

    def _rescale(self, scales: Mapping[Any, float]) -> tuple[dict[Any, Any], ScaledValues]:
        if not scales:
            return {}, ScaledValues({})
        return rescale(self._function, scales, self._algebra, self._overrides.shares_weights)

    def _fit(self) -> None:
        self._survey_of = functools.cache(self._survey)
        self._measure((*_MEASURED_ON, *self._guard_powers()))
        if not self._measured.has_run:
            return
        if self._repairs_range:
            self._scale_values()
            self._keep_large_values_float32()
            self._keep_amplified_values_float32()
        else:
            self._leave_range_alone()
        miss = self._measured.miss(self._stays_float32, FIX_BELOW_DB if self._repairs_error else MIN_SNR_DB)
        if miss and not self._repairs_error:
            self._findings.ignored(FLOAT16_ERROR, str(miss))
        elif miss and not self._keep_float32_until_accurate(miss):
            self._warn()
        self._fit_sums()
        left = RemainingHeadroom(self._measured, self._amplified, self._in_float16, self._stays_float32)
        self._findings.headroom(left.values, left.sums, left.of_inputs(self._example_peaks))

    def _fit_sums(self) -> None:
        fit = SumsFit(self._measured, self._amplified, self._in_float16, self._stays_float32)
        attenuated = (
            inputs for source in (InputSource.ATTENUATED, InputSource.SILENT) for inputs in self._calls(source)
        )
        chosen = fit.scales(attenuated, self._bounds.attainable, self._overrides.scales, self._overrides.shares_weights)
        if chosen and ANE_SUMS in self._rulebook.ignore:
            self._findings.ignored(ANE_SUMS, chosen[0].reason)
        elif chosen:
            self._require_widened()
            for each in chosen:
                self._findings.sum_scale(each)
            self._follow(scale_inside(self._function, [each.inner for each in chosen], self._algebra))
            fit.simulate()
        if (accuracy := fit.accuracy) and fit.is_worth_a_switch:
            self._findings.accuracy(accuracy)
            if ANE_SUMS not in self._rulebook.ignore and fit.fails:
                self._findings.warn_of_sums(fit.noisiest, accuracy)

    def _survey(self, source: InputSource) -> Survey:
        survey = Survey(self._function, with_levels=source is InputSource.ATTENUATED)
        list(self._runs.run(survey, source))
        return survey

    def _measure(self, sources: tuple[InputSource, ...]) -> None:
        scales, roles = self._repairs_range, self._roles
        survey = Survey(self._function, self._sum_survey(ACCUMULATOR.limit / PROMISED_HEADROOM), scales)
        self._measured = Measurement(self._function, survey, roles, self._outputs.ops)
        for source in sources:
            self._measured.add(self._runs, source)
            if source is InputSource.STAND_IN:
                # The amplified probe is made from these calls, so it tells how much each of these peaks grows.
                self._example_peaks = dict(survey.peaks)
        self._bounds = WeightBounds(self._function, survey, beyond_first_layer=scales)
        amplified = Survey(self._function, self._sum_survey(ACCUMULATOR.limit))
        self._amplified = Measurement(self._function, amplified, roles, self._outputs.ops)
        self._amplified.add(self._runs, InputSource.AMPLIFIED)

    def _sum_survey(self, floor: float) -> SumSurvey | None:
        return SumSurvey(floor) if self._neural_engine else None

    def _guard_powers(self) -> tuple[InputSource, ...]:
        """Returns the further probes that a log of a power needs. Its ops stay in float32."""
        chains = PowerChains(self._function)
        levels = (InputSource.ATTENUATED, InputSource.AMPLIFIED, InputSource.FULL_SCALE)
        if not (chains.candidates and (ops := chains.beyond_float16(*map(self._survey_of, levels)))):
            return ()
        if not self._repairs_range:
            return (InputSource.ATTENUATED,)
        for op in ops:
            reason = "a log reads this power of the input, which spans more than float16 from quiet to full scale"
            self._keep_float32(op, FLOAT16_RANGE, reason)
        return InputSource.ATTENUATED, InputSource.FULL_SCALE

    def _scale_values(self) -> None:
        attenuated = functools.partial(self._survey_of, InputSource.ATTENUATED)
        evidence = RangeEvidence(self._measured.survey, self._bounds, self._amplified.survey, attenuated)
        chosen = ScaleChooser(self._function, self._algebra, evidence, self._stays_float32).scales()
        for each in chosen:
            self._require_widened()
            self._findings.scale(each)
        scales = {each.variable: each.scale for each in chosen}
        touched, scaled = self._rescale(scales)
        for op, cause in touched.items():
            self._findings.touched_by_scale(op, cause, scales[cause])
        if chosen:
            self._follow(scaled)
            self._bounds = WeightBounds(self._function, self._measured.survey, beyond_first_layer=True)

    def _follow(self, scaled: ScaledValues) -> None:
        self._measured.follow(scaled)
        self._amplified.follow(scaled)
        self._example_peaks = scaled.magnitudes(self._example_peaks)

    def _float16_values(self, magnitudes: Mapping[Any, float]) -> Iterator[tuple[Any, float]]:
        return values_in_float16(magnitudes, self._in_float16)

    def _keep_large_values_float32(self) -> None:
        for op, peak in self._float16_values(self._measured.survey.peaks):
            if LEAST_HEADROOM * peak > FLOAT16_MAX:
                self._keep_float32(
                    op, FLOAT16_RANGE, f"a value here peaks at {peak:,.0f}, and it cannot be scaled down"
                )
        for op, bound in self._float16_values(self._bounds.attainable):
            if bound > FLOAT16_MAX:
                reason = f"the weights let a value here reach {bound:,.0f}, and it cannot be scaled down"
                self._keep_float32(op, FLOAT16_RANGE, reason)

    def _keep_amplified_values_float32(self) -> None:
        """An overflow may do no harm, as in 1 / (1 + exp(x)), so the results decide."""
        overflows = [each for each in self._float16_values(self._amplified.survey.peaks) if each[1] > FLOAT16_MAX]
        where = f"on {InputSource.AMPLIFIED.value}, and it cannot be scaled down"
        if overflows and self._amplified.miss(self._stays_float32, MIN_SNR_DB):
            for op, peak in overflows:
                self._keep_float32(op, FLOAT16_RANGE, f"a value here reaches {peak:.3g} {where}")

    def _keep_float32_until_accurate(self, miss: Miss) -> bool:
        """Keeps as few ops in float32 as give accurate results. Returns False if even all of them would not."""
        self._require_widened()
        needed = ops_needing_float32(self._function, self._measured, self._in_float16, self._stays_float32)
        for op in needed or ():
            self._keep_float32(op, FLOAT16_ERROR, str(miss))
        return needed is not None

    def _first_overflow(self, magnitudes: Mapping[Any, float]) -> tuple[Any, float] | None:
        return next((each for each in self._float16_values(magnitudes) if each[1] > FLOAT16_MAX), None)

    def _leave_range_alone(self) -> None:
        """Says what overflows, and keeps the search for float32 ops from repairing it after all."""
        overflow = self._first_overflow(self._measured.survey.peaks)
        if overflow and (miss := self._measured.miss(self._stays_float32, MIN_SNR_DB)):
            self._findings.ignored(FLOAT16_RANGE, f"a value reaches {overflow[1]:,.0f}, and {miss}")
            self._measured.drop_overflowing_calls()
        elif allowed := self._first_overflow(self._bounds.attainable):
            self._findings.ignored(FLOAT16_RANGE, f"the weights let a value after a norm reach {allowed[1]:,.0f}")

    def _warn(self) -> None:
        if miss := self._measured.miss(self._stays_float32, MIN_SNR_DB):
            self._findings.warn_of_miss(miss, self._first_overflow(self._measured.survey.peaks))

    def _keep_float32(self, op: Any, rule: str, reason: str) -> None:
        if (handle := internals.debug_handle(op)) is not None and handle not in self._float32_nodes:
            self._require_widened()
            self._float32_nodes.add(handle)
            self._findings.float32(op, rule, reason)
