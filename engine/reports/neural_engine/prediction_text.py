"""The Neural Engine prediction as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from engine.graph.planning.records import Finding
from engine.language.rules.devices import describe_chips
from engine.reports.neural_engine.chip_differences import OtherChips
from engine.reports.neural_engine.device_report_text import describe_measured, some_of, tally
from engine.reports.neural_engine.eligibility import PREDICTION, STATUSES, Blocker, Eligibility, MilOpPlan
from engine.reports.neural_engine.outlook import outlook_of
from engine.terminal import counted, plain, share, table

_LISTED_OPS, _LISTED_BLOCKERS = 4, 8
_NOTABLE_SHARE = 0.001
_GPU = "With the compute units `all`, Core ML may also use the GPU, which the estimate leaves out."


def describe_eligibility(
    result: Eligibility,
    every_op: bool = False,
    others: Sequence[OtherChips] = (),
    measured: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> str:
    """Formats the prediction. `measured` holds the formatted device reports."""
    if not result.delegates:
        return "Nothing here runs in Core ML, so nothing can reach the Neural Engine."
    blocks = [_headline(result), _costliest(result), _other_chips(others), *measured, _statuses(result)]
    blocks += _findings(result.ops)
    if unknown := [op.op for op in result.ops if op.status == "no evidence"]:
        blocks.append(f"no evidence: {tally(unknown)}")
    if casts := [op.name for delegate in result.delegates for op in delegate.edge_casts]:
        blocks.append(f"casts at the edges, not counted above: {some_of(casts)}")
    if every_op:
        blocks.append(table([_row(op) for op in result.ops]))
    closing = "\n".join([*notes, *[_GPU] * result.may_use_gpu, PREDICTION])
    return plain("\n\n".join(filter(None, [*blocks, closing])))


def _headline(result: Eligibility) -> str:
    lines = []
    if result.estimated_share is not None:
        chosen = sum(op.device == "ane" for op in result.ops)
        lines.append(
            f"estimate for {result.device_name}: {share(result.estimated_share, 1)} of the work in Core ML goes to "
            f"the Neural Engine ({chosen:,} of {counted(len(result.ops), 'op')})"
        )
    for d in result.delegates:
        if d.bars_neural_engine:
            remark = f"; its compute units are {d.compute_units}, which leaves out the Neural Engine"
        else:
            unused = all(op.device == "cpu" for op in d.ops) and any(op.status == "eligible" for op in d.ops)
            remark = "; no sequence of eligible ops is long enough to be worth a device switch" * unused
        counts = f"{counted(len(d.ops), 'op')}, {counted(d.expected_hand_overs, 'hand-over')}"
        lines.append(f"  {d.method}, delegate {d.delegate} ({d.target}): {counts}{remark}")
        shared = [] if d.bars_neural_engine else d.shared_exclusions
        lines += [f"    every op is kept off by {finding.rule}: {finding.reason}" for finding in shared]
    if (result.share_outside or 0) >= _NOTABLE_SHARE:
        lines.append(f"  outside Core ML, and not counted: {share(result.share_outside or 0, 1)} of the model's work")
    for method, own in (methods := result.by_method()).items():
        if (outlook := outlook_of(own)) and outlook.change:
            lines += [f"  {f'{method}: ' * (len(methods) > 1)}{line}" for line in outlook.advice()]
    return "\n".join(lines)


def _costliest(result: Eligibility) -> str:
    ranked, several = result.costliest, len(result.delegates) > 1

    def row(blocker: Blocker) -> list[str]:
        ops = blocker.op + f" and {counted(len(blocker.names) - 1, 'more op')}" * (len(blocker.names) > 1)
        place = f" ({blocker.method}, delegate {blocker.delegate})" * several
        time = f"{blocker.microseconds / 1000:,.3f} ms"
        return [time.rjust(9), ops, ", ".join(blocker.rules), (blocker.source or blocker.name) + place]

    # In a model that is too small for the Neural Engine, no ineligible op adds time.
    listed = _LISTED_BLOCKERS if ranked and ranked[0].microseconds else _LISTED_OPS
    rows = [row(blocker) for blocker in ranked[:listed]]
    lines = ["ineligible ops, by the estimated time that they add:", table(rows, "  ")]
    lines += [f"  and {len(ranked) - listed:,} more"] * (len(ranked) > listed)
    return "\n".join(lines) if ranked else ""


def _other_chips(others: Sequence[OtherChips]) -> str:
    rows = []
    for other in others:
        by_status = defaultdict(list)
        for change in other.changes:
            by_status[change.status].append(change.op)
        changes = "; ".join(f"{status}: {tally(ops)}" for status, ops in by_status.items())
        changes = changes or "only the casts at the edges have another status"
        rows.append([describe_chips(other.chips), share(other.estimated_share or 0, 1), changes])
    return f"where chips differ (--chip selects one):\n{table(rows, '  ')}" if rows else ""


def _statuses(result: Eligibility) -> str:
    summary = result.summary()
    work = summary["flops"] if any(summary["flops"].values()) else summary["ops"]
    rows = [
        [s, f"{summary['ops'][s]:,} ({share(summary['ops'][s], len(result.ops))})", share(work[s], sum(work.values()))]
        for s in STATUSES
    ]
    return table([["", "MIL ops", "estimated FLOPs"], *rows])


def _row(op: MilOpPlan) -> list[str]:
    measured = f"measured: {describe_measured(op.measured)}" if op.measured else ""
    rules = ", ".join(finding.rule for finding in op.findings)
    return [op.name, op.op, op.status, op.device or "", rules, op.source or "", measured]


def _findings(ops: list[MilOpPlan]) -> list[str]:
    groups: dict[tuple[str, str | None], tuple[Finding, dict[str, MilOpPlan]]] = {}
    for position, op in enumerate(ops):
        for finding in op.findings:
            if finding.verdict != "eligible":
                # One node may become several ops, and is listed once.
                members = groups.setdefault((finding.rule, finding.case), (finding, {}))[1]
                members.setdefault(op.node or str(position), op)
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
