"""Neural Engine eligibility as text."""

from __future__ import annotations

from collections import Counter

from engine.ane.eligibility import PREDICTION, STATUSES, Eligibility, MilOpPlan
from engine.planning.records import Finding
from engine.text import counted, plain, share, table

_LISTED_OPS = 4


def describe_eligibility(result: Eligibility, every_op: bool = False) -> str:
    if not result.delegates:
        return "Nothing here runs in Core ML, so nothing can reach the Neural Engine."
    summary = result.summary()
    total_ops, total_flops = (sum(summary[measure].values()) for measure in ("ops", "flops"))
    rows = [
        [s, f"{summary['ops'][s]:,} ({share(summary['ops'][s], total_ops)})", share(summary["flops"][s], total_flops)]
        for s in STATUSES
    ]
    places = [
        f"{d.method}, delegate {d.delegate} ({d.target}): "
        f"{counted(len(d.ops), 'op')}, {counted(d.hand_overs, 'hand-over')}"
        for d in result.delegates
    ]
    blocks = ["\n".join(places), table([["", "MIL ops", "estimated FLOPs"], *rows]), *_findings(result.ops)]
    if unknown := Counter(op.op for op in result.ops if op.status == "no evidence"):
        blocks.append(f"no evidence: {', '.join(f'{op} ({count})' for op, count in unknown.most_common())}")
    if casts := [op.name for delegate in result.delegates for op in delegate.edge_casts]:
        more = f" and {len(casts) - _LISTED_OPS} more" * (len(casts) > _LISTED_OPS)
        blocks.append(f"casts at the edges, not counted above: {', '.join(casts[:_LISTED_OPS])}{more}")
    if every_op:
        blocks.append(
            table(
                [
                    [op.name, op.op, op.status, ", ".join(f.rule for f in op.findings), op.source or ""]
                    for op in result.ops
                ]
            )
        )
    return plain("\n\n".join([*blocks, PREDICTION]))


def _findings(ops: list[MilOpPlan]) -> list[str]:
    groups: dict[str, tuple[Finding, dict[str, MilOpPlan]]] = {}
    for position, op in enumerate(ops):
        for finding in op.findings:
            if finding.verdict != "eligible":
                # One node may become several ops, and is listed once.
                groups.setdefault(finding.rule, (finding, {}))[1].setdefault(op.node or str(position), op)
    blocks = []
    for finding, members in sorted(
        groups.values(), key=lambda g: (g[0].verdict, -sum(op.flops for op in g[1].values()))
    ):
        label = "not eligible" if finding.verdict == "not_ane" else finding.verdict
        grade = "".join(f" [{evidence.grade}]" for evidence in finding.evidence[:1])
        lines = [f"{label}: {finding.rule}{grade}, {counted(len(members), 'place')}", f"  {finding.reason}"]
        lines.append(
            table([[op.op, op.node or op.name, op.source or ""] for op in list(members.values())[:_LISTED_OPS]], "    ")
        )
        lines += [f"    and {len(members) - _LISTED_OPS:,} more"] * (len(members) > _LISTED_OPS)
        blocks.append("\n".join(lines + [f"  help: {finding.help}"] * bool(finding.help)))
    return blocks
