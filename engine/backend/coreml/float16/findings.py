"""Words what the float16 fit measured and did, as findings in a conversion's log."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from engine.backend.coreml import internals
from engine.backend.coreml.float16.headroom import ChosenScale
from engine.backend.coreml.float16.measurement import Miss
from engine.backend.coreml.float16.sum_scales import SumScale
from engine.backend.coreml.passes.guards import ConversionLog, OpLocation
from engine.graph.planning.records import (
    ANE_SUMS,
    FLOAT16_ERROR,
    FLOAT16_RANGE,
    Evidence,
    Finding,
    Float16Accuracy,
    Float16Headroom,
)
from engine.language.rules.chips import ACCUMULATOR
from engine.numerics.dtypes import FLOAT16_MAX

_HELP = (
    "No choice of float32 ops helps, since its inputs or its state are float16. Keep its buffers outside Core ML "
    "with take_over_mutable_buffer=False, or try precision fp32."
)
_SUMS_HELP = "Keep this op in float32 with a `float32` rule, or use the compute units cpu_and_gpu."
_EVIDENCE = [Evidence("reproduced")]
_SIMULATED = [Evidence("measured", ACCUMULATOR.source)]


class Float16Findings:
    """A choice comes with a partial draft rule, which is completed once its node is known."""

    def __init__(self, log: ConversionLog) -> None:
        self._log = log

    def scale(self, chosen: ChosenScale) -> None:
        reason = f"{chosen.reason}, so it and its summands are scaled by {_written(chosen.scale)}"
        draft = {"verdict": "repair", "scale": chosen.scale}
        finding = Finding(FLOAT16_RANGE, None, "repair", reason, None, _EVIDENCE, draft=draft, scale=chosen.scale)
        self._log.findings.append((_maker_of(chosen.variable), finding))

    def touched_by_scale(self, op: Any, cause: Any, scale: float, rule: str = FLOAT16_RANGE) -> None:
        """`cause` is the value that the scale was chosen for."""
        reason = f"it makes or reads a value that is scaled by {_written(scale)}, to keep it in float16's range"
        if internals.debug_handle(op) is not None:
            self._log.causes[cause.name] = _maker_of(cause)
            finding = Finding(rule, None, "repair", reason, None, _EVIDENCE, cause=cause.name, scale=scale)
            self._add(op, replace(finding, for_float16="rescaled"))

    def sum_scale(self, chosen: SumScale) -> None:
        scale = chosen.inner.scale
        reason = f"{chosen.reason}, so an operand is scaled by {_written(scale)} and the result scaled back"
        # A rule's `scale` also brings a sum down. It could not bring one up without the values that it is added to.
        draft = {"verdict": "repair", "scale": scale} if scale < 1 else None
        finding = Finding(ANE_SUMS, None, "repair", reason, None, _SIMULATED, draft=draft, scale=scale)
        self._add(chosen.inner.op, finding)

    def warn_of_sums(self, op: Any, accuracy: Float16Accuracy) -> None:
        reason = (
            f"with the Neural Engine's simulated sums the results fall from {accuracy.snr_db:.0f} dB to "
            f"{accuracy.neural_engine_snr_db:.0f}, and no one scale fits this op's largest and smallest products"
        )
        self._add(op, Finding(ANE_SUMS, None, "warn", reason, _SUMS_HELP, _SIMULATED))

    def accuracy(self, accuracy: Float16Accuracy) -> None:
        self._log.accuracy = accuracy

    def float32(self, op: Any, rule: str, reason: str) -> None:
        self._add(op, Finding(rule, None, "float32", reason, None, _EVIDENCE, draft={"verdict": "float32"}))

    def warn_of_miss(self, miss: Miss, overflow: tuple[Any, float] | None) -> None:
        """`overflow` is the first op with a value beyond float16's range, and that value's peak."""
        op, peak = overflow or (None, 0.0)
        reason = f"a value here reaches {peak:,.0f}, past float16's 65,504: {miss}" if op else str(miss)
        self._add(op, Finding(FLOAT16_RANGE if op else FLOAT16_ERROR, None, "warn", reason, _HELP, _EVIDENCE))

    def ignored(self, rule: str, problem: str) -> None:
        """A note and no warning, since the user has asked for this."""
        self._log.notes.append(f"{rule} is ignored, so this is not repaired: {problem}")

    def headroom(
        self, values: Iterable[tuple[Any, float]], sums: Mapping[Any, float], input_times: float | None
    ) -> None:
        """Records the value or the running sum that is nearest to its limit, and how far the inputs may grow."""
        peaks = [(op, peak, FLOAT16_MAX) for op, peak in values if peak]
        peaks += [(op, peak, ACCUMULATOR.limit) for op, peak in sums.items() if peak]
        if peaks:
            op, peak, limit = min(peaks, key=lambda each: each[2] / each[1])
            times, peak = (float(f"{number:.4g}") for number in (limit / peak, peak))
            input_times = input_times and math.floor(100 * input_times) / 100
            self._log.headroom = OpLocation.of(op), Float16Headroom(times, peak, limit, input_times=input_times)

    def _add(self, op: Any, finding: Finding) -> None:
        self._log.findings.append((OpLocation.of(op), finding))


def _maker_of(variable: Any) -> OpLocation:
    return OpLocation(variable.name, internals.debug_handle(variable.op))


def _written(scale: float) -> str:
    return f"1/{1 / scale:g}" if scale < 1 else f"{scale:g}"
