"""Finds the cause of a mismatch: stale state, float16, quantization, a rewrite, a converter or a MIL pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import EngineError, first_line
from engine.numerics.interpreter.execution import NotChecked
from engine.numerics.thresholds import GROSS_ERROR, STALE_BUFFER_ERROR
from engine.numerics.tolerance import Tolerance, relative_error
from engine.process_settings import collector_paused, silence
from engine.runtime.execution.delegates import DelegateCall
from engine.runtime.execution.runner import BufferValue
from engine.runtime.verification.buffers import match_buffers
from engine.runtime.verification.calls.schedule import MethodCall
from engine.runtime.verification.diagnosis.float16 import find_precision_loss
from engine.runtime.verification.diagnosis.reconversion import DelegateDiagnosis
from engine.runtime.verification.diagnosis.rewrites import rewrite_culprit
from engine.runtime.verification.result import Culprit

_QUANTIZED = "the backend's quantizer changed the weights; use more bits or smaller blocks, or accept it with --atol"


def stale_state(
    program: Any, call: MethodCall, lowered_state: Sequence[BufferValue], writers: Mapping[str, str]
) -> Culprit | None:
    """Detects a call that started from wrong state.

    `lowered_state` is the method's state before the call, and `writers` names the method that last wrote each buffer.
    """
    before, signature = call.wanted.before, program.graph_signature
    found = match_buffers(program, before, lowered_state)
    read = {signature.inputs_to_buffers.get(n.name) for n in program.graph.find_nodes(op="placeholder") if n.users}
    for name, want in before.items():
        writer, actual = writers.get(name), found.get(name)
        if name not in read or writer == call.method:
            continue
        if actual and relative_error(actual.value, want, Tolerance("fp16")) < STALE_BUFFER_ERROR:
            continue
        if writer:
            why = (
                "each delegate has its own Core ML state"
                if actual and actual.in_coreml
                else "the file does not share it"
            )
            detail = f"{call.method} does not see what {writer} wrote to `{name}`, since {why}"
            return Culprit("state between methods", detail)
        if actual and not actual.value.any():
            why = "Core ML state starts at zero" if actual.in_coreml else "the file holds no initial value for it"
            return Culprit("initial state", f"`{name}` is not zero in PyTorch, but {why}")
    return None


def float16_culprit(calls: Sequence[DelegateCall]) -> Culprit:
    found = [loss for call in calls if (loss := find_precision_loss(call))]
    if found:
        return max(found, key=lambda loss: loss.growth).culprit
    return Culprit("float16 rounding", "no op is off by itself, but their errors add up; try --precision fp32")


def semantic_culprit(
    program: Any, failing: MethodCall, calls: Sequence[DelegateCall], tolerance: Tolerance, miss: float, quantized: bool
) -> Culprit:
    """Finds the cause of a mismatch that remains without rounding. `miss` is its relative error.

    `quantized` is whether the reference may lack some of the file's quantized weights.
    """
    if any(call.delegate.program is None for call in calls):
        if quantized:
            return Culprit("quantization", f"{_QUANTIZED}. A file alone cannot tell that from a fault beside it")
        detail = "it is not the rounding of what the delegates compute; a file keeps no graph, so to find the node, "
        return Culprit("unknown", detail + "verify the model without --lowered, or pass the edge program")
    try:
        with silence(), collector_paused():
            # Each delegate is compared with its own graph below, and that has been rewritten already.
            if culprit := rewrite_culprit(program, failing, [call.delegate for call in calls]):
                return culprit
            worst = max(
                (DelegateDiagnosis(call, tolerance) for call in calls), key=lambda each: each.error, default=None
            )
            if worst and worst.error > 1:
                culprit = worst.culprit()
                if culprit is None and quantized:
                    return Culprit("quantization", f"right until {_QUANTIZED}")
                # Float16 weights give every delegate a small error, which cannot explain a large mismatch.
                if worst.error >= min(GROSS_ERROR, miss / 10) or (culprit and not culprit.cause.startswith("float16")):
                    return culprit or Culprit("unknown", "a delegate is wrong as saved, but right when converted again")
    except EngineError:
        raise
    except (NotChecked, RuntimeError, ValueError, IndexError) as error:  # Still report the mismatch itself.
        return Culprit("unknown", f"the search for it failed: {first_line(error)}")
    detail = "no delegate is off by itself: the ops around them differ from the model's, or amplify small errors"
    return Culprit("outside Core ML", detail)
