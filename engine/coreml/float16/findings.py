"""Words what the float16 fit measured and did, as findings in a conversion's log."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from engine.coreml import internals
from engine.coreml.float16.headroom import ChosenScale
from engine.coreml.float16.measuring import Miss
from engine.coreml.float16.sums import SumPeak
from engine.coreml.passes.guards import ConversionLog, OpLocation
from engine.facts.tensors import FLOAT16_MAX
from engine.planning.records import FLOAT16_ERROR, FLOAT16_RANGE, Evidence, Finding, Float16Room
from engine.rules.chips import ACCUMULATOR

_HELP = "Pass fix=True (--fix) to rescale it or keep a few ops in float32."
_HELP_AFTER_FIX = "Its inputs or its state are float16; try precision fp32."
_EVIDENCE = [Evidence("reproduced")]


class Float16Findings:
    """A choice comes with a partial draft rule, which is completed once its node is known."""

    def __init__(self, log: ConversionLog) -> None:
        self._log = log

    def scale(self, chosen: ChosenScale) -> None:
        reason = f"{chosen.reason}, so it and its summands are scaled by {_written(chosen.scale)}"
        draft = {"verdict": "repair", "scale": chosen.scale}
        place = OpLocation(chosen.variable.name, internals.debug_handle(chosen.variable.op))
        self._log.findings.append((place, Finding(FLOAT16_RANGE, None, "repair", reason, None, _EVIDENCE, draft=draft)))

    def touched_by_scale(self, op: Any, scale: float, rule: str = FLOAT16_RANGE) -> None:
        reason = f"it makes or reads a value that is scaled by {_written(scale)}, to keep it in float16's range"
        if internals.debug_handle(op) is not None:
            self._add(op, Finding(rule, None, "repair", reason, None, _EVIDENCE, for_float16="rescaled"))

    def float32(self, op: Any, rule: str, reason: str) -> None:
        self._add(op, Finding(rule, None, "float32", reason, None, _EVIDENCE, draft={"verdict": "float32"}))

    def warn_of_miss(self, miss: Miss, overflow: tuple[Any, float] | None, despite_fix: bool) -> None:
        """`overflow` is the first op with a value beyond float16's range, and that value's peak."""
        op, peak = overflow or (None, 0.0)
        reason = f"a value here reaches {peak:,.0f}, past float16's 65,504: {miss}" if op else str(miss)
        help_text = _HELP_AFTER_FIX if despite_fix else _HELP
        self._add(op, Finding(FLOAT16_RANGE if op else FLOAT16_ERROR, None, "warn", reason, help_text, _EVIDENCE))

    def warn_of_sums(self, sums: Mapping[Any, SumPeak]) -> None:
        for op, total in sums.items():
            if total.at_most >= ACCUMULATOR.limit:
                evidence = [Evidence("measured", ACCUMULATOR.source)]
                self._add(op, Finding(FLOAT16_RANGE, None, "warn", str(total), _HELP, evidence))

    def warn_of_weights(self, op: Any, bound: float) -> None:
        reason = f"its weights and the norm before it let a value here reach {bound:,.0f}, past float16's 65,504"
        self._add(op, Finding(FLOAT16_RANGE, None, "warn", reason, _HELP))

    def room(self, values: Iterable[tuple[Any, float]], sums: Mapping[Any, SumPeak]) -> None:
        """Records the value or the running sum that is nearest to its limit."""
        peaks = [(op, peak, FLOAT16_MAX) for op, peak in values if peak]
        peaks += [(op, total.at_most, ACCUMULATOR.limit) for op, total in sums.items()]
        if peaks:
            op, peak, limit = min(peaks, key=lambda each: each[2] / each[1])
            times, peak = (float(f"{number:.4g}") for number in (limit / peak, peak))
            self._log.room = OpLocation.of(op), Float16Room(times, peak, limit)

    def _add(self, op: Any, finding: Finding) -> None:
        self._log.findings.append((OpLocation.of(op), finding))


def _written(scale: float) -> str:
    return f"1/{1 / scale:g}" if scale < 1 else f"{scale:g}"
