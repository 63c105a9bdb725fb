"""Finds where float16 loses accuracy in a delegate, by comparing runs with and without rounding op by op."""

from __future__ import annotations

import contextlib
import math
import re
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.graph import ops
from engine.graph.planning import node_metadata
from engine.graph.planning.recorder import source_of
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.interpreter.execution import InvalidProgram
from engine.runtime.execution.delegates import DelegateCall, SavedDelegate
from engine.runtime.verification.result import Cause, Culprit

# The prefixes and suffixes that passes add to the name of a value that they rebuild.
RENAMING = re.compile(r"^_inversed_|(_cast_(fp16|u?int16)|_to_(fp16|fp32))+$")
_KEPT_OF_EACH = 4096
_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny
# A value that is off by less than this share has only been rounded.
_HARMLESS = 2**-9
# Some small values underflow in any large model. They matter where the next op multiplies the error by this.
_SUDDEN = 8


@dataclass(frozen=True)
class PrecisionLoss:
    # The factor by which the op amplifies the error of its inputs. Infinite if it overflows float16.
    growth: float
    culprit: Culprit


def find_precision_loss(call: DelegateCall) -> PrecisionLoss | None:
    # By variable, without rounding: its largest magnitude, and a sample of its elements.
    exact: dict[Any, tuple[float, Tensor]] = {}
    # By variable: its relative error, and the op at which some of its values underflowed.
    errors: dict[Any, float] = {}
    underflows: dict[Any, Any] = {}
    found: list[tuple[float, Cause, Any, str]] = []

    def remember(op: Any, results: list[Tensor]) -> None:
        exact.update({var: (_peak(value), _part(value)) for var, value in zip(op.outputs, results, strict=True)})

    def compare(op: Any, results: list[Tensor]) -> None:
        given = op.get_flattened_inputs()
        before = max([_HARMLESS, *(errors.get(var, 0) for var in given)])
        for var, value in zip(op.outputs, results, strict=True):
            if var not in exact or (got := _part(value)).shape != (want := exact[var][1]).shape:
                continue
            errors[var] = error = _relative_error(got, want)
            tiny = (want != 0) & (want.abs() < _SMALLEST_NORMAL) & ((got - want).abs() > 0.05 * want.abs())
            earlier = next((underflows[source] for source in given if source in underflows), None)
            if tiny.any():
                underflows[var] = earlier or op
            broken = math.isfinite(exact[var][0]) and not math.isfinite(_peak(value))
            growth = math.inf if broken else error / before
            if broken and exact[var][0] > FLOAT16_MAX:
                detail = f"MIL's {op.op_type} passes {FLOAT16_MAX:,.0f} and overflows float16"
                found.append((growth, "float16 range", op, detail))
            elif (earlier and growth > _SUDDEN) or tiny.sum() > len(tiny) / 2:
                small = earlier or op
                found.append((growth, "float16 range", small, f"MIL's {small.op_type} underflows float16"))
            elif growth > 1:
                outcome = "gives no finite number" if broken else f"is off by {error:.1%}"
                detail = f"right in float32, but in float16 MIL's {op.op_type} {outcome}"
                found.append((growth, "float16 rounding", op, detail))

    for wide, observe in ((True, remember), (False, compare)):
        with contextlib.suppress(InvalidProgram):
            call.interpret(wide=wide, observe=observe)
    if not found:
        return None
    growth, cause, op, detail = max(found, key=lambda each: each[0])
    return PrecisionLoss(growth, blame_op(call.delegate, op, cause, detail))


def blame_op(delegate: SavedDelegate, op: Any, cause: Cause, detail: str) -> Culprit:
    """Attributes a cause to the node that the MIL op came from, or else to its first consumer that has one."""
    if delegate.program is None:
        return Culprit(cause, detail, op.name, f"mil.{op.op_type}")
    nodes = [node for node in delegate.program.graph.nodes if node.op == "call_function"]
    named, handled = {node.name: node for node in nodes}, {node.meta.get("debug_handle"): node for node in nodes}
    pending, seen = deque(op.outputs), set(op.outputs)
    while pending:
        var = pending.popleft()
        handles = [handled[handle] for handle in delegate.saved.handles.get(var.name, ()) if handle in handled]
        if node := named.get(RENAMING.sub("", var.name)) or next(iter(handles), None):
            built_by = ", ".join(sorted(node_metadata.rules_on(node, "repair")))
            return blame(cause, node, f"{detail}; this node was built by rule {built_by}" if built_by else detail)
        later = [result for user in var.child_ops for result in user.outputs if result not in seen]
        seen.update(later)
        pending += later
    return Culprit(cause, detail, op.name, f"mil.{op.op_type}")


def blame(cause: Cause, node: Any, detail: str, pass_name: str | None = None) -> Culprit:
    return Culprit(cause, detail, node.name, ops.name_of(node.target), *source_of(node), pass_name)


def _peak(value: Tensor) -> float:
    return float(value.abs().max()) if value.is_floating_point() and value.numel() else 0.0


def _part(value: Tensor) -> Tensor:
    return value.flatten()[:: value.numel() // _KEPT_OF_EACH | 1].to(torch.float64, copy=True)


def _relative_error(got: Tensor, want: Tensor) -> float:
    finite = want.isfinite() & got.isfinite()
    error = float((got - want)[finite].norm())
    return min(error / max(float(want[finite].norm()), 1e-30), 1.0)
