"""A plan's findings grouped by cause, and what each cause costs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from engine.graph.planning.cut import count_partitions
from engine.graph.planning.records import (
    DELEGATE_SIZE,
    MEASURED,
    PASS_CHANGES_VALUES,
    PASS_CRASH,
    TRIAL,
    Finding,
    NodePlan,
    PlanRecord,
)
from engine.language.rules.format import Verdict

SEVERITY = ("cpu", "warn", "not_ane", "float32", "decompose", "repair")
_FOUND_BY_TRYING = (TRIAL, PASS_CRASH, PASS_CHANGES_VALUES)
_NEVER_ROUTINE = (*MEASURED, *_FOUND_BY_TRYING, DELEGATE_SIZE)


@dataclass
class Variant:
    """The nodes of a cause that have one reason: one case of a rule, or one scale."""

    reason: str
    help: str | None
    # The node that the reason speaks of: for a rescale, the one with the peak.
    node: str
    nodes: list[str]


@dataclass
class Cause:
    rule: str
    verdict: Verdict
    # The reason and the help of its first variant.
    reason: str
    help: str | None
    nodes: list[str]
    flops: int
    # How many fewer delegates there would be if this cause alone were gone.
    delegates_saved: int
    # Whether it is a rule's repair that holds for any input, and so needs no attention.
    routine: bool
    # The one with the most nodes comes first.
    variants: list[Variant]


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
    groups: dict[tuple[str, Verdict], list[tuple[NodePlan, Finding]]] = defaultdict(list)
    for node in plan.nodes:
        for finding in roots[node.name]:
            groups[finding.rule, "cpu"].append((node, finding))
        for finding in node.findings:
            if finding not in node.refusals:
                groups[finding.rule, finding.verdict].append((node, finding))
    position = {node.name: i for i, node in enumerate(plan.nodes)}
    sources = [[position[name] for name in node.inputs] for node in plan.nodes]

    def saved(rule: str) -> int:
        inside = [all(finding.rule == rule for finding in roots[node.name]) for node in plan.nodes]
        # The plan may have more partitions, since it also cuts for size.
        now = count_partitions(sources, [node.placement == "coreml" for node in plan.nodes])
        return max(now - count_partitions(sources, inside), 0)

    found = []
    for (rule, verdict), members in groups.items():
        variants = _variants(members)
        flops = {node.name: node.flops for node, _ in members}
        delegates = saved(rule) if verdict == "cpu" else 0
        routine = verdict != "cpu" and all(is_routine(node, finding) for node, finding in members)
        first, total = variants[0], sum(flops.values())
        found.append(Cause(rule, verdict, first.reason, first.help, list(flops), total, delegates, routine, variants))
    return sorted(found, key=lambda c: (-c.delegates_saved, c.routine, SEVERITY.index(c.verdict), -c.flops, c.rule))


def _variants(members: list[tuple[NodePlan, Finding]]) -> list[Variant]:
    groups: dict[object, list[tuple[NodePlan, Finding]]] = defaultdict(list)
    for node, finding in members:
        groups[variant_key(node, finding)].append((node, finding))
    by_reason: dict[str, Variant] = {}
    for group in groups.values():
        node, finding = min(group, key=lambda pair: pair[1].follows_rescale or pair[1] not in pair[0].findings)
        variant = by_reason.setdefault(finding.reason, Variant(finding.reason, finding.help, node.name, []))
        variant.nodes = list(dict.fromkeys(variant.nodes + [member.name for member, _ in group]))
    return sorted(by_reason.values(), key=lambda variant: -len(variant.nodes))


def variant_key(node: NodePlan, finding: Finding) -> object:
    """Findings of one rule with equal keys differ at most in the sizes and the names that they quote."""
    if finding.rescales:
        # The plans of earlier releases do not name the peak.
        return (finding.cause or finding.reason) if finding.follows_rescale else node.name
    return finding.reason if finding.rule in _FOUND_BY_TRYING else (finding.case, finding.scale)


def is_routine(node: NodePlan, finding: Finding) -> bool:
    is_repair = finding.verdict == "repair" or (finding.verdict == "decompose" and node.placement == "coreml")
    return is_repair and finding.rule not in _NEVER_ROUTINE and not finding.rescales
