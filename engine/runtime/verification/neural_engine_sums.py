"""Repeats `verify`'s calls with the Neural Engine's sums, in the ops that are predicted there."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any

import torch

from engine.graph.evaluation.quantization_ties import StepRecorder
from engine.language.rules.chips import ACCUMULATOR
from engine.numerics import thresholds
from engine.numerics.comparison import ErrorBound
from engine.numerics.interpreter.execution import InvalidProgram
from engine.numerics.interpreter.fixed_point import estimated_for, running_peak
from engine.numerics.interpreter.products import Product
from engine.numerics.statistics import are_few
from engine.numerics.tolerance import ElementErrors, Tolerance, plain_difference
from engine.reports.neural_engine.op_support import products_on_neural_engine
from engine.runtime.execution.delegates import DelegateCall, EdgeFault, SavedDelegate
from engine.runtime.execution.runner import Runner
from engine.runtime.verification.calls.schedule import MethodCall
from engine.runtime.verification.diagnosis.float16 import blame_op
from engine.runtime.verification.reruns import Values, keyed_values, run_lowered
from engine.runtime.verification.result import Culprit, SumWarning

_WITH_SUMS = "with the Neural Engine's simulated sums"


@dataclasses.dataclass(frozen=True)
class SumsVerdict:
    """One result of a call with the sums."""

    # None unless it is a finite number.
    snr_db: float | None
    problem: str = ""
    # Whether the sums cost so much that it is worth telling, even if the result passes.
    is_loss: bool = False


class SimulatedSums:
    """A second copy of the program, with its own state."""

    def __init__(self, runner: Runner, delegates: Iterable[SavedDelegate], tolerance: Tolerance) -> None:
        self.ops = products_on_neural_engine([delegate.saved for delegate in delegates])
        self._runner = runner.with_arithmetic(estimated_for(self.ops)) if self.ops else runner
        self._tolerance = tolerance
        # The latest call's values, and why it has none if it failed.
        self.values: Values = {}
        self._failure = ""

    def run(self, program: Any, call: MethodCall, ordinary: StepRecorder) -> None:
        """At a tie it takes the side that the `ordinary` run took, as eager does."""
        if not self.ops:
            return
        self._runner.inspect(ordinary.follow)
        try:
            results = run_lowered(self._runner, call.method, call.inputs)
            self.values, self._failure = keyed_values(self._runner, program, call, *results), ""
        except (InvalidProgram, EdgeFault, RuntimeError, IndexError, ValueError) as error:
            self.values, self._failure = {}, str(error)  # A changed value may be an index that is out of range.

    def judge(self, got: Any, ordinary: Any, want: Any, min_snr_db: float | None) -> SumsVerdict:
        """`got` is the result with the sums, and `ordinary` the one in ordinary float16, which has passed."""
        if self._failure:
            return SumsVerdict(None, f"{_WITH_SUMS}, the call fails: {self._failure}", True)
        if decided := plain_difference(got, want, "eager"):
            return SumsVerdict(None) if decided.passed else SumsVerdict(None, f"{_WITH_SUMS}, {decided.problem}", True)
        errors, before = (ElementErrors(each, want, self._tolerance) for each in (got, ordinary))
        if errors.discrete:
            return _judge_integers(errors, before)
        worst = errors.within(errors.asked if self._tolerance.explicit else errors.negligible)
        found, had = ErrorBound(errors).snr_db, ErrorBound(before).snr_db
        is_loss = found < min(had - thresholds.SUMS_LOSS_DB, thresholds.SUMS_NOTICED_DB)
        if self._tolerance.explicit:
            fails = not worst.passed
        elif min_snr_db is not None and had >= min_snr_db:
            fails = found < min_snr_db
        else:
            # Eager is no reference for precision here, as in a 16-bit model or after a tie, so the ordinary run is.
            drift = ErrorBound(ElementErrors(got, ordinary, self._tolerance)).snr_db
            fails = is_loss = is_loss and drift < thresholds.MIN_SNR_DB and (had > 0 or found == -math.inf)
        return SumsVerdict(worst.snr_db, f"{_WITH_SUMS}, {worst.problem}" * fails, is_loss or fails)

    def blame(self, label: str) -> tuple[Culprit, SumWarning] | None:
        """The op whose sums change the results of the latest call most."""
        calls = [(call, self._products_of(call)) for call in self._runner.delegate_calls]
        if not (changes := [(_Replay(call), ops) for call, ops in calls if ops]):
            return None
        replay, ops = max(changes, key=lambda each: each[0].change(each[1])) if len(changes) > 1 else changes[0]
        while len(ops) > 1:
            ops = max(ops[: len(ops) // 2], ops[len(ops) // 2 :], key=replay.change)
        peak, name = replay.peak(ops[0]), f"MIL's {ops[0].op_type}"
        if overflows := peak >= ACCUMULATOR.limit:
            detail = f"the running sum of {name} reaches {peak:,.0f}, and the Neural Engine's is infinite from "
            detail += f"{ACCUMULATOR.limit:,.0f}"
        else:
            detail = f"the products of {name} are so small that the Neural Engine, which rounds each to "
            detail += f"2^-{ACCUMULATOR.fraction_bits}, loses their digits"
        at = blame_op(replay.call.delegate, ops[0], "Neural Engine sums", f"{detail} (simulated)")
        return at, SumWarning(label, at.node, at.op, at.source, peak, overflows, at.detail)

    def _products_of(self, call: DelegateCall) -> list[Any]:
        return [op for op in call.delegate.saved.function.operations if op in self.ops]


def _judge_integers(errors: ElementErrors, before: ElementErrors) -> SumsVerdict:
    count, total = int((errors.error > 0).sum()), errors.error.numel()
    added = count - int((before.error > 0).sum())
    if added <= thresholds.FEW_FLIPS or are_few(added, total, thresholds.TIE_SHARE):
        return SumsVerdict(None)
    return SumsVerdict(None, f"{_WITH_SUMS}, {count:,} of {total:,} elements differ", True)


class _Replay:
    """One call of a delegate, repeated with the sums in some of its ops."""

    def __init__(self, call: DelegateCall) -> None:
        self.call, self._ordinary = call, call.interpret()

    def change(self, ops: Collection[Any]) -> float:
        """The largest relative change of a result."""
        try:
            results = self.call.interpret(arithmetic=estimated_for(set(ops)))
        except InvalidProgram:
            return math.inf
        return max(map(_relative_change, results, self._ordinary))

    def peak(self, op: Any) -> float:
        peaks = [0.0]

        def ordinary(product: Product) -> torch.Tensor:
            peaks.append(running_peak(product))
            return product.result

        self.call.interpret(arithmetic={op: ordinary}.get)
        return max(peaks)


def _relative_change(got: torch.Tensor, ordinary: torch.Tensor) -> float:
    if decided := plain_difference(got, ordinary, ""):
        return 0.0 if decided.passed else math.inf
    errors = ElementErrors(got, ordinary, Tolerance("fp16"))
    return float(errors.error.norm()) / max(float(errors.scales.size.norm()), 1e-30)
