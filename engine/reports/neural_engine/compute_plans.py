"""Reads the output of ExecuTorch's coreml_compute_plan.py, and compares it with the prediction.

That script names no op. It prints how many ops each device got and, with --show_non_ane, how many of each type are not
on the Neural Engine. So the comparison is by counts, and no rule is drafted from it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from engine.errors import EngineError
from engine.reports.neural_engine.eligibility import DelegateEligibility, Eligibility
from engine.terminal import counted, plain, table

COMPUTE_PLAN = "the output of ExecuTorch's coreml_compute_plan.py"
_HEADING = re.compile(r"^=== (.+) ===\s*$", re.MULTILINE)
_DEVICE = re.compile(r"^ +(ANE|GPU|CPU|unknown): +(\d{1,9}) / (\d{1,9}) \(", re.MULTILINE)
_TYPES_HEADING = "Non-ANE op types:"
_OP_TYPE = re.compile(r"^ +(\d{1,9})  (?:\w+\.)?(\w+)\s*$", re.MULTILINE)
# The names that Core ML gives to a write to state, which coremltools reads back as one op.
_WRITES_STATE = {"write_state": "coreml_update_state"}


@dataclass(frozen=True)
class PlanCounts:
    """One model's section of the output."""

    label: str
    devices: dict[str, int]
    # By op type, how many are not on the Neural Engine. None if the script ran without --show_non_ane.
    off_neural_engine: dict[str, int] | None


@dataclass(frozen=True)
class ComputePlan:
    path: Path
    models: list[PlanCounts]


@dataclass(frozen=True)
class OpTypeCounts:
    op: str
    ops: int
    # How many of them are not on the Neural Engine.
    measured_off: int
    predicted_off: int
    sources: list[str]


@dataclass(frozen=True)
class PlanComparison:
    method: str
    delegate: int
    measured_devices: dict[str, int]
    ops: int
    predicted_on_neural_engine: int
    lists_op_types: bool
    # The types that have an op off the Neural Engine, in the plan or in the prediction.
    op_types: list[OpTypeCounts] = field(default_factory=list)

    def __str__(self) -> str:
        devices = ", ".join(f"{count:,} on {device}" for device, count in self.measured_devices.items())
        lines = [
            f"measured (a compute plan) for {self.method}, delegate {self.delegate}: {devices}",
            f"  predicted: {self.predicted_on_neural_engine:,} of {counted(self.ops, 'op')} on ane",
        ]
        rows = [
            [each.op, f"{each.ops:,}", f"{each.measured_off:,}", f"{each.predicted_off:,}", ", ".join(each.sources[:3])]
            for each in self.op_types
        ]
        lines += [table([["op type", "ops", "measured off ane", "predicted off ane", "lines"], *rows], "  ")] * bool(
            rows
        )
        lines += ["  Run the script with --show_non_ane to compare by op type."] * (not self.lists_op_types)
        return plain("\n".join(lines))


def is_compute_plan(text: str) -> bool:
    return bool(_HEADING.search(text))


def read_compute_plan(path: Path, text: str) -> ComputePlan:
    _, *parts = _HEADING.split(text)
    models = [_counts(path, label, body) for label, body in zip(parts[::2], parts[1::2], strict=True)]
    if not any(model.devices for model in models):
        raise EngineError(f"{path} gives no op a device; it must be {COMPUTE_PLAN}")
    return ComputePlan(path, [model for model in models if model.devices])


def _counts(path: Path, label: str, body: str) -> PlanCounts:
    rows, (_, listed, types) = _DEVICE.findall(body), body.partition(_TYPES_HEADING)
    devices, off = {device.lower(): int(count) for device, count, _ in rows}, Counter[str]()
    for count, op in _OP_TYPE.findall(types):
        off[_WRITES_STATE.get(op, op)] += int(count)
    elsewhere = sum(devices.values()) - devices.get("ane", 0)
    if any(int(total) != sum(devices.values()) for _, _, total in rows) or (listed and off.total() != elsewhere):
        raise EngineError(f"{path} is cut short or damaged: the counts of {label[:80]} do not add up")
    return PlanCounts(label, devices, dict(off) if listed or not elsewhere else None)


def compare_plan(plan: ComputePlan, prediction: Eligibility) -> Iterator[PlanComparison]:
    for counts in plan.models:
        delegate = _delegate_of(plan.path, counts, prediction.delegates)
        ops, off, types = delegate.ops + delegate.edge_casts, counts.off_neural_engine, []
        for op_type in sorted({*off, *(op.op for op in ops if op.device != "ane")} if off is not None else ()):
            own = [op for op in ops if op.op == op_type]
            predicted, sources = sum(op.device != "ane" for op in own), {op.source for op in own if op.source}
            types.append(OpTypeCounts(op_type, len(own), (off or {}).get(op_type, 0), predicted, sorted(sources)))
        types.sort(key=lambda each: -abs(each.measured_off - each.predicted_off))
        on_engine = sum(op.device == "ane" for op in ops)
        yield PlanComparison(
            delegate.method, delegate.delegate, counts.devices, len(ops), on_engine, off is not None, types
        )


def _delegate_of(path: Path, counts: PlanCounts, delegates: list[DelegateEligibility]) -> DelegateEligibility:
    """The one that the label names, as `engine extract` or the script names it, or else the one that fits best."""
    label, total = counts.label.removesuffix(".mlpackage").removesuffix(".mlmodelc"), sum(counts.devices.values())
    named = [d for n, d in enumerate(delegates, start=1) if label in (f"{d.method}_{d.delegate}", f"model_{n}")]

    def misfit(delegate: DelegateEligibility) -> int:
        own = Counter(op.op for op in delegate.ops + delegate.edge_casts)
        return abs(own.total() - total) + (Counter(counts.off_neural_engine) - own).total()

    best = min(named or delegates, key=misfit, default=None)
    if best is None or misfit(best) * 2 > total:
        raise EngineError(
            f"{path} is not a compute plan of this model: no delegate fits the {counted(total, 'op')} of "
            f"{counts.label[:80]}. Give the file that the script read, or the options that made it"
        )
    return best
