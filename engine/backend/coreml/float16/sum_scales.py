"""Chooses a scale for the sums inside each product, between the two ends of the Neural Engine's accumulator.

One operand is multiplied by a power of two, and the result is divided by it. In ordinary float16 that changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.backend.coreml.float16.scales import InnerScale, factors_of, folds_into, is_stored
from engine.backend.coreml.float16.sum_survey import SumRecord
from engine.backend.coreml.float16.survey import Survey
from engine.language.rules.chips import ACCUMULATOR
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import (
    AMPLE_HEADROOM,
    CLEAN_SUMS,
    LEAST_HEADROOM,
    MOST_HEADROOM,
    PROMISED_HEADROOM,
    RAISED_HEADROOM,
    SMALLEST_SCALE,
)

# An average is scaled until its largest value, at an equal weight, gives a product of this size.
_AVERAGED_PRODUCT = 0.25
_LEAST_SCALE_OF_AVERAGE = 8


@dataclass(frozen=True)
class SumScale:
    inner: InnerScale
    reason: str


@dataclass(frozen=True)
class SumScaleChooser:
    # The runs on the samples and the probes, and on amplified inputs.
    measured: Survey
    amplified: Survey
    # The magnitudes that the weights let a value reach.
    attainable: Mapping[Any, float]
    keeps_weights: bool
    # The ops to scale up for their noise, with its share of their results.
    noisy: Mapping[Any, float]

    def scale_for(self, op: Any, raises: bool) -> SumScale | None:
        """Without `raises`, a scale only brings a sum down."""
        record = self.measured.sums[op]
        if not record.peak or op.outputs[0].val is not None:
            return None
        return self._lowered(op, record) or (self._raised(op, record) if raises else None)

    def _lowered(self, op: Any, record: SumRecord) -> SumScale | None:
        # The sum needs no more headroom than its result has in float16.
        headroom = min(PROMISED_HEADROOM, FLOAT16_MAX / max(self.measured.peaks.get(op.outputs[0], 0.0), 1.0))
        needed = max(
            max(headroom, LEAST_HEADROOM) * record.peak, min(self._reach(op, record), MOST_HEADROOM * record.peak)
        )
        if needed < ACCUMULATOR.limit:
            return None
        scale = max(_power_below(ACCUMULATOR.limit / needed * 0.999), SMALLEST_SCALE)
        factors = factors_of(op)
        folding = [n for n, factor in factors.items() if folds_into(factor, scale, self.keeps_weights)]
        position = (folding or sorted(factors, key=lambda n: is_stored(factors[n])))[0]
        how = "past" if record.peak >= ACCUMULATOR.limit else "too near"
        reason = f"its running sum reaches {record.peak:,.0f}, {how} the Neural Engine's {ACCUMULATOR.limit:,.0f}"
        return SumScale(InnerScale(op, position, scale), reason)

    def _raised(self, op: Any, record: SumRecord) -> SumScale | None:
        noise, peak = self.noisy.get(op, 0.0), record.peak
        # Other inputs may be much smaller here, so a sum also takes the headroom that it can spare.
        wanted = noise and max(noise / CLEAN_SUMS, ACCUMULATOR.limit / (2 * AMPLE_HEADROOM * peak))
        reason = f"the Neural Engine would round its small products by {noise:.2%} of the result"
        if record.averaged_peak:
            # Other inputs may spread the weights evenly, or put them all on the largest value.
            for_average, peak = _AVERAGED_PRODUCT * record.averaged_terms / record.averaged_peak, record.averaged_peak
            if for_average >= max(noise / CLEAN_SUMS, _LEAST_SCALE_OF_AVERAGE):
                wanted = max(wanted, for_average)
                reason = f"it averages {record.averaged_terms:,} values, with products too small for the Neural Engine"
        if wanted <= 1:
            return None
        most = ACCUMULATOR.limit / max(RAISED_HEADROOM * peak, LEAST_HEADROOM * self._reach(op, record))
        scale = min(2 * _power_below(wanted), _power_below(most), 1 / SMALLEST_SCALE)
        factors = factors_of(op)
        taken = {n: self._largest_taken(factor, scale) for n, factor in factors.items()}
        # A weight takes a scale for free, and a small tensor cheaply.
        position = max(factors, key=lambda n: (taken[n], is_stored(factors[n]), -_elements(factors[n])))
        return SumScale(InnerScale(op, position, taken[position]), reason) if taken[position] > 1 else None

    def _reach(self, op: Any, record: SumRecord) -> float:
        """How large the sum gets on amplified inputs, or on those that the weights favour most."""
        when_amplified = self.amplified.sums.get(op, record).peak
        return max(when_amplified, self.attainable.get(op.outputs[0], 0.0), record.peak)

    def _largest_taken(self, factor: Any, scale: float) -> float:
        """As much of the scale as leaves the operand its own headroom."""
        if is_stored(factor):
            return scale if folds_into(factor, scale, self.keeps_weights) else 1.0
        peak = self.measured.peaks.get(factor, 0.0)
        reach = max(self.amplified.peaks.get(factor, 0.0), self.attainable.get(factor, 0.0))
        needed = max(RAISED_HEADROOM * peak, LEAST_HEADROOM * reach)
        return min(scale, _power_below(FLOAT16_MAX / needed)) if needed else 1.0


def _power_below(number: float) -> float:
    return 2.0 ** math.floor(math.log2(number))


def _elements(variable: Any) -> int:
    return math.prod(size if isinstance(size, int) else 64 for size in variable.shape)
