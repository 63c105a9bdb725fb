"""The prediction in a few lines: the share on the Neural Engine, and what would raise it most. Imports no torch."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.language.rules.devices import Device
from engine.reports.neural_engine.eligibility import (
    PREDICTION,
    Basis,
    Claim,
    Eligibility,
    MilOpPlan,
    OpBasis,
    share_of_work,
)
from engine.reports.neural_engine.prediction import claims_on, path_without, resolve_claims
from engine.terminal import counted, share

# A change that would add less of the work than this is not worth a line.
_NOTABLE_GAIN = 0.01
# From this share on, the rest needs no explanation.
_HIGH_SHARE = 0.9
_LISTED_HELPS = 2
_FIX_SIZES = "Export with fixed input sizes, and pad the inputs or give each size a method."
MAY_USE_GPU = "With the compute units `all`, Core ML may choose the GPU instead."


@dataclass(frozen=True)
class Improvement:
    """One thing to change, and the share that is predicted after it."""

    help: str
    estimated_share: float
    # The rules that would no longer keep ops off the Neural Engine, and the number of those MIL ops.
    rules: list[str]
    ops: int
    # The line of the model that all those ops come from, if there is one.
    source: str | None = None


@dataclass(frozen=True)
class Outlook:
    """The prediction for one method."""

    device: str
    estimated_share: float
    may_use_gpu: bool
    change: Improvement | None
    # If the change is to fix the sizes, which not every app can, the best one that leaves them dynamic.
    alternative: Improvement | None
    # If there is no such change, why the share is not higher.
    remark: str | None

    def to_dict(self) -> dict[str, Any]:
        return {"note": PREDICTION} | dataclasses.asdict(self)

    def advice(self) -> list[str]:
        changes = [("To raise it most", self.change), ("With dynamic sizes", self.alternative)]
        lines = [
            f"{lead}, to about {share(change.estimated_share, 1)}: {change.help} ({_describe_ops(change)})"
            for lead, change in changes
            if change
        ]
        return lines + ([self.remark] if self.remark else [])

    def lines(self) -> list[str]:
        head = f"Neural Engine, predicted for {self.device}: {share(self.estimated_share, 1)} of the work in Core ML."
        return [head + f" {MAY_USE_GPU}" * self.may_use_gpu, *(f"  {line}" for line in self.advice())]


def _describe_ops(change: Improvement) -> str:
    return f"{', '.join(change.rules)}: {counted(change.ops, 'MIL op')}" + f" at {change.source}" * bool(change.source)


class _Cure(NamedTuple):
    """An op that is kept off the Neural Engine, and the rules that a change would satisfy for it."""

    op: MilOpPlan
    op_basis: OpBasis
    basis: Basis
    rules: Collection[str]

    def frees(self, device: Device) -> bool:
        claims = claims_on(device, self.op_basis, self.basis) or [Claim(finding) for finding in self.op.findings]
        status, findings = resolve_claims([claim for claim in claims if claim.finding.rule not in self.rules])
        return not dataclasses.replace(self.op, status=status, findings=findings).exclusions


def outlook_of(result: Eligibility | None) -> Outlook | None:
    """`result` is that of one method. Returns None if nothing runs in Core ML, or the plan holds no estimates."""
    if result is None or not result.ops or (now := result.estimated_share) is None:
        return None
    causes, of_sizes = defaultdict[Collection[str], list[_Cure]](list), []
    for cure in _cures(result):
        if is_of_sizes := set(cure.rules) <= set(cure.op_basis.objections_to_sizes):
            of_sizes.append(cure._replace(rules=cure.op_basis.objections_to_sizes))
        # Once the sizes are enumerated, only fixing them helps. A warning is acted on only if its rule says how.
        is_actionable = cure.op.status == "not eligible" or any(finding.help for finding in cure.op.exclusions)
        if is_actionable and (cure.basis.has_size_ranges or not is_of_sizes):
            # Where several rules object to the same ops, as to one long axis, one change must satisfy them all.
            causes[cure.rules].append(cure)
    best = _best([_change(result, causes[rules]) for rules in sorted(causes, key=len)], now)
    fixing = [_change(result, of_sizes, _FIX_SIZES)] if of_sizes else []
    if better := _best(fixing, best.estimated_share if best else now):
        return Outlook(result.device_name, now, result.may_use_gpu, better, best, None)
    return Outlook(result.device_name, now, result.may_use_gpu, best, None, None if best else _remark(result, now))


def _cures(result: Eligibility) -> Iterator[_Cure]:
    """Yields each excluded op with the rules that exclude it."""
    for delegate in result.delegates:
        assert delegate.basis is not None
        ops = {op.name: op for op in delegate.ops + delegate.edge_casts}
        for each in delegate.basis.ops:
            if rules := tuple(sorted({finding.rule for finding in ops[each.name].exclusions})):
                yield _Cure(ops[each.name], each, delegate.basis, rules)


def _best(changes: list[Improvement], to_beat: float) -> Improvement | None:
    notable = [change for change in changes if change.estimated_share >= to_beat + _NOTABLE_GAIN]
    return max(notable, key=lambda change: change.estimated_share, default=None)


def _change(result: Eligibility, cures: list[_Cure], help_text: str = "") -> Improvement:
    findings, first = [finding for cure in cures for finding in cure.op.exclusions], cures[0].op
    helps = Counter(finding.help for finding in findings if finding.help).most_common(_LISTED_HELPS)
    help_text = help_text or " ".join(text for text, _ in helps) or f"Avoid the {first.op}: {findings[0].reason}."
    rules = [rule for rule, _ in Counter(finding.rule for finding in findings).most_common()]
    source = first.source if all(cure.op.source == first.source for cure in cures) else None
    freed = [cure.op for cure in cures if cure.frees(Device(result.chip, result.os))]
    return Improvement(help_text, _share_with(result, freed), rules, len(cures), source)


def _share_with(result: Eligibility, freed: list[MilOpPlan]) -> float:
    """Returns the share that would be predicted if these ops were eligible."""
    eligible, work = set(map(id, freed)), []
    for delegate in result.delegates:
        assert delegate.basis is not None
        excluded = {op.name for op in delegate.ops + delegate.edge_casts if op.exclusions and id(op) not in eligible}
        flops = {op.name: op.flops for op in delegate.ops}
        # Whoever gives up a range picks sizes like the example's, and not the smallest.
        sized = [dataclasses.replace(op, microseconds=(op.at_example or op).microseconds) for op in delegate.basis.ops]
        path = path_without(dataclasses.replace(delegate.basis, ops=sized), excluded)
        for op, backend in zip(sized, path.backends, strict=True):
            if op.name in flops:
                work.append((op.at_example.flops if op.at_example else flops[op.name], backend == "ane"))
    return share_of_work(work)


def _remark(result: Eligibility, now: float) -> str | None:
    if units := next((delegate.compute_units for delegate in result.delegates if delegate.bars_neural_engine), None):
        return f"Its compute units are {units}, which leaves out the Neural Engine."
    if now >= _HIGH_SHARE:
        return None
    if not now and all(delegate.shared_exclusions for delegate in result.delegates if delegate.ops):
        finding = next(finding for delegate in result.delegates for finding in delegate.shared_exclusions)
        return f"Every op is kept off by {finding.rule}: {finding.reason}."
    if _share_with(result, [cure.op for cure in _cures(result)]) >= now + _NOTABLE_GAIN:
        return "No single change is expected to raise it; `engine ane` lists the causes."
    whole = "Each delegate" if len(result.delegates) > 1 else "The model"
    return f"{'The rest' if now else whole} is estimated to be too little work to be worth a switch of devices."
