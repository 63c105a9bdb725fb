"""Prepares a delegate for the cast to float16.

The rules' overrides are applied first. Then the delegate is measured on samples. Without `fix`, problems only give
warnings. With it, large values are rescaled, and ops are kept in float32 as a last resort, since float32 ops cannot run
on the Neural Engine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from engine.coreml import internals
from engine.coreml.float16.measuring import Measurement
from engine.coreml.float16.scaling import ScaleAlgebra, ScaleGroups, rescale
from engine.coreml.float16.searching import minimal_float32_set
from engine.coreml.float16.sums import SumPeak, SumTracker
from engine.coreml.passes.guards import ConversionLog, Float16Hook, OpLocation
from engine.coreml.running import MilInputs
from engine.errors import first_line
from engine.facts.tensors import FLOAT16_MAX
from engine.interpreter.execution import InvalidProgram, NotChecked
from engine.numerics.comparison import Comparison
from engine.numerics.thresholds import (
    FIX_BELOW_DB,
    FIX_TARGET_DB,
    MIN_SNR_DB,
    RESCALE_ABOVE,
    RESCALE_TO,
    SMALLEST_SCALE,
)
from engine.planning.records import FLOAT16_ERROR, FLOAT16_RANGE, Evidence, Finding
from engine.rules.chips import ACCUMULATOR
from engine.rules.rulebook import Rulebook

# The Neural Engine's accumulator has less range than float16, so a sum is multiplied by this before range checks.
_SUM_WEIGHT = round(FLOAT16_MAX / ACCUMULATOR.limit)
_HELP = (
    "Pass fix=True (--fix) to rescale it or keep a few ops in float32, measured on samples= (--samples) or the example."
)
_HELP_AFTER_FIX = "Its inputs or its state are float16; try precision fp32."
_EVIDENCE = [Evidence("reproduced")]

Samples = list[dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Float16Overrides:
    """The float16 settings that rules give a delegate's nodes, by debug handle."""

    float32: Set[int] = frozenset()
    scales: Mapping[Any, tuple[str, float]] = field(default_factory=dict)
    # Whether other methods use the same weights. They can be shared only if none is scaled.
    shares_weights: bool = False
    # The names of the delegate's outputs that the model itself returns.
    returned: Set[str] = frozenset()


