"""Combines the rules' claims about each op into a prediction for one device. Imports no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from engine.errors import EngineError
from engine.graph.planning.records import Finding
from engine.language.rules.devices import Device
from engine.reports.neural_engine.eligibility import (
    Basis,
    Blocker,
    Claim,
    DelegateEligibility,
    Eligibility,
    MilOpPlan,
    OpBasis,
    Status,
)
from engine.reports.neural_engine.placement import Path, shortest_path


def resolve_claims(claims: Sequence[Claim]) -> tuple[Status, list[Finding]]:
    """Returns an op's status and the findings that support it."""
    overruled = {rule for claim in claims for rule in claim.overrules}
    findings = [claim.finding for claim in claims if claim.finding.rule not in overruled]
    verdicts = {finding.verdict for finding in findings}
    if "not_ane" in verdicts:
        return "not eligible", [finding for finding in findings if finding.verdict != "eligible"]
    return "eligible" if "eligible" in verdicts else "no evidence", findings


def claims_on(device: Device, op: OpBasis, basis: Basis) -> list[Claim]:
    return [claim for claim in op.claims if device.within(claim.chip, claim.os, basis.ios)]


def predict(result: Eligibility, device: Device, ranked: bool = True) -> Eligibility:
    """Predicts the same program for another device. Without `ranked`, the cost of ineligible ops is not computed."""
    delegates = [_predict(delegate, device, ranked) for delegate in result.delegates]
    return replace(result, delegates=delegates, chip=device.chip, os=device.os)


def _predict(delegate: DelegateEligibility, device: Device, ranked: bool) -> DelegateEligibility:
    if (basis := delegate.basis) is None:
        raise EngineError("this plan was saved by an earlier release, for no chip in particular; save it again")
    ops = {op.name: replace(op) for op in delegate.ops + delegate.edge_casts}
    for each in basis.ops:
        if each.claims:
            ops[each.name].status, ops[each.name].findings = resolve_claims(claims_on(device, each, basis))
    excluded = {name for name, op in ops.items() if op.exclusions}
    for each, backend in zip(basis.ops, path_without(basis, excluded).backends, strict=True):
        ops[each.name].device = "ane" if backend == "ane" else "cpu"
    inner, edge_casts = ([ops[op.name] for op in listed] for listed in (delegate.ops, delegate.edge_casts))
    hand_overs = min(_hand_overs(inner, basis, first) for first in ("eligible", "not eligible"))
    predicted = replace(delegate, ops=inner, edge_casts=edge_casts, hand_overs=hand_overs, blockers=[])
    return (
        replace(predicted, blockers=_blockers(predicted, basis))
        if ranked and not delegate.bars_neural_engine
        else predicted
    )


def path_without(basis: Basis, excluded: Collection[str]) -> Path:
    """Returns Core ML's expected choice, if the Neural Engine supports all but the excluded ops."""
    times = [
        {backend: time for backend, time in op.microseconds.items() if backend != "ane" or op.name not in excluded}
        for op in basis.ops
    ]
    return shortest_path(times, basis.charges)


def _hand_overs(ops: list[MilOpPlan], basis: Basis, first: str) -> int:
    """Counts device switches when the devices alternate and each op runs as early as it can.

    An op without evidence may run on either device.
    """
    reads, turns = {op.name: op.reads for op in basis.ops}, dict[str, int]()
    for op in ops:
        turn = max((turns.get(name, 0) for name in reads[op.name]), default=0)
        turns[op.name] = turn + (op.status != "no evidence" and (op.status == first) != (turn % 2 == 0))
    return max(turns.values(), default=0)


def _blockers(delegate: DelegateEligibility, basis: Basis) -> list[Blocker]:
    """Estimates each cause's cost in isolation. If two block the same ops, removing only one would save nothing."""
    causes: dict[tuple[str, tuple[str, ...]], list[MilOpPlan]] = defaultdict(list)
    for op in delegate.ops:
        if op.status == "not eligible":
            rules = dict.fromkeys(finding.rule for finding in op.exclusions)
            causes[op.source or op.op, tuple(rules)].append(op)
    at_edges = {op.name for op in delegate.edge_casts if op.exclusions}
    ideal, slowest = (
        path_without(basis, at_edges).microseconds,
        {op.name: max(op.microseconds.values()) for op in basis.ops},
    )
    found = []
    for (_, why), ops in causes.items():
        main, names = max(ops, key=lambda op: slowest[op.name]), [op.name for op in ops]
        added = round(path_without(basis, at_edges.union(names)).microseconds - ideal, 3)
        place = delegate.method, delegate.delegate
        found.append(Blocker(*place, list(why), main.op, main.name, main.node, main.source, names, added))
    return sorted(found, key=lambda blocker: (-blocker.microseconds, -slowest[blocker.name]))
