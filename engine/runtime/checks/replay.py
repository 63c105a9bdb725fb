"""Replays checks on ExecuTorch's runtime, and looks for the cause of a miss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from engine.backend.coreml.pte_files import PteFile
from engine.errors import EngineError, RuntimeFailure
from engine.graph.evaluation.eager import cloned
from engine.numerics.interpreter.execution import NotChecked
from engine.numerics.tolerance import Tolerance
from engine.runtime.checks.delegates import RecordedCall, compare_delegates
from engine.runtime.checks.expectations import Checks, ExpectedCall, digest
from engine.runtime.checks.result import ChecksResult
from engine.runtime.execution.input_validation import checked_inputs
from engine.runtime.execution.interpreted_file import InterpretedProgram
from engine.runtime.execution.native import NativeProgram, prepare_coreml
from engine.runtime.verification.result import OutputComparison


def replay_checks(file: PteFile, checks: Checks, atol: float | None = None, rtol: float | None = None) -> ChecksResult:
    tolerance = Tolerance(checks.precision, atol, rtol)
    _require_matching_signatures(file, checks)
    result = ChecksResult(prepare_coreml(file), len(checks.calls), digest(file.data) == checks.pte_sha256)
    if not result.same_file:
        result.notes.append(
            f"warning: the checks were saved with another file than {file.name}, or it has been changed."
        )
    made = _replay(file, checks, tolerance, result)
    if not result.passed:
        _diagnose(file, made, tolerance, result)
    return result


def _require_matching_signatures(file: PteFile, checks: Checks) -> None:
    for call in checks.calls:
        try:
            checked_inputs(file, call.method, call.inputs)
            count = len(file.plans[call.method].outputs)
            if not len(call.outputs) <= count <= len(call.outputs) + len(call.inputs):
                raise EngineError(f"{call.method} returns {count} values, and the checks expect {len(call.outputs)}")
        except EngineError as error:
            raise EngineError(f"the checks do not fit {file.name}: {error}") from None


def _replay(file: PteFile, checks: Checks, tolerance: Tolerance, result: ChecksResult) -> list[ExpectedCall]:
    """Fills in `result`. Returns the calls up to the first that misses, or all if the file does not load."""
    made: list[ExpectedCall] = []
    try:
        program = NativeProgram(file)
        for call in checks.calls:
            made.append(call)
            result.outputs += _compared(call, program(call.method, *map(cloned, call.inputs)), tolerance)
            if not result.passed:
                break
    except RuntimeFailure as error:
        result.faults.append(f"{made[-1].label}: {error}" if made else str(error))
    return made or checks.calls


def _compared(call: ExpectedCall, outputs: Sequence[Any], tolerance: Tolerance) -> list[OutputComparison]:
    pairs = enumerate(zip(call.outputs, outputs[len(outputs) - len(call.outputs) :], strict=True))
    return [OutputComparison(call.label, n, **vars(expected.compare(got, tolerance))) for n, (expected, got) in pairs]


def _diagnose(file: PteFile, calls: list[ExpectedCall], tolerance: Tolerance, result: ChecksResult) -> None:
    """Repeats the calls in the interpreter, which gives each delegate's inputs and shows whether the file is right."""
    try:
        program, recorded, file_is_right = InterpretedProgram(file), [], True
    except EngineError as error:  # Core ML runs a compiled model, which the interpreter cannot read.
        result.cause, result.detail = "unknown", f"the interpreter cannot load the file: {error}"
        return
    for call in calls:
        try:
            outputs = program(call.method, *map(cloned, call.inputs))
        except EngineError as error:
            result.cause = "unknown" if isinstance(error.__cause__, NotChecked) else "file"
            result.detail = f"the interpreter does not run the file either: {error}"
            return
        recorded += [RecordedCall(call.label, each) for each in program.runner.delegate_calls]
        file_is_right &= all(row.passed for row in _compared(call, outputs, tolerance))
    result.delegates = compare_delegates(program.runner, recorded)
    if wrong := [each for each in result.delegates if not each.passed]:
        names = " and ".join(f"delegate {each.delegate} of {each.method}" for each in wrong)
        result.cause = "delegate"
        result.detail = f"the backend gets {names} wrong. `engine extract` saves each delegate for Xcode."
    elif not file_is_right:
        result.cause = "file"
        result.detail = (
            "the interpreter misses too, so the file itself does not compute what the checks expect. "
            "`engine verify MODEL` finds the node."
        )
    else:
        result.cause = "runtime"
        result.detail = (
            "the file is right in the interpreter, and no delegate is wrong by itself. "
            "A kernel outside Core ML differs from PyTorch's, or small errors add up."
        )