class Float16Fitter(Float16Hook):
    def __init__(
        self,
        rulebook: Rulebook,
        overrides: Float16Overrides,
        samples: Callable[[], Samples] | None,
        neural_engine: bool,
    ) -> None:
        """Without `samples`, nothing is measured. Sums are checked only if `neural_engine` is allowed."""
        self._rulebook, self._overrides, self._samples, self._neural_engine = (
            rulebook,
            overrides,
            samples,
            neural_engine,
        )
        self._float32_nodes: set[Any] = set(overrides.float32)
        self._inputs: list[MilInputs] = []

    def begin(self, function: Any) -> None:
        if self._samples and not self._inputs:
            names = set(map(internals.delegate_input_name, function.inputs))
            complete = [given for given in self._samples() if given.keys() >= names]
            self._inputs = [MilInputs.of(function, given, varied=False) for given in complete]

    def prepare(self, function: Any, log: ConversionLog) -> Callable[[Any], bool]:
        self._function, self._log, self._algebra = function, log, ScaleAlgebra.of(self._rulebook)
        if self._overrides.scales:
            rescale(function, self._scales_by_rule(), self._algebra, self._overrides.shares_weights)
        wanted = [rule for rule in (FLOAT16_RANGE, FLOAT16_ERROR) if rule not in self._rulebook.ignore]
        fixing = [rule for rule in wanted if self._rulebook.fixes(rule)]
        try:
            if self._inputs and wanted:
                self._fit(wanted, fixing)
            elif self._samples and fixing:
                log.notes.append("float16 was not measured, since there are no inputs that it runs on; pass samples")
        except (NotChecked, InvalidProgram, ValueError) as error:
            log.notes += [f"float16 was not measured ({first_line(error, 160)})"] * bool(fixing)
        return self._stays_float32

    def _stays_float32(self, op: Any) -> bool:
        return internals.debug_handle(op) in self._float32_nodes

    def _scales_by_rule(self) -> dict[Any, float]:
        """Maps each scaled node to its MIL result: the value with its name, or else the last one built for it."""
        found: dict[Any, Any] = {}
        for op in self._function.operations:
            handle, result = internals.debug_handle(op), op.outputs[0]
            if handle in self._overrides.scales and result.val is None and result.is_tensor_or_scalar_of("fp32"):
                is_settled = handle in found and found[handle].name == self._overrides.scales[handle][0]
                found[handle] = found[handle] if is_settled else result
        return {result: self._overrides.scales[handle][1] for handle, result in found.items()}

    def _measure(self, fixing: list[str]) -> Measurement:
        floor = RESCALE_ABOVE / _SUM_WEIGHT if FLOAT16_RANGE in fixing else ACCUMULATOR.limit
        sums = SumTracker(self._rulebook.group, floor if self._neural_engine else math.inf)
        carriers = self._algebra.preserving | self._rulebook.group("MIL_MASK_CARRIERS")
        return Measurement(self._function, self._inputs, carriers, sums, self._overrides.returned)

    def _float16_sums(self, measured: Measurement) -> dict[Any, SumPeak]:
        return {
            op: sum_peak
            for op, sum_peak in measured.sums.items()
            if not (op in measured.always_float32 or self._stays_float32(op))
        }

    def _fit(self, wanted: list[str], fixing: list[str]) -> None:
        measured = self._measure(fixing)
        if FLOAT16_RANGE in fixing:
            if self._rescale(measured):
                measured = self._measure(fixing)
            self._keep_large_values_float32(measured)
        if FLOAT16_ERROR in fixing:
            mismatch = measured.mismatch(self._stays_float32, FIX_BELOW_DB)
            if mismatch and self._keep_float32_until_accurate(measured, mismatch):
                return
            mismatch = mismatch and measured.mismatch(self._stays_float32, MIN_SNR_DB)
        else:
            mismatch = measured.mismatch(self._stays_float32, MIN_SNR_DB)
        if mismatch:
            self._warn(measured, mismatch, wanted, _HELP_AFTER_FIX if FLOAT16_ERROR in fixing else _HELP)
        elif FLOAT16_RANGE in wanted:
            self._warn_of_sums(measured)

    def _rescale(self, measured: Measurement) -> bool:
        groups, highest = ScaleGroups(self._function, self._algebra), dict[Any, tuple[Any, float, str]]()
        # Report the first of a group's equal peaks, since the later ones only propagate it.
        for variable, magnitude, what in sorted(self._too_large(measured, groups), key=lambda each: -each[1]):
            highest.setdefault(groups.of(variable), (variable, magnitude, what))
        scales = {}
        for variable, magnitude, what in highest.values():
            if (scale := 2.0 ** math.floor(math.log2(RESCALE_TO / magnitude))) >= SMALLEST_SCALE:
                scales[variable], reason = scale, f"{what}, so it and its summands are scaled by 1/{1 / scale:g}"
                self._record(variable.op, FLOAT16_RANGE, "repair", reason, {"scale": scale}, variable.name)
        if scales:
            rescale(self._function, scales, self._algebra, self._overrides.shares_weights)
        return bool(scales)

    def _too_large(self, measured: Measurement, groups: ScaleGroups) -> Iterator[tuple[Any, float, str]]:
        """Yields the values to scale down, each with its effective magnitude and the reason."""
        for variable, peak in measured.peaks.items():
            if (
                peak > RESCALE_ABOVE
                and variable.op
                and not self._stays_float32(variable.op)
                and self._can_be_scaled(variable, groups)
            ):
                yield variable, peak, f"it peaks at {peak:,.0f}"
        for op, sum_peak in self._float16_sums(measured).items():
            result = op.outputs[0]
            # If the result is needed unscaled, a `mul` restores it, and that has float16's full range.
            if result.val is None and (
                measured.peaks[result] <= 2 * RESCALE_ABOVE or self._can_be_scaled(result, groups)
            ):
                limit = f"the Neural Engine's limit of {ACCUMULATOR.limit:,.0f}"
                where = "near" if sum_peak.at_most < ACCUMULATOR.limit else "past"
                what = f"its running sum reaches {sum_peak.at_most:,.0f}, {where} {limit}"
                yield result, _SUM_WEIGHT * sum_peak.at_most, what

    def _can_be_scaled(self, variable: Any, groups: ScaleGroups) -> bool:
        """Whether the value's producer and all its consumers can work with it scaled.

        Otherwise scaling does not help.
        """
        algebra = self._algebra
        takes = algebra.products | algebra.quotients
        made = variable.op in groups.joining or f"mil.{variable.op.op_type}" in takes
        used = all(op in groups.joining or f"mil.{op.op_type}" in takes | algebra.norms for op in variable.child_ops)
        return made and used and variable.val is None and variable not in self._function.outputs

    def _keep_large_values_float32(self, measured: Measurement) -> None:
        for variable, peak in measured.peaks.items():
            for op in [variable.op, *variable.child_ops] if peak > 2 * RESCALE_ABOVE else ():
                if op is not None and op not in measured.always_float32 and not self._stays_float32(op):
                    reason = f"a value here peaks at {peak:,.0f}, and it cannot be scaled down"
                    self._keep_float32(op, FLOAT16_RANGE, reason)
        for op, sum_peak in self._float16_sums(measured).items():
            if _SUM_WEIGHT * sum_peak.at_most > 2 * RESCALE_ABOVE:
                self._keep_float32(
                    op, FLOAT16_RANGE, f"its sum peaks at {sum_peak.at_most:,.0f}, and cannot be scaled down"
                )

    def _keep_float32_until_accurate(self, measured: Measurement, mismatch: Comparison) -> bool:
        """Keeps as few ops in float32 as give accurate results. Returns False if even all of them would not."""
        narrowed = [
            op for op in self._function.operations if op not in measured.always_float32 and not self._stays_float32(op)
        ]
        floats = [op for op in narrowed if any(v in measured.peaks for v in (*op.outputs, *op.get_flattened_inputs()))]
        by_node = {internals.debug_handle(op): op for op in floats}
        costly = {
            internals.debug_handle(op) for op in floats if f"mil.{op.op_type}" in self._rulebook.group("MIL_COSTLY")
        }

        def is_accurate(nodes: Set[Any]) -> bool:
            return not measured.mismatch(
                lambda op: self._stays_float32(op) or internals.debug_handle(op) in nodes, FIX_TARGET_DB
            )

        if not is_accurate(by_node.keys()):
            return False
        float32_nodes = minimal_float32_set(
            [n for n in by_node if n in costly], [n for n in by_node if n not in costly], is_accurate
        )
        for node in (node for node in by_node if node in float32_nodes):
            self._keep_float32(
                by_node[node], FLOAT16_ERROR, f"in float16 the delegate's results had {_describe_mismatch(mismatch)}"
            )
        return True

    def _warn(self, measured: Measurement, mismatch: Comparison, wanted: list[str], help_text: str) -> None:
        beyond = [(v, peak) for v, peak in measured.peaks.items() if peak > FLOAT16_MAX]
        readers = [
            (op, peak) for v, peak in beyond for op in [v.op, *v.child_ops] if op and op not in measured.always_float32
        ]
        op, peak = next(((op, peak) for op, peak in readers if not self._stays_float32(op)), (None, 0.0))
        reason = f"in float16, the results on the sample inputs have {_describe_mismatch(mismatch)}"
        if op and FLOAT16_RANGE in wanted:
            reason = f"a value here reaches {peak:,.0f}, past float16's 65,504: {reason}"
        if (rule := FLOAT16_RANGE if op else FLOAT16_ERROR) in wanted:
            self._log.findings.append((OpLocation.of(op), Finding(rule, None, "warn", reason, help_text, _EVIDENCE)))

    def _warn_of_sums(self, measured: Measurement) -> None:
        for op, sum_peak in self._float16_sums(measured).items():
            if sum_peak.at_most >= ACCUMULATOR.limit:
                finding = Finding(
                    FLOAT16_RANGE, None, "warn", str(sum_peak), _HELP, [Evidence("measured", ACCUMULATOR.source)]
                )
                self._log.findings.append((OpLocation.of(op), finding))

    def _keep_float32(self, op: Any, rule: str, reason: str) -> None:
        if (handle := internals.debug_handle(op)) is not None:
            self._float32_nodes.add(handle)
            self._record(op, rule, "float32", reason, {})

    def _record(
        self, op: Any, rule: str, verdict: Any, reason: str, keys: dict[str, Any], name: str | None = None
    ) -> None:
        """Records a finding with a partial draft rule, which is completed once the node is known."""
        draft = {"verdict": verdict, **keys}
        place = OpLocation(name or op.name, internals.debug_handle(op))
        self._log.findings.append((place, Finding(rule, None, verdict, reason, None, _EVIDENCE, draft=draft)))


def _describe_mismatch(mismatch: Comparison) -> str:
    snr_db = mismatch.snr_db
    if snr_db < FIX_BELOW_DB:
        return f"a signal to noise of {snr_db:.0f} dB" if math.isfinite(snr_db) else "infinities or NaNs"
    return f"wrong elements, such as {mismatch.problem}"
