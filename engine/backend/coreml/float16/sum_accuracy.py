"""Measures what the Neural Engine's sums cost a delegate, and decides from that which products to scale."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from engine.backend.coreml import internals
from engine.backend.coreml.float16.measurement import Measurement
from engine.backend.coreml.float16.sum_scales import SumScale, SumScaleChooser
from engine.backend.coreml.float16.sum_survey import SumNoise, SumSurvey
from engine.backend.coreml.float16.survey import Survey
from engine.backend.coreml.function_runner import MilInputs
from engine.graph.inputs.probes import InputSource
from engine.graph.planning.records import Float16Accuracy
from engine.numerics import thresholds
from engine.numerics.interpreter.execution import InvalidProgram


class SumsFit:
    def __init__(
        self,
        measured: Measurement,
        amplified: Measurement,
        in_float16: Callable[[Any], bool],
        stays_float32: Callable[[Any], bool],
    ) -> None:
        self._measured, self._amplified, self._stays_float32 = measured, amplified, stays_float32
        self._records = {op: record for op, record in measured.survey.sums.items() if in_float16(op)}
        work = sum(record.multiply_adds for record in self._records.values())
        self.is_worth_a_switch = work >= thresholds.LEAST_NEURAL_ENGINE_WORK
        self._ordinary = measured.decibels(stays_float32) if self._records else []
        self.simulate()

    def simulate(self) -> None:
        """Runs the function as it is now with the Neural Engine's sums."""
        self._noise = SumNoise(self._records)
        self._with_sums = self._measured.decibels(self._stays_float32, self._noise) if self._records else []

    @property
    def accuracy(self) -> Float16Accuracy | None:
        if not self._ordinary:
            return None
        return Float16Accuracy(round(min(self._ordinary), 1), round(min(self._with_sums), 1))

    @property
    def fails(self) -> bool:
        """Whether only the sums make the results wrong."""
        found = self.accuracy
        return found is not None and found.neural_engine_snr_db < thresholds.MIN_SNR_DB <= found.snr_db

    @property
    def noisiest(self) -> Any:
        return max(self._records, key=self._noise.shares.__getitem__)

    def scales(
        self,
        attenuated_calls: Iterable[MilInputs],
        attainable: Mapping[Any, float],
        scaled_by_rules: Container[Any],
        keeps_weights: bool,
    ) -> list[SumScale]:
        loses = self._loses()
        noisy = self._noisy_ops(attenuated_calls) if loses else {}
        surveyed = SumScaleChooser(self._measured.survey, self._amplified.survey, attainable, keeps_weights, noisy)
        traced = SumScaleChooser(*self._traced(noisy), attainable, keeps_weights, noisy) if noisy else surveyed
        raises = loses or self.is_worth_a_switch
        found = (
            (traced if op in noisy else surveyed).scale_for(
                op, raises and internals.debug_handle(op) not in scaled_by_rules
            )
            for op in self._records
            if op.enclosing_block is self._measured.function
        )
        return [each for each in found if each]

    def _traced(self, ops: Container[Any]) -> tuple[Survey, Survey]:
        """Follows these ops' running sums term by term, since a scale may bring any of them near the limit.

        Returns the survey of the ordinary calls, and that of the largest probes.
        """
        ordinary, amplified = (self._measured.survey.repeated(SumSurvey(0, ops)) for _ in range(2))
        for source, inputs in (*self._measured.surveyed, *self._amplified.surveyed):
            (amplified if source in (InputSource.AMPLIFIED, InputSource.FULL_SCALE) else ordinary).run(inputs)
        for first, again in ((self._measured.survey, ordinary), (self._amplified.survey, amplified)):
            for op in first.sums.keys() & again.sums.keys():
                first.sums[op].peak = max(first.sums[op].peak, again.sums[op].peak)
        return ordinary, amplified

    def _loses(self) -> bool:
        floor = thresholds.SUMS_MENDED_BELOW_DB if self.is_worth_a_switch else thresholds.FIX_BELOW_DB
        pairs = zip(self._ordinary, self._with_sums, strict=True)
        losses = [before - after for before, after in pairs if after < floor]
        worst = max(self._noise.shares.values(), default=0.0)
        is_very_noisy = self.is_worth_a_switch and worst > thresholds.VERY_NOISY_SUMS
        return self.fails or is_very_noisy or sum(losses) > thresholds.SUMS_MENDED_LOSS_DB * len(losses)

    def _noisy_ops(self, attenuated_calls: Iterable[MilInputs]) -> dict[Any, float]:
        """Also those that only an attenuated input makes noisy, such as a first layer before a norm."""
        when_attenuated = SumNoise(self._records)
        for inputs in attenuated_calls:
            with contextlib.suppress(InvalidProgram, ValueError):  # A probe need not be an input that the model takes.
                inputs.run(self._measured.function, arithmetic=when_attenuated)
        noisy = {op: share for op, share in when_attenuated.shares.items() if share > thresholds.VERY_NOISY_SUMS}
        return noisy | {op: share for op, share in self._noise.shares.items() if share > thresholds.NOISY_SUMS}
