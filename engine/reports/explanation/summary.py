"""The explanations of several nodes as one answer: what needs attention first, and a line for the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from engine.graph.planning.causes import SEVERITY, is_routine, variant_key
from engine.reports.explanation.explanation_text import DEVICE_NAMES, describe_kinds, describe_node
from engine.reports.explanation.nodes import NodeExplanation
from engine.terminal import counted, first_few, plain

_LISTED_NODES = 3
_LISTED_RULES = 6
# Repairs are described only while the answer has fewer nodes than this. Anything more urgent always is.
_DESCRIBED_NODES = 3
_NOTHING_TO_SAY = len(SEVERITY), True


def describe_nodes(found: list[NodeExplanation], unfolded: bool = False, named: Collection[str] = ()) -> str:
    """With `unfolded`, every node is described in full, in the order of the graph."""
    notes = plain("\n".join(dict.fromkeys(note for each in found for note in each.notes)))
    found = [replace(each, notes=[]) for each in found]
    if unfolded or len(found) == 1:
        parts = [describe_node(each, unfolded, named) for each in found]
    else:
        parts = _describe_folded(found, named)
    return "\n\n".join(filter(None, [*parts, notes]))


def _describe_folded(found: list[NodeExplanation], named: Collection[str]) -> list[str]:
    groups: dict[object, list[NodeExplanation]] = {}
    rest = []
    for each in sorted(found, key=lambda each: (_urgency(each), bool(each.peaks))):
        if _urgency(each) < _NOTHING_TO_SAY or not each.rules.isdisjoint(named):
            groups.setdefault(_likeness(each, named), []).append(each)
        else:
            rest.append(each)
    parts, told, buffers = list[str](), set[str](), set[tuple[str, str]]()
    quoted: set[str | None] = set()
    repaired: list[NodeExplanation] = []
    for first, *others in groups.values():
        is_repair = first.node.placement == "coreml" and _urgency(first)[0] >= SEVERITY.index("decompose")
        if is_repair and len(parts) >= _DESCRIBED_NODES and first.rules.isdisjoint(named):
            repaired += [first, *others]
            continue
        states = [state for state in first.state if (first.method, state.name) not in buffers]
        ops = [op for op in first.neural_engine if any(f.verdict != "eligible" or f.rule in named for f in op.findings)]
        routine = {finding.rule for finding in first.node.findings if is_routine(first.node, finding)} - {*named}
        node = replace(first.node, code=None) if first.node.source in quoted else first.node
        shown = replace(first, node=node, state=states, neural_engine=ops, merged_away=False)
        parts.append(describe_node(shown, named=[rule for rule in named if rule in first.rules], told=told | routine))
        if others:
            alike = first_few([_name(each) for each in others], _LISTED_NODES)
            more = counted(len(others), "more node")
            more += ", not all with this scale" * any(_scales(each) != _scales(first) for each in others)
            parts[-1] += plain(f"\n\n  the same rules hold for {more}: {alike}")
        quoted.add(node.source)
        told |= {finding.rule for finding in first.findings}
        buffers |= {(first.method, state.name) for state in states}
    unseen = [f"{rule} was checked on none of these nodes" for rule in named if all(rule not in e.rules for e in found)]
    lines = _describe_repaired(repaired) + _describe_rest(rest, bool(parts))
    lines += ["  --all explains each node, and --rule ID says why a rule did not fire"] * bool(lines)
    return [*parts, plain("\n".join(lines + unseen))]


def _scales(explanation: NodeExplanation) -> set[float | None]:
    return {finding.scale for finding in explanation.node.findings}


def _name(explanation: NodeExplanation) -> str:
    return f"{explanation.method}/" * (explanation.method != "forward") + explanation.node.name


def _urgency(explanation: NodeExplanation) -> tuple[int, bool]:
    """Lower is more urgent. Of equal verdicts, a cause comes before its effects, and a routine repair last."""
    node = explanation.node
    ranks = [
        (0 if f in node.refusals else SEVERITY.index(f.verdict), bool(f.cause) or is_routine(node, f))
        for f in explanation.findings
        if f.verdict != "eligible"
    ]
    return min(ranks, default=(0, True) if node.placement == "cpu" else _NOTHING_TO_SAY)


def _likeness(explanation: NodeExplanation, named: Collection[str]) -> object:
    """Nodes that are alike in this differ only in their numbers and names, as those of repeated layers do."""
    node = explanation.node
    findings = {
        (f.verdict, f.rule, variant_key(node, replace(f, scale=None)), f.follows_rescale)
        for f in explanation.findings
        if f.verdict != "eligible" or f.rule in named
    }
    quiet = {(rule.rule, rule.condition) for rule in explanation.checked if rule.rule in named}
    return node.placement, frozenset(findings), frozenset(quiet)


def _describe_repaired(repaired: list[NodeExplanation]) -> list[str]:
    rules = Counter(rule for each in repaired for rule in dict.fromkeys(f.rule for f in each.node.findings))
    listed = ", ".join(f"{rule} ({count:,})" for rule, count in rules.most_common())
    return [f"{counted(len(repaired), 'more node')} in Core ML with a repair: {listed}"] * bool(repaired)


def _describe_rest(rest: list[NodeExplanation], follows_others: bool) -> list[str]:
    if not rest:
        return []
    kinds = Counter(each.node.op.split(".")[:2][-1].removesuffix("_copy") for each in rest)
    listed = describe_kinds(kinds.most_common())
    subject = counted(len(rest), "other node" if follows_others else "node")
    devices = {op.device for each in rest for op in each.neural_engine}
    where = " and on ".join(name for device, name in DEVICE_NAMES.items() if device in devices)
    lines = [f"{subject} in Core ML with no finding{f', expected on {where}' * bool(where)}: {listed}"]
    near = dict.fromkeys(rule.rule for each in rest for rule in each.checked if rule.lacks)
    return lines + [f"  rules that nearly fired: {first_few(list(near), _LISTED_RULES)}"] * bool(near)
