"""A whole lowered program against eager."""

from __future__ import annotations

from typing import Any

import torch

from engine.errors import EngineError, first_line
from engine.interpreter.execution import InvalidProgram, NotChecked
from engine.process import silence
from engine.verification.culprit import Inquiry
from engine.verification.inputs import calls_for
from engine.verification.portable import check_portable
from engine.verification.result import Culprit, OutputCheck, Verification
from engine.verification.running import EdgeFault, ProgramRunner
from engine.verification.tolerance import Tolerance


def verify_lowered(program: Any, lowered: Any, tolerance: Tolerance, thorough: bool = True) -> Verification:
    """`lowered` is the edge program made from `program`. Without `thorough`, only the values are compared."""
    try:
        eager, runner = ProgramRunner(program), ProgramRunner(lowered)
    except EngineError:
        raise
    except ValueError as error:  # coremltools rejects what it saved.
        return Verification(tolerance.precision, 0, faults=[f"a saved delegate is no valid MIL: {first_line(error)}"])
    report = Verification(tolerance.precision, len(runner.delegates))
    for number, delegate in enumerate(runner.delegates.values()):
        report.faults += [f"delegate {number}: {fault}" for fault in delegate.edge_faults()]
    stateful = lowered.graph_signature.buffers_to_mutate or any(d.interpreter.state for d in runner.delegates.values())

    for position, (label, inputs) in enumerate(calls_for(program, bool(stateful))):
        try:
            wanted = eager(inputs)
        except Exception as error:
            if position == 0:
                raise EngineError(f"the model fails on its own example inputs: {first_line(error)}") from None
            report.notes.append(f"{label} was skipped, since the model itself fails on it: {first_line(error, 100)}")
            continue
        if not _compare(report, label, runner, inputs, wanted, tolerance):
            if thorough and report.status == "failed":
                report.culprit = _find_culprit(runner, tolerance)
            break
    if thorough:
        faults, untried = check_portable(runner.cpu_calls.values())
        report.faults += faults
        report.not_checked += untried
    return report


def _compare(
    report: Verification, label: str, runner: ProgramRunner, inputs: list[Any], wanted: list[Any], tolerance: Tolerance
) -> bool:
    try:
        found = runner(inputs)
    except NotChecked as error:
        report.not_checked.append(f"{label}: {error}")
        return False
    except (InvalidProgram, EdgeFault) as error:
        report.faults.append(f"{label}: {error}")
        return False
    except (RuntimeError, IndexError) as error:
        report.faults.append(f"{label}: an op outside Core ML fails on what a delegate gave it: {first_line(error)}")
        return False
    for position, (got, want) in enumerate(zip(found, wanted, strict=True)):
        difference = tolerance.compare(got, want)
        report.outputs.append(OutputCheck(label, position, **vars(difference)))
    return all(output.passed for output in report.outputs)


def _find_culprit(runner: ProgramRunner, tolerance: Tolerance) -> Culprit | None:
    for call in runner.delegate_calls:
        inquiry = Inquiry(call, tolerance)
        if inquiry.went_wrong():
            with silence():
                return inquiry.culprit()
    for delegate in runner.delegates.values():
        data = {**delegate.program.constants, **delegate.program.state_dict}
        for name in delegate.program.graph_signature.buffers_to_mutate.values():
            if torch.any(data[name]):
                return Culprit("initial state", f"`{name}` is not zero in PyTorch, but Core ML state starts at zero")
    if runner.delegates and tolerance.precision == "fp16":
        return Culprit(
            "float16 rounding", "no delegate is off by itself, but their errors add up; try --precision fp32"
        )
    return Culprit(
        "outside Core ML", "no delegate is off by itself: the ops around them, as decomposed, amplify small errors"
    )
