"""Chooses the scale of each group of values, so that they stay clear of both ends of float16's range."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from engine.backend.coreml.float16.bounds import WeightBounds
from engine.backend.coreml.float16.scales import ScaleAlgebra, ScaleGroups, float_operands
from engine.backend.coreml.float16.survey import Survey, kind_of
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import (
    COMFORTABLE_LEVEL,
    LEAST_HEADROOM,
    LEVEL_ABOVE_EPSILON,
    LOWEST_LEVEL,
    MOST_HEADROOM,
    PROMISED_HEADROOM,
    SMALLEST_SCALE,
    WIDE_HEADROOM,
)


@dataclass(frozen=True)
class RangeEvidence:
    # The runs on the samples, and on the probes that a model can get as they are.
    measured: Survey
    bounds: WeightBounds
    # The runs on amplified and on attenuated inputs. The second are made only if they are asked for.
    amplified: Survey
    attenuated: Callable[[], Survey]


@dataclass(frozen=True)
class ChosenScale:
    # The value that decided the scale of its group.
    variable: Any
    scale: float
    reason: str


@dataclass(frozen=True)
class _Magnitude:
    """What is known of how large one value gets."""

    variable: Any
    peak: float
    when_amplified: float
    attainable: float
    bound: float


class ScaleChooser:
    def __init__(
        self, function: Any, algebra: ScaleAlgebra, evidence: RangeEvidence, stays_float32: Callable[[Any], bool]
    ) -> None:
        self._function, self._algebra, self._evidence, self._stays_float32 = function, algebra, evidence, stays_float32
        self._groups = ScaleGroups(function, algebra)
        self._members: dict[Any, list[Any]] = defaultdict(list)
        for variable in evidence.measured.peaks:
            self._members[self._groups.of(variable)].append(variable)

    def scales(self) -> list[ChosenScale]:
        by_group: dict[Any, list[_Magnitude]] = defaultdict(list)
        for magnitude in self._magnitudes():
            by_group[self._groups.of(magnitude.variable)].append(magnitude)
        chosen = (self._choose(self._members[group], magnitudes) for group, magnitudes in by_group.items())
        return [each for each in chosen if each]

    def _choose(self, members: list[Any], magnitudes: list[_Magnitude]) -> ChosenScale | None:
        # The first of equal peaks is named, since the later ones only pass it on.
        top = max(magnitudes, key=lambda each: each.peak)
        attainable, bound = max(each.attainable for each in magnitudes), max(each.bound for each in magnitudes)
        credible, is_free = MOST_HEADROOM * top.peak, self._is_absorbed(members)
        least = _scale_for(max(LEAST_HEADROOM * top.peak, LEAST_HEADROOM * attainable))
        promised = _scale_for(
            max(PROMISED_HEADROOM * top.peak, min(max(m.when_amplified for m in magnitudes), credible))
        )
        wide = _scale_for(max(WIDE_HEADROOM * top.peak * is_free, min(bound, credible)))
        level = self._level(members, self._evidence.measured)
        if min(least, promised, wide) >= 1:
            return self._raised(top, level, min(least, promised, wide)) if is_free else None
        scale = min(least, max(promised, _scale_keeping(level, LOWEST_LEVEL)), 1.0)
        if wide < scale:
            lowest = min(level, self._level(members, self._evidence.attenuated()))
            has_epsilon = any(kind_of(op) in self._algebra.norms for v in members for op in self._readers(v))
            for_epsilon = _scale_keeping(level, LEVEL_ABOVE_EPSILON) if has_epsilon else 0
            scale = min(scale, max(wide, _scale_keeping(lowest, COMFORTABLE_LEVEL), for_epsilon))
        if scale >= 1 or least < SMALLEST_SCALE:
            return None
        scale, allowed = max(scale, SMALLEST_SCALE), max(attainable, min(bound, credible))
        weights = ", and the weights allow values past float16's range" * (allowed > FLOAT16_MAX >= top.peak)
        return ChosenScale(top.variable, scale, f"it peaks at {top.peak:,.0f}{weights}")

    def _raised(self, top: _Magnitude, level: float, highest: float) -> ChosenScale | None:
        """Scales up a group that is near underflow, to the middle of float16's range."""
        scale = min(highest, _scale_keeping(level, 1.0), 1 / SMALLEST_SCALE)
        if not 0 < level < LOWEST_LEVEL or scale <= 1:
            return None
        return ChosenScale(top.variable, scale, f"its rows peak as low as {level:.2g}, near float16's smallest numbers")

    def _magnitudes(self) -> Iterator[_Magnitude]:
        """Yields what a scale could bring down."""
        measured, bounds, amplified = self._evidence.measured, self._evidence.bounds, self._evidence.amplified
        for variable, peak in measured.peaks.items():
            if peak and variable.op and not self._stays_float32(variable.op) and self._can_be_scaled(variable):
                limits = bounds.attainable.get(variable, 0.0), bounds.of(variable)
                yield _Magnitude(variable, peak, amplified.peaks.get(variable, 0.0), *limits)

    def _can_be_scaled(self, variable: Any) -> bool:
        """Whether the value's producer and all its consumers can work with it scaled. If not, no scale helps."""
        algebra, joining = self._algebra, self._groups.joining
        takes = algebra.products | algebra.quotients
        made = variable.op in joining or kind_of(variable.op) in takes | algebra.preserving
        used = all(op in joining or kind_of(op) in takes | algebra.norms for op in variable.child_ops)
        return made and used and variable.val is None and variable not in self._function.outputs

    def _readers(self, variable: Any) -> list[Any]:
        """Returns the ops through which the value leaves its group."""
        return [
            op
            for op in variable.child_ops
            if op not in self._groups.joining and op.outputs[0] in self._evidence.measured.peaks
        ]

    def _is_absorbed(self, members: list[Any]) -> bool:
        """Whether only norms read the group, so that any scale gives the same results with no further op."""

        def absorbs(op: Any) -> bool:
            is_divisor = kind_of(op) in self._algebra.quotients and float_operands(op)[-1] in members
            return is_divisor or kind_of(op) in self._algebra.norms

        readers = [op for variable in members for op in self._readers(variable)]
        return bool(readers) and all(map(absorbs, readers)) and not any(v in self._function.outputs for v in members)

    def _level(self, members: list[Any], survey: Survey) -> float:
        """Returns the lowest level at which the group is read. A small summand of a large value loses nothing."""
        read = [variable for variable in members if self._readers(variable) or variable in self._function.outputs]
        return min((survey.levels.get(variable, math.inf) for variable in read), default=math.inf)


def _scale_for(magnitude: float) -> float:
    """Returns the largest power of two that brings the magnitude into float16's range."""
    return 2.0 ** math.floor(math.log2(FLOAT16_MAX / min(magnitude, 1e300))) if magnitude else math.inf


def _scale_keeping(level: float, floor: float) -> float:
    """Returns the smallest power of two that keeps the level at or above the floor."""
    return 2.0 ** math.ceil(math.log2(floor / level)) if math.isfinite(level) else 0.0
