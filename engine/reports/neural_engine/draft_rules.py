"""Drafts a `measured` rule for each kind of op on which a device's report contradicts the rules."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from engine import limits
from engine.language.rules.devices import Device
from engine.reports.neural_engine.device_comparison import disagreement, every_op
from engine.reports.neural_engine.eligibility import DelegateEligibility, MeasuredOp, MilOpPlan


def draft_rules(delegate: DelegateEligibility, kind: str, device: Device) -> Iterator[dict[str, Any] | str]:
    """Yields draft rules, or a message where none can be drafted. `delegate` is predicted for the report's device."""
    conditions = {op.name: op.condition for op in delegate.basis.ops} if delegate.basis else {}
    groups: dict[tuple[str, str], list[tuple[MilOpPlan, MeasuredOp]]] = defaultdict(list)
    for op in every_op(delegate):
        if op.measured:
            groups[op.op, conditions[op.name]].append((op, op.measured))
    for (_, condition), ops in groups.items():
        wrong = [found for op, measured in ops if (found := disagreement(op, measured)) and found.about != "device"]
        if not wrong:
            continue
        first = wrong[0]
        if len({measured.supported for _, measured in ops}) > 1:
            yield f"No rule is drafted for {first.name}: the device took some ops just like it, and refused others."
        elif len(condition) > limits.EXPRESSION_CHARACTERS:
            yield f"No rule is drafted for {first.name}: it has too many operands for one condition."
        else:
            objections = [f.rule for op, _ in ops for f in op.findings if f.verdict != "eligible"]
            yield _draft(first.op, condition, first.measured, sorted(set(objections)), kind, device)


def _draft(
    op: str, condition: str, measured: MeasuredOp, objections: list[str], kind: str, device: Device
) -> dict[str, Any]:
    applies = {key: value for key, value in (("chip", device.chip), ("os", _major(device.os))) if value}
    # Drafts from several reports may be loaded together, where a repeated id would replace a rule.
    digest = hashlib.sha256(f"{condition}{applies}".encode()).hexdigest()[:6]
    where = f"an {device.chip}" if device.chip else "one device, whose chip was not named"
    # Core ML's message goes in the note, because a note is never parsed as a template.
    note = f"On {where}{f' with OS {device.os}' if device.os else ''}. {measured.refusal or ''}".strip()
    rule = {
        "id": f"measured-{op.replace('_', '-')}-{digest}",
        "summary": f"this {op} was {'supported' if measured.supported else 'not supported'} on {where}",
        "scope": "mil",
        "ops": [f"mil.{op}"],
        "applies": applies,
        "when": condition,
        "verdict": "eligible" if measured.supported else "not_ane",
        "overrules": objections if measured.supported else [],
        "evidence": [{"grade": "measured", "source": kind, "note": note}],
    }
    return {key: value for key, value in rule.items() if value}


def _major(os: str | None) -> str | None:
    return os and os.partition(".")[0]
