"""Passes the plan's settings to each delegate's conversion, and merges the conversion's findings back into the plan."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from engine.backend.coreml.float16.overrides import Float16Overrides, RuleScale
from engine.backend.coreml.passes.guards import ConversionLog, OpLocation
from engine.backend.coreml.source_nodes import NodeFinder
from engine.graph.facts.edges import Partition
from engine.graph.planning.layout import Layout
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import FLOAT32_WORK, MEASURED, Finding, NodePlan, QuietRule
from engine.numerics.thresholds import FLOAT32_SHARE
from engine.terminal import counted, share


def node_at(place: OpLocation, finder: NodeFinder) -> str | None:
    return finder.find(place.name, [place.handle])


def with_conversion_log(plan: Plan, number: int, log: ConversionLog, finder: NodeFinder, shares_weights: bool) -> Plan:
    """Adds a conversion's log to the plan.

    A finding that cannot be traced to a node goes on the delegate's last node.
    """
    partition = plan.partitions[number]
    found: dict[str, dict[object, Finding]] = defaultdict(dict)
    for place, finding in log.findings:
        # A pass may run several times, and a node may become several ops.
        key = finding.rule, finding.case, finding.verdict, finding.draft and finding.draft.get("id")
        pieces = finder.all_of(place.handle) if finding.verdict == "float32" else []
        cause = node_at(log.causes[finding.cause], finder) or partition.nodes[-1] if finding.cause else None
        for name in pieces or [node_at(place, finder) or partition.nodes[-1]]:
            # A node may follow two scales. The one that is its own is told by the finding at the peak.
            if cause != name:
                found[name].setdefault((*key, cause), replace(finding, cause=cause))
    for node in (node for node in plan.nodes if node.name in found):
        found[node.name] = {key: _with_complete_draft(finding, node) for key, finding in found[node.name].items()}
    partition = replace(
        partition,
        skipped_passes=sorted({*partition.skipped_passes, *log.skipped}),
        added_passes=list(dict.fromkeys(partition.added_passes + log.added)),
        float16_room=replace(log.headroom[1], node=node_at(log.headroom[0], finder)) if log.headroom else None,
        float16_accuracy=log.accuracy,
    )
    modules = {node.name: node.module for node in plan.nodes}
    weights = []
    for places, weight in log.weights:
        first, *others = (node_at(place, finder) for place in places)
        weight = replace(weight, node=first, module=modules.get(first or "", ""))
        readers = dict.fromkeys(modules.get(name) or name for name in others if name)
        also = [reader for reader in readers if reader != (weight.module or first)]
        weights.append(replace(weight, also_read_by=also, shared_in=number if shares_weights else None))
    return replace(
        plan,
        weights=plan.weights + weights,
        nodes=[
            replace(n, findings=[*n.findings, *found[n.name].values()]) if n.name in found else n for n in plan.nodes
        ],
        partitions=[partition if each.id == number else each for each in plan.partitions],
        notes=plan.notes + [f"Delegate {number}: {note}." for note in log.notes],
    )


def with_float32_warning(plan: Plan) -> Plan:
    """Warns, on the costliest such node, if the float16 fit has kept more than a small share of the work in float32."""
    kept = [n for n in plan.nodes if any(f.rule in MEASURED and f.verdict == "float32" for f in n.findings)]
    flops, total = sum(node.flops for node in kept), plan.summary.flops
    if flops <= FLOAT32_SHARE * total:
        return plan
    reason = (
        f"right results need float32 for {counted(len(kept), 'op')} with {share(flops, total)} of the estimated FLOPs, "
        "and float32 ops leave the Neural Engine"
    )
    help_text = (
        "The `float32` findings say why. If the samples are unlike real inputs, give real ones. Otherwise bring those "
        "values into float16's range in the model, or accept the CPU and the GPU."
    )
    warning, costliest = Finding(FLOAT32_WORK, None, "warn", reason, help_text), max(kept, key=lambda node: node.flops)

    def updated(node: NodePlan) -> NodePlan:
        # An earlier delegate's conversion may have warned of a smaller share.
        others = [finding for finding in node.findings if finding.rule != FLOAT32_WORK]
        return replace(node, findings=others + [warning] * (node is costliest))

    return replace(plan, nodes=list(map(updated, plan.nodes)))


def _with_complete_draft(finding: Finding, node: NodePlan) -> Finding:
    """Completes the draft of a measured float16 repair, as a rule that repeats it for this node without samples."""
    if finding.rule not in MEASURED or not finding.draft:
        return finding
    head = {
        "id": f"{'scale' if 'scale' in finding.draft else 'float32'}-{node.name}"[:90],
        "summary": finding.reason,
        **({"why": f"{node.source}: {node.code}"} if node.source else {}),
        "ops": [node.op],
        "applies": {"precision": "fp16"},
        "when": f"node.module == {node.module!r} and node.name == {node.name!r}",
    }
    return replace(finding, draft=head | finding.draft)


def float16_overrides_for(layout: Layout, partition: Partition, shares_weights: bool) -> Float16Overrides:
    """Collects the float16 settings that rules give one delegate."""
    float32, scales = set[int](), dict[int, RuleScale]()
    for decision in (each for each in map(layout.of, partition.calls) if each.firings or each.findings):
        if (handle := decision.call.fx.meta.get("debug_handle")) is not None:
            if any(each.verdict == "float32" for each in (*decision.firings, *decision.findings)):  # type: ignore[attr-defined]
                float32.add(handle)
            for rule in (firing.rule.rule for firing in decision.firings if firing.applied):
                scales |= (
                    {handle: RuleScale(rule.id, decision.call.fx.name, rule.spec.scale)} if rule.spec.scale else {}
                )
    returned = {value.fx.name for value in partition.leaving if value.returned}
    wide = {value.fx.name for value in partition.leaving if value.dtype in ("float32", "float64")}
    return Float16Overrides(float32, scales, shares_weights, returned, wide)


def with_quiet_guards(
    quiet: dict[str, list[QuietRule]], log: ConversionLog, finder: NodeFinder
) -> dict[str, list[QuietRule]]:
    fired = {(node_at(place, finder), finding.rule) for place, finding in log.findings}
    added: dict[str | None, dict[str, QuietRule]] = defaultdict(dict)
    for place, rule in log.quiet:
        if (node := node_at(place, finder), rule.rule) not in fired:
            added[node].setdefault(rule.rule, rule)
    return {node: [*rules, *added[node].values()] for node, rules in quiet.items()}


def describe_place(plan: Plan, number: int, place: OpLocation, finder: NodeFinder) -> str:
    name = node_at(place, finder)
    if node := next((node for node in plan.nodes if node.name == name), None):
        return f"{node.name} ({node.op})" + (f" at {node.source}" if node.source else "")
    return f"delegate {number} of {plan.method}"
