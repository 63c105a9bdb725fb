"""How far a fitted delegate's values, sums and inputs may still grow before something overflows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from engine.backend.coreml.float16.measurement import Measurement
from engine.backend.coreml.float16.survey import values_in_float16
from engine.language.rules.chips import ACCUMULATOR
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import MIN_SNR_DB, PROMISED_HEADROOM


class RemainingHeadroom:
    def __init__(
        self,
        measured: Measurement,
        amplified: Measurement,
        in_float16: Callable[[Any], bool],
        stays_float32: Callable[[Any], bool],
    ) -> None:
        self._measured, self._amplified = measured, amplified
        self._in_float16, self._stays_float32 = in_float16, stays_float32
        # The peak of each float16 value with an op that has it, and the peak of each float16 op's running sum.
        self.values, self.sums = list(values_in_float16(measured.survey.peaks, in_float16)), self._sums(measured)

    def of_inputs(self, example_peaks: Mapping[Any, float]) -> float | None:
        """Returns how many times larger the float inputs may become, if the delegate ran on the amplified probe.

        `example_peaks` are those of the calls that the amplified probe was made from.
        """
        if not self._amplified.has_run:
            return None
        peaks, amplified = self._measured.survey.peaks, self._amplified.survey.peaks
        overflows = any(peak > FLOAT16_MAX for _, peak in values_in_float16(amplified, self._in_float16))
        is_harmless = overflows and not self._amplified.miss(self._stays_float32, MIN_SNR_DB)

        def growth(variable: Any) -> float:
            return amplified.get(variable, 0.0) / (example_peaks.get(variable) or math.inf)

        # A value that is larger on another probe than on the example is taken to grow there by the same factor.
        times = {
            variable: _input_headroom(peak, max(amplified.get(variable, 0.0), peak * growth(variable)), FLOAT16_MAX)
            for variable, peak in peaks.items()
            if not (is_harmless and amplified.get(variable, 0.0) > FLOAT16_MAX)
        }
        found = [each for _, each in values_in_float16(times, self._in_float16)]
        amplified_sums = self._sums(self._amplified)
        for op, peak in self.sums.items():
            when_amplified = max(amplified_sums.get(op, 0.0), peak * growth(op.outputs[0]))
            found.append(_input_headroom(peak, when_amplified, ACCUMULATOR.limit))
        return min(found, default=PROMISED_HEADROOM)

    def _sums(self, measured: Measurement) -> dict[Any, float]:
        return {op: record.peak for op, record in measured.survey.sums.items() if self._in_float16(op)}


def _input_headroom(peak: float, when_amplified: float, limit: float) -> float:
    """Returns how many times larger the inputs may become, up to the probe's gain, before a value is at its limit.

    Between the two runs the value is taken to grow along a straight line. A power or an exponential stays below that.
    """
    if peak > limit:
        return limit / peak
    return (
        1 + (PROMISED_HEADROOM - 1) * (limit - peak) / (when_amplified - peak)
        if when_amplified > limit
        else PROMISED_HEADROOM
    )
