"""What is done to a delegate just before it is narrowed to float16.

First what its rules say. Then it is measured: without `fix` only to warn, and with it to rescale and, last of all, to
keep ops in float32, since each of those leaves the Neural Engine.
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
from engine.coreml.float16.searching import fewest_wide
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

# The Neural Engine's accumulator has less range than float16, so a sum counts as a value of this many times its size.
_SUM_WEIGHT = round(FLOAT16_MAX / ACCUMULATOR.limit)
_HELP = (
    "Pass fix=True (--fix) to rescale it or keep a few ops in float32, measured on samples= (--samples) or the example."
)
_HELP_AFTER_FIX = "Its inputs or its state are float16; try precision fp32."
_EVIDENCE = [Evidence("reproduced")]

Samples = list[dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Float16Overrides:
    """What the rules say of a delegate's nodes, by debug handle."""

    float32: Set[int] = frozenset()
    scales: Mapping[Any, tuple[str, float]] = field(default_factory=dict)
    # Whether other methods hold the same weights, and can share them only if none is scaled.
    shares_weights: bool = False
    # The names of the delegate's outputs that the model itself returns.
    returned: Set[str] = frozenset()


class Float16Fitter(Float16Hook):
    def __init__(
        self, book: Rulebook, choices: Float16Overrides, samples: Callable[[], Samples] | None, neural_engine: bool
    ) -> None:
        """Without `samples`, nothing is measured. Sums matter only if the delegate may use the `neural_engine`."""
        self._book, self._choices, self._samples, self._neural_engine = book, choices, samples, neural_engine
        self._wide: set[Any] = set(choices.float32)
        self._inputs: list[MilInputs] = []

    def begin(self, function: Any) -> None:
        if self._samples and not self._inputs:
            names = set(map(internals.own_name, function.inputs))
            complete = [given for given in self._samples() if given.keys() >= names]
            self._inputs = [MilInputs.of(function, given, varied=False) for given in complete]

    def prepare(self, function: Any, outcome: ConversionLog) -> Callable[[Any], bool]:
        self._function, self._outcome, self._algebra = function, outcome, ScaleAlgebra.of(self._book)
        if self._choices.scales:
            rescale(function, self._scales_by_rule(), self._algebra, self._choices.shares_weights)
        wanted = [rule for rule in (FLOAT16_RANGE, FLOAT16_ERROR) if rule not in self._book.ignore]
        fixing = [rule for rule in wanted if self._book.fixes(rule)]
        try:
            if self._inputs and wanted:
                self._fit(wanted, fixing)
            elif self._samples and fixing:
                outcome.notes.append(
                    "float16 was not measured, since there are no inputs that it runs on; pass samples"
                )
        except (NotChecked, InvalidProgram, ValueError) as error:
            outcome.notes += [f"float16 was not measured ({first_line(error, 160)})"] * bool(fixing)
        return self._stays

    def _stays(self, op: Any) -> bool:
        return internals.debug_handle(op) in self._wide

    def _scales_by_rule(self) -> dict[Any, float]:
        """A node's result is the value that bears its name or, failing that, the last that came of it."""
        found: dict[Any, Any] = {}
        for op in self._function.operations:
            handle, result = internals.debug_handle(op), op.outputs[0]
            if handle in self._choices.scales and result.val is None and result.is_tensor_or_scalar_of("fp32"):
                is_settled = handle in found and found[handle].name == self._choices.scales[handle][0]
                found[handle] = found[handle] if is_settled else result
        return {result: self._choices.scales[handle][1] for handle, result in found.items()}

    def _measure(self, fixing: list[str]) -> Measurement:
        floor = RESCALE_ABOVE / _SUM_WEIGHT if FLOAT16_RANGE in fixing else ACCUMULATOR.limit
        sums = SumTracker(self._book.group, floor if self._neural_engine else math.inf)
        carriers = self._algebra.preserving | self._book.group("MIL_MASK_CARRIERS")
        return Measurement(self._function, self._inputs, carriers, sums, self._choices.returned)

    def _narrow_sums(self, measured: Measurement) -> dict[Any, SumPeak]:
        return {op: reach for op, reach in measured.sums.items() if not (op in measured.stays_wide or self._stays(op))}

    def _fit(self, wanted: list[str], fixing: list[str]) -> None:
        measured = self._measure(fixing)
        if FLOAT16_RANGE in fixing:
            if self._rescale(measured):
                measured = self._measure(fixing)
            self._widen_what_is_too_large(measured)
        if FLOAT16_ERROR in fixing:
            mismatch = measured.mismatch(self._stays, FIX_BELOW_DB)
            if mismatch and self._widen_until_good(measured, mismatch):
                return
            mismatch = mismatch and measured.mismatch(self._stays, MIN_SNR_DB)
        else:
            mismatch = measured.mismatch(self._stays, MIN_SNR_DB)
        if mismatch:
            self._warn(measured, mismatch, wanted, _HELP_AFTER_FIX if FLOAT16_ERROR in fixing else _HELP)
        elif FLOAT16_RANGE in wanted:
            self._warn_of_sums(measured)

    def _rescale(self, measured: Measurement) -> bool:
        streams, highest = ScaleGroups(self._function, self._algebra), dict[Any, tuple[Any, float, str]]()
        # Of a stream's equal peaks the first is named, since the later ones only pass it on.
        for variable, load, what in sorted(self._too_large(measured, streams), key=lambda each: -each[1]):
            highest.setdefault(streams.of(variable), (variable, load, what))
        scales = {}
        for variable, load, what in highest.values():
            if (scale := 2.0 ** math.floor(math.log2(RESCALE_TO / load))) >= SMALLEST_SCALE:
                scales[variable], reason = scale, f"{what}, so it and its summands are held at 1/{1 / scale:g}"
                self._note(variable.op, FLOAT16_RANGE, "repair", reason, {"scale": scale}, variable.name)
        if scales:
            rescale(self._function, scales, self._algebra, self._choices.shares_weights)
        return bool(scales)

    def _too_large(self, measured: Measurement, streams: ScaleGroups) -> Iterator[tuple[Any, float, str]]:
        """The values to scale down, each with the size that it counts as, and why."""
        for variable, peak in measured.peaks.items():
            if (
                peak > RESCALE_ABOVE
                and variable.op
                and not self._stays(variable.op)
                and self._can_be_held(variable, streams)
            ):
                yield variable, peak, f"it peaks at {peak:,.0f}"
        for op, reach in self._narrow_sums(measured).items():
            result = op.outputs[0]
            # A result that is wanted at its full size gets it back from a `mul`, which has all of float16's range.
            if result.val is None and (
                measured.peaks[result] <= 2 * RESCALE_ABOVE or self._can_be_held(result, streams)
            ):
                limit = f"the Neural Engine's limit of {ACCUMULATOR.limit:,.0f}"
                where = "near" if reach.at_most < ACCUMULATOR.limit else "past"
                what = f"its running sum reaches {reach.at_most:,.0f}, {where} {limit}"
                yield result, _SUM_WEIGHT * reach.at_most, what

    def _can_be_held(self, variable: Any, streams: ScaleGroups) -> bool:
        """A scale is no use to a value that is made, or is wanted, at its full size."""
        algebra = self._algebra
        takes = algebra.products | algebra.quotients
        made = variable.op in streams.joining or f"mil.{variable.op.op_type}" in takes
        used = all(op in streams.joining or f"mil.{op.op_type}" in takes | algebra.norms for op in variable.child_ops)
        return made and used and variable.val is None and variable not in self._function.outputs

    def _widen_what_is_too_large(self, measured: Measurement) -> None:
        for variable, peak in measured.peaks.items():
            for op in [variable.op, *variable.child_ops] if peak > 2 * RESCALE_ABOVE else ():
                if op is not None and op not in measured.stays_wide and not self._stays(op):
                    reason = f"a value here peaks at {peak:,.0f}, and no scale can be carried through it"
                    self._widen(op, FLOAT16_RANGE, reason)
        for op, reach in self._narrow_sums(measured).items():
            if _SUM_WEIGHT * reach.at_most > 2 * RESCALE_ABOVE:
                self._widen(op, FLOAT16_RANGE, f"its sum peaks at {reach.at_most:,.0f}, and cannot be scaled down")

    def _widen_until_good(self, measured: Measurement, mismatch: Comparison) -> bool:
        """Says whether float32 ops can make the results right."""
        narrowed = [op for op in self._function.operations if op not in measured.stays_wide and not self._stays(op)]
        floats = [op for op in narrowed if any(v in measured.peaks for v in (*op.outputs, *op.get_flattened_inputs()))]
        by_node = {internals.debug_handle(op): op for op in floats}
        costly = {internals.debug_handle(op) for op in floats if f"mil.{op.op_type}" in self._book.group("MIL_COSTLY")}

        def holds(nodes: Set[Any]) -> bool:
            return not measured.mismatch(
                lambda op: self._stays(op) or internals.debug_handle(op) in nodes, FIX_TARGET_DB
            )

        if not holds(by_node.keys()):
            return False
        wide = fewest_wide([n for n in by_node if n in costly], [n for n in by_node if n not in costly], holds)
        for node in (node for node in by_node if node in wide):
            self._widen(by_node[node], FLOAT16_ERROR, f"in float16 the delegate's results had {_shown(mismatch)}")
        return True

    def _warn(self, measured: Measurement, mismatch: Comparison, wanted: list[str], help_text: str) -> None:
        beyond = [(v, peak) for v, peak in measured.peaks.items() if peak > FLOAT16_MAX]
        readers = [
            (op, peak) for v, peak in beyond for op in [v.op, *v.child_ops] if op and op not in measured.stays_wide
        ]
        op, peak = next(((op, peak) for op, peak in readers if not self._stays(op)), (None, 0.0))
        reason = f"in float16, the results on the sample inputs have {_shown(mismatch)}"
        if op and FLOAT16_RANGE in wanted:
            reason = f"a value here reaches {peak:,.0f}, past float16's 65,504: {reason}"
        if (rule := FLOAT16_RANGE if op else FLOAT16_ERROR) in wanted:
            self._outcome.findings.append(
                (OpLocation.of(op), Finding(rule, None, "warn", reason, help_text, _EVIDENCE))
            )

    def _warn_of_sums(self, measured: Measurement) -> None:
        for op, reach in self._narrow_sums(measured).items():
            if reach.at_most >= ACCUMULATOR.limit:
                finding = Finding(
                    FLOAT16_RANGE, None, "warn", str(reach), _HELP, [Evidence("measured", ACCUMULATOR.source)]
                )
                self._outcome.findings.append((OpLocation.of(op), finding))

    def _widen(self, op: Any, rule: str, reason: str) -> None:
        if (handle := internals.debug_handle(op)) is not None:
            self._wide.add(handle)
            self._note(op, rule, "float32", reason, {})

    def _note(
        self, op: Any, rule: str, verdict: Any, reason: str, keys: dict[str, Any], name: str | None = None
    ) -> None:
        """The draft is finished once the node is known."""
        draft = {"verdict": verdict, **keys}
        place = OpLocation(name or op.name, internals.debug_handle(op))
        self._outcome.findings.append((place, Finding(rule, None, verdict, reason, None, _EVIDENCE, draft=draft)))


def _shown(mismatch: Comparison) -> str:
    snr_db = mismatch.snr_db
    if snr_db < FIX_BELOW_DB:
        return f"a signal to noise of {snr_db:.0f} dB" if math.isfinite(snr_db) else "infinities or NaNs"
    return f"wrong elements, such as {mismatch.problem}"
