"""A node's explanation as text."""

from __future__ import annotations

from engine.explanation.nodes import NodeExplanation
from engine.planning.records import Finding
from engine.planning.text import describe_state
from engine.text import plain, table

_LINKS_AT_EACH_END = 3
_MERGED_AWAY = "no op of its own: it became a constant, part of another op or a cast at the edge, or was not needed"


def describe_finding(finding: Finding) -> list[str]:
    rule = f"{finding.rule}{f' ({finding.case})' if finding.case else ''}"
    piece = (
        f", as a piece of {finding.decomposed_from}" if finding.decomposed_from and finding.verdict != "repair" else ""
    )
    lines = [f"{finding.verdict}: {rule}{piece}", f"  {finding.reason}"]
    lines += [f"  {'values' * (i == 0):9} {text} = {value}" for i, (text, value) in enumerate(finding.values.items())]
    lines += [f"  {'evidence':9} {e.grade}{f', {e.source}' if e.source else ''}" for e in finding.evidence]
    return lines + [f"  {label:9} {text}" for label, text in (("rule", finding.place), ("help", finding.help)) if text]


def _describe_mil_finding(finding: Finding) -> list[str]:
    """Formats an `eligible` finding on one line, since nearly every op has one."""
    if finding.verdict != "eligible":
        return describe_finding(finding)
    return [f"eligible: {finding.rule}{''.join(f' [{e.grade}]' for e in finding.evidence[:1])}: {finding.reason}"]


def describe_node(explanation: NodeExplanation) -> str:
    node = explanation.node
    place = f"runs in Core ML, in delegate {node.partition}" if node.placement == "coreml" else "runs on the CPU"
    method = "" if explanation.method == "forward" else f", in {explanation.method}"
    lines = [f"{node.name} ({node.op}) {place} at {explanation.target}{method}"]
    if node.source or node.module:
        lines.append("  --> " + ", ".join(filter(None, [node.source, node.module and f"in {node.module}"])))
    if node.code:
        lines.append(f"   |  {node.code}")
    for block in filter(None, _blocks(explanation)):
        lines += ["", *(f"  {line}" for line in block)]
    return plain("\n".join(lines))


def describe_pieces(whole: NodeExplanation, pieces: list[NodeExplanation]) -> str:
    """Describes a node of the user's graph that was decomposed into several."""
    node, text = whole.node, describe_node(whole)
    if not pieces:
        head = f"{node.name} ({node.op}) is decomposed at {whole.target}, and its pieces are placed separately"
        return "\n".join([plain(head), *text.splitlines()[1:]])
    rows = [[p.node.name, "CPU" if p.node.partition is None else f"delegate {p.node.partition}"] for p in pieces]
    return f"{text}\n\n  it is decomposed, and its pieces are placed separately:\n{plain(table(rows, '    '))}"


def _blocks(explanation: NodeExplanation) -> list[list[str]]:
    links = [
        f"  {k.node} is outside by {k.rule}: {k.reason}{f' ({k.source})' if k.source else ''}"
        for k in explanation.chain
    ]
    if len(links) > 2 * _LINKS_AT_EACH_END + 1:
        links[_LINKS_AT_EACH_END:-_LINKS_AT_EACH_END] = [f"  ... {len(links) - 2 * _LINKS_AT_EACH_END} more ..."]
    mil_ops = []
    for op in explanation.neural_engine:
        mil_ops.append(f"  {op.op} `{op.name}`: {op.status}{f', expected on {op.device}' * bool(op.device)}")
        # A node's ops often stay for the same reason.
        if (why := explanation.staying.get(op.name)) and (line := f"    why on the CPU: {why}") not in mil_ops:
            mil_ops.append(line)
        mil_ops += [f"    {line}" for finding in op.findings for line in _describe_mil_finding(finding)]
    mil_ops += [f"  {_MERGED_AWAY}"] * explanation.merged_away
    quiet = []
    for rule in explanation.checked:
        condition = rule.condition if len(rule.condition) <= 110 else f"{rule.condition[:107]}..."
        quiet.append(f"  {rule.rule}: false that {condition}")
        quiet += [f"      {'; '.join(f'{text} = {value}' for text, value in rule.values.items())}"] * bool(rule.values)
    return [
        *map(describe_finding, explanation.node.findings),
        links and ["because:", *links],
        *(describe_state(state).splitlines() for state in explanation.state),
        mil_ops and ["Neural Engine (predicted, not measured):", *mil_ops],
        quiet and ["rules that did not fire:", *quiet],
        explanation.notes,
    ]
