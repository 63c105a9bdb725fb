"""Compares each Core ML delegate on the runtime with the interpreter, on the same inputs.

Real Core ML cannot be observed inside a running program. So each delegate is put into a program of its own, and is
given the inputs that it had in the interpreter, in the same order so that its state advances alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.backend.coreml import specs
from engine.backend.coreml.pte_files import read_pte
from engine.errors import RuntimeFailure
from engine.numerics.comparison import CachedReruns, Comparison, Results
from engine.numerics.interpreter.execution import InvalidProgram
from engine.numerics.perturbation import Perturbation
from engine.numerics.tolerance import Tolerance
from engine.runtime.checks.result import DelegateCheck
from engine.runtime.execution.delegates import DelegateCall
from engine.runtime.execution.native import NativeProgram
from engine.runtime.execution.pte import PteRunner


@dataclass(frozen=True)
class RecordedCall:
    # The label of the method call during which the delegate was called.
    label: str
    call: DelegateCall


def compare_delegates(runner: PteRunner, recorded: Sequence[RecordedCall]) -> list[DelegateCheck]:
    """One entry for each delegate that was called."""
    return [
        _check(runner, method, number, index, calls)
        for method, delegates in runner.delegates.items()
        for number, (index, delegate) in enumerate(delegates.items())
        if (calls := [each for each in recorded if each.call.delegate is delegate])
    ]


def _check(runner: PteRunner, method: str, number: int, index: int, calls: list[RecordedCall]) -> DelegateCheck:
    label = None
    try:
        alone = NativeProgram(read_pte(runner.standalone(method, index)))
        for each in calls:
            label = each.label
            if problem := _difference(each.call, alone(method, *each.call.args)):
                return DelegateCheck(method, number, False, label, problem)
    except RuntimeFailure as error:
        return DelegateCheck(method, number, False, label, str(error))
    return DelegateCheck(method, number, True)


def _difference(call: DelegateCall, outputs: list[Any]) -> str | None:
    delegate = call.delegate

    def named(results: list[Any]) -> Results:
        return dict(zip(delegate.saved.outputs, results, strict=True))

    def perturbed(perturbation: Perturbation) -> Results | None:
        try:
            return named(delegate.as_declared(call.interpret(wide=True, perturbation=perturbation)))
        except InvalidProgram:  # A perturbed value may become an index that is out of range.
            return None

    tolerance = Tolerance(specs.precision_of(delegate.compile_specs), reference="the interpreter")
    wanted = named(delegate.as_declared(call.interpret()))
    comparison = Comparison(named(outputs), wanted, tolerance, CachedReruns(perturbed, tolerance.precision))
    return f"`{comparison.missed[0]}` has {comparison.problem}" if comparison.missed else None
