"""Compares a device's report with the prediction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from engine.errors import EngineError
from engine.reports.neural_engine.device_reports import DeviceReport, ReportedOp
from engine.reports.neural_engine.eligibility import (
    DelegateEligibility,
    Eligibility,
    MeasuredOp,
    MilOpPlan,
    Processor,
    Status,
)
from engine.terminal import counted

# coremltools reads a write to state, with the read that follows it, as one op.
_SAVED_AS = {"coreml_update_state": "read_state"}


@dataclass(frozen=True)
class Disagreement:
    # "device" means that eligibility was predicted correctly, but Core ML chose another device.
    about: Literal["support", "no evidence", "device"]
    name: str
    op: str
    source: str | None
    status: Status
    device: Processor | None
    rules: list[str]
    measured: MeasuredOp


@dataclass(frozen=True)
class DeviceComparison:
    """One function of a report, and the delegate that it is about."""

    report: str
    chip: str | None
    os: str | None
    method: str
    delegate: int
    matched: int
    # The report's ops that the delegate lacks, and the delegate's that the report lacks.
    only_in_report: list[str]
    only_in_model: list[str]
    # The share of the matched ops' FLOPs that the device ran on the Neural Engine.
    measured_share: float
    disagreements: list[Disagreement]


def attach(report: DeviceReport, result: Eligibility) -> Iterator[tuple[DelegateEligibility, list[str], bool]]:
    """Copies the measurements of each function in a report onto the ops of the delegate that matches it best.

    Yields that delegate, the reported names that it lacks, and whether another delegate matched equally well.
    """
    free = [d for d in result.delegates if not any(op.measured for op in every_op(d))]
    for function, reported in report.functions.items():
        if not reported:
            continue
        pairs = [_pairs(reported, delegate) for delegate in free]
        scores = [(len(found), delegate.method == function) for found, delegate in zip(pairs, free, strict=True)]
        if (found := max(scores, default=(0, False))[0]) * 2 < len(reported):
            where = "any one delegate" if len(free) == len(result.delegates) else "a delegate that has no report yet"
            raise EngineError(
                f"{report.path} is not a report on this model: of its {counted(len(reported), 'op')}, {found} can be "
                f"found by name, type and shape in {where}. Give the file that ran, or the options that made it"
            )
        best = scores.index(max(scores))
        for position, op in pairs[best].items():
            op.measured = reported[position].measured
        missing = [op.names[0] for position, op in enumerate(reported) if position not in pairs[best]]
        yield free.pop(best), missing, scores.count(scores[best]) > 1


def every_op(delegate: DelegateEligibility) -> list[MilOpPlan]:
    return delegate.ops + delegate.edge_casts


def _pairs(reported: list[ReportedOp], delegate: DelegateEligibility) -> dict[int, MilOpPlan]:
    """Matches reported ops to the delegate's by name, type and shape. The keys are positions in the report."""
    ours = {op.name: op for op in every_op(delegate)}
    shapes = {op.name: op.shape for op in delegate.basis.ops} if delegate.basis else {}
    pairs = {}
    for position, theirs in enumerate(reported):
        name = next((name for name in theirs.names if name in ours), None)
        if name and _SAVED_AS.get(ours[name].op, ours[name].op) == theirs.op and _fits(shapes[name], theirs.shape):
            pairs[position] = ours.pop(name)
    return pairs


def _fits(ours: list[int], theirs: list[int] | None) -> bool:
    if theirs is None:
        return True
    return len(ours) == len(theirs) and all(a == b or -1 in (a, b) for a, b in zip(ours, theirs, strict=True))


def compare(report: DeviceReport, delegate: DelegateEligibility, only_in_report: list[str]) -> DeviceComparison:
    matched = [(op, op.measured) for op in every_op(delegate) if op.measured]
    work = [(op.flops, op.measured.device) for op in delegate.ops if op.measured]
    return DeviceComparison(
        report.kind,
        report.device.chip,
        report.device.os,
        delegate.method,
        delegate.delegate,
        len(matched),
        only_in_report,
        [op.name for op in every_op(delegate) if not op.measured],
        sum(flops for flops, device in work if device == "ane") / (sum(flops for flops, _ in work) or 1),
        [found for op, measured in matched if report.had_neural_engine and (found := disagreement(op, measured))],
    )


def disagreement(op: MilOpPlan, measured: MeasuredOp) -> Disagreement | None:
    about: Literal["support", "no evidence", "device"]
    if op.status == "no evidence":
        about = "no evidence"
    elif (op.status == "eligible") != measured.supported:
        about = "support"
    elif (op.device == "ane") != (measured.device == "ane"):
        about = "device"
    else:
        return None
    rules = list(dict.fromkeys(finding.rule for finding in op.findings))
    return Disagreement(about, op.name, op.op, op.source, op.status, op.device, rules, measured)
