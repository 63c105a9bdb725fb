"""Adds what was found while a delegate was converted to its method's plan."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from engine.coreml.guards import Outcome, Place
from engine.coreml.tracing import NodeFinder
from engine.planning.plan import Plan
from engine.planning.records import Finding, QuietRule


def node_at(place: Place, finder: NodeFinder) -> str | None:
    return finder.find(place.name, [place.handle])


def with_outcome(plan: Plan, number: int, outcome: Outcome, finder: NodeFinder) -> Plan:
    """What cannot be traced to a node is told of the delegate's last."""
    partition = plan.partitions[number]
    found: dict[str, dict[object, Finding]] = defaultdict(dict)
    for place, finding in outcome.findings:
        # A pass may run several times, and a node may become several ops.
        key = finding.rule, finding.case, finding.draft and finding.draft["id"]
        found[node_at(place, finder) or partition.nodes[-1]].setdefault(key, finding)
    partition = replace(
        partition,
        skipped_passes=sorted({*partition.skipped_passes, *outcome.skipped}),
        added_passes=list(dict.fromkeys(partition.added_passes + outcome.added)),
    )
    return replace(
        plan,
        nodes=[
            replace(n, findings=[*n.findings, *found[n.name].values()]) if n.name in found else n for n in plan.nodes
        ],
        partitions=[partition if each.id == number else each for each in plan.partitions],
        notes=plan.notes + [f"Delegate {number}: {note}." for note in outcome.notes],
    )


def with_quiet_guards(
    quiet: dict[str, list[QuietRule]], outcome: Outcome, finder: NodeFinder
) -> dict[str, list[QuietRule]]:
    fired = {(node_at(place, finder), finding.rule) for place, finding in outcome.findings}
    added: dict[str | None, dict[str, QuietRule]] = defaultdict(dict)
    for place, rule in outcome.quiet:
        if (node := node_at(place, finder), rule.rule) not in fired:
            added[node].setdefault(rule.rule, rule)
    return {node: [*rules, *added[node].values()] for node, rules in quiet.items()}


def describe_place(plan: Plan, number: int, place: Place, finder: NodeFinder) -> str:
    name = node_at(place, finder)
    if node := next((node for node in plan.nodes if node.name == name), None):
        return f"{node.name} ({node.op})" + (f" at {node.source}" if node.source else "")
    return f"delegate {number} of {plan.method}"
