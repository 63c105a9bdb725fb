"""Measures what the Neural Engine's sums cost a delegate, and decides from that which products to scale."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

from engine.coreml import internals
from engine.coreml.float16.measuring import Measurement
from engine.coreml.float16.sum_scales import SumScale, SumScaleChooser
from engine.coreml.float16.sums import SumSurvey
from engine.coreml.float16.survey import Survey
from engine.interpreter.fixed_point import estimated_for
from engine.numerics import thresholds
from engine.planning.records import Float16Accuracy

# Surveys the sums anew, on the loudest probes or else on all other inputs.
SurveyOn = Callable[[SumSurvey, bool], Survey]


class SumsFit:
    def __init__(
        self,
        measured: Measurement,
        loud: Survey,
        in_float16: Callable[[Any], bool],
        stays_float32: Callable[[Any], bool],
    ) -> None:
        self._surveys, self._function = (measured.survey, loud), measured.function
        records = {op: record for op, record in measured.survey.sums.items() if in_float16(op)}
        self._ops = list(records)
        work = sum(record.multiply_adds for record in records.values())
        self.is_worth_a_switch = work >= thresholds.LEAST_NEURAL_ENGINE_WORK
        ordinary, with_sums = (
            measured.decibels(stays_float32, arithmetic) if records else []
            for arithmetic in (None, estimated_for(records))
        )
        self.accuracy = Float16Accuracy(round(min(ordinary), 1), round(min(with_sums), 1)) if ordinary else None
        floor = thresholds.SUMS_MENDED_BELOW_DB if self.is_worth_a_switch else thresholds.FIX_BELOW_DB
        losses = [before - after for before, after in zip(ordinary, with_sums, strict=True) if after < floor]
        self._loses = sum(losses) > thresholds.SUMS_MENDED_LOSS_DB * len(losses)

    @property
    def fails(self) -> bool:
        """Whether only the sums make the results wrong."""
        found = self.accuracy
        return found is not None and found.neural_engine_snr_db < thresholds.MIN_SNR_DB <= found.snr_db

    def scales(
        self, survey_on: SurveyOn, attainable: Mapping[Any, float], scaled_by_rules: Container[Any], keeps_weights: bool
    ) -> list[SumScale]:
        measured, loud = self._surveys
        if self._loses or self.fails:
            # Every running sum is followed now, since a scale may bring any of them near the limit.
            measured, loud = survey_on(SumSurvey(0, with_noise=True), False), survey_on(SumSurvey(0), True)
        chooser = SumScaleChooser(measured, loud, attainable, keeps_weights)
        raises = self._loses or self.fails or self.is_worth_a_switch
        found = (
            chooser.scale_for(op, raises and internals.debug_handle(op) not in scaled_by_rules)
            for op in self._ops
            if op.enclosing_block is self._function
        )
        return [each for each in found if each]

    def noisiest(self, survey_on: SurveyOn) -> Any:
        records = survey_on(SumSurvey(0, with_noise=True), False).sums
        return max(self._ops, key=lambda op: records[op].noise)
