"""A plan's findings grouped by cause, and what each cause costs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from engine.planning.cut import count_partitions
from engine.planning.records import Finding, NodePlan, PlanRecord
from engine.rules.format import Verdict

_SEVERITY = ("cpu", "warn", "not_ane", "float32", "decompose", "repair")


@dataclass
class Cause:
    rule: str
    verdict: Verdict
    # The reason and the help of its first finding.
    reason: str
    help: str | None
    nodes: list[str]
    flops: int
    # How many fewer delegates there would be if this cause alone were gone.
    delegates_saved: int


def root_refusals(plan: PlanRecord) -> dict[str, list[Finding]]:
    """Returns, for each node outside Core ML, the findings that are the root causes of its placement."""
    nodes = {node.name: node for node in plan.nodes}
    roots: dict[str, list[Finding]] = {}
    for start in plan.nodes:
        trail, entered = [start], {start.name}
        while trail:
            node = trail[-1]
            waiting = [
                f.cause for f in node.refusals if f.cause in nodes and f.cause not in roots and f.cause not in entered
            ]
            if waiting:
                entered.add(waiting[0])
                trail.append(nodes[waiting[0]])
                continue
            found = [root for f in node.refusals for root in roots.get(f.cause or "") or [f]]
            roots.setdefault(trail.pop().name, list({f.rule: f for f in reversed(found)}.values()))
    return roots


def causes(plan: PlanRecord) -> list[Cause]:
    """Returns the causes, costliest first.

    A node that is outside because of another counts toward the other's cause.
    """
    roots = root_refusals(plan)
    groups: dict[tuple[str, Verdict], dict[str, tuple[NodePlan, Finding]]] = defaultdict(dict)
    for node in plan.nodes:
        for finding in roots[node.name]:
            groups[finding.rule, "cpu"].setdefault(node.name, (node, finding))
        for finding in node.findings:
            if finding not in node.refusals:
                groups[finding.rule, finding.verdict].setdefault(node.name, (node, finding))
    position = {node.name: i for i, node in enumerate(plan.nodes)}
    sources = [[position[name] for name in node.inputs] for node in plan.nodes]

    def saved(rule: str) -> int:
        inside = [all(finding.rule == rule for finding in roots[node.name]) for node in plan.nodes]
        return max(len(plan.partitions) - count_partitions(sources, inside), 0)

    found = []
    for (rule, verdict), members in groups.items():
        first, flops = next(iter(members.values()))[1], sum(node.flops for node, _ in members.values())
        found.append(
            Cause(rule, verdict, first.reason, first.help, list(members), flops, saved(rule) if verdict == "cpu" else 0)
        )
    return sorted(found, key=lambda c: (-c.delegates_saved, _SEVERITY.index(c.verdict), -c.flops, c.rule))
