"""A node's explanation as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from engine.graph.planning.plan_text import describe_state
from engine.graph.planning.records import Finding, QuietRule
from engine.reports.explanation.nodes import Link, NodeExplanation
from engine.reports.neural_engine.eligibility import MilOpPlan
from engine.terminal import first_few, plain, table

_LINKS_AT_EACH_END = 3
_LISTED_OPS = 6
_CONDITION_WIDTH, _NEAR_WIDTH = 110, 200
_MERGED_AWAY = "no op of its own: it became a constant, part of another op or a cast at the edge, or was not needed"
DEVICE_NAMES = {"ane": "the Neural Engine", "cpu": "the CPU or the GPU"}


def describe_finding(
    finding: Finding, peaks: Sequence[Link] = (), brief: bool = False, unfolded: bool = False
) -> list[str]:
    """With `brief`, gives only what differs from one node to the next. With `unfolded`, gives all its evidence."""
    rule = f"{finding.rule}{f' ({finding.case})' if finding.case else ''}"
    piece = (
        f", as a piece of {finding.decomposed_from}" if finding.decomposed_from and finding.verdict != "repair" else ""
    )
    fields = [("cause", f"{peak.node}: {peak.reason}") for peak in peaks if peak.node == finding.cause]
    if not brief:
        fields += [("values" * (i == 0), f"{text} = {value}") for i, (text, value) in enumerate(finding.values.items())]
        evidence = finding.evidence if unfolded else finding.evidence[:1]
        fields += [("evidence", f"{e.grade}{f', {e.source}' if e.source else ''}") for e in evidence]
        fields += [(label, text) for label, text in (("rule", finding.place), ("help", finding.help)) if text]
    return [f"{finding.verdict}: {rule}{piece}", f"  {finding.reason}", *(f"  {k:9} {text}" for k, text in fields)]


def describe_node(
    explanation: NodeExplanation, unfolded: bool = False, named: Collection[str] = (), told: Collection[str] = ()
) -> str:
    """unfolded: lists all evidence, every MIL op, and every rule that did not fire.
    named: the rules to account for, whether they fired or not.
    told: the rules whose evidence and help the reader has just seen.
    """
    node = explanation.node
    place = f"runs in Core ML, in delegate {node.partition}" if node.placement == "coreml" else "runs on the CPU"
    method = "" if explanation.method == "forward" else f", in {explanation.method}"
    lines = [f"{node.name} ({node.op}) {place} at {explanation.target}{method}"]
    if node.source or node.module:
        lines.append("  --> " + ", ".join(filter(None, [node.source, node.module and f"in {node.module}"])))
    if node.code:
        lines.append(f"   |  {node.code}")
    blocks = [
        *(describe_finding(finding, explanation.peaks, finding.rule in told, unfolded) for finding in node.findings),
        _describe_chain(explanation.chain),
        *(describe_state(state).splitlines() for state in explanation.state),
        _describe_neural_engine(explanation, unfolded, named, told),
        *_describe_quiet_rules(explanation, unfolded, named),
        explanation.notes,
    ]
    for block in filter(None, blocks):
        lines += ["", *(f"  {line}" for line in block)]
    return plain("\n".join(lines))


def describe_pieces(whole: NodeExplanation, pieces: list[NodeExplanation], unfolded: bool = False) -> str:
    """Describes a node of the user's graph that was decomposed into several."""
    node, text = whole.node, describe_node(whole, unfolded)
    if not pieces:
        head = f"{node.name} ({node.op}) is decomposed at {whole.target}, and its pieces are placed separately"
        return "\n".join([plain(head), *text.splitlines()[1:]])
    rows = [[p.node.name, "CPU" if p.node.partition is None else f"delegate {p.node.partition}"] for p in pieces]
    return f"{text}\n\n  it is decomposed, and its pieces are placed separately:\n{plain(table(rows, '    '))}"


def describe_kinds(counts: Iterable[tuple[str, int]]) -> str:
    """Lists kinds of op with their counts, as in `2 mul, add`."""
    return first_few([f"{count} {kind}" if count > 1 else kind for kind, count in counts], _LISTED_OPS)


def _describe_chain(chain: list[Link]) -> list[str]:
    links = [f"  {k.node} is outside by {k.rule}: {k.reason}{f' ({k.source})' if k.source else ''}" for k in chain]
    if len(links) > 2 * _LINKS_AT_EACH_END + 1:
        links[_LINKS_AT_EACH_END:-_LINKS_AT_EACH_END] = [f"  ... {len(links) - 2 * _LINKS_AT_EACH_END} more ..."]
    return links and ["because:", *links]


def _describe_neural_engine(
    explanation: NodeExplanation, unfolded: bool, named: Collection[str], told: Collection[str]
) -> list[str]:
    """MIL ops with the same status, device and rules are described together."""
    groups: dict[object, list[MilOpPlan]] = {}
    for op in explanation.neural_engine:
        rules = [f.rule for f in op.findings if f.verdict != "eligible" or f.rule in named]
        groups.setdefault(op.name if unfolded else (op.status, op.device, *rules), []).append(op)
    lines = []
    for first, *others in groups.values():
        kinds = Counter(op.op for op in (first, *others))
        listed = describe_kinds(kinds.items())
        device = f", expected on {DEVICE_NAMES[first.device]}" if first.device else ""
        lines.append(f"  {listed if others else f'{first.op} `{first.name}`'}: {first.status}{device}")
        for op in (first, *others):
            # A node's ops often stay for the same reason.
            if (why := explanation.staying.get(op.name)) and (line := f"    why on the CPU: {why}") not in lines:
                lines.append(line)
        for finding in first.findings:
            if finding.verdict != "eligible":
                shown = finding if unfolded or finding.rule in named else replace(finding, values={})
                lines += [f"    {line}" for line in describe_finding(shown, (), finding.rule in told, unfolded)]
            elif unfolded or finding.rule in named:
                grade = "".join(f" [{each.grade}]" for each in finding.evidence[:1])
                lines.append(f"    eligible: {finding.rule}{grade}: {finding.reason}")
    lines += [f"  {_MERGED_AWAY}"] * explanation.merged_away
    return lines and ["Neural Engine (predicted, not measured):", *lines]


def _describe_quiet_rules(explanation: NodeExplanation, unfolded: bool, named: Collection[str]) -> list[list[str]]:
    asked = [rule for rule in explanation.checked if unfolded or rule.rule in named]
    others = (rule for rule in explanation.checked if rule not in asked)
    near = [f"  {rule.rule}: it needs {_shortened(rule.lacks, _NEAR_WIDTH)}" for rule in others if rule.lacks]
    quiet = [line for rule in asked for line in describe_quiet_rule(rule, whole=rule.rule in named)]
    why = "it is for other ops or another target, or it is off"
    why += ", or the node had already left Core ML" * (explanation.node.placement == "cpu")
    quiet += [f"  {rule}: not checked here; {why}" for rule in named if rule not in explanation.rules]
    return [near and ["rules that nearly fired:", *near], quiet and ["rules that did not fire:", *quiet]]


def describe_quiet_rule(rule: QuietRule, whole: bool = False) -> list[str]:
    condition = rule.condition if whole else _shortened(rule.condition, _CONDITION_WIDTH)
    values = "; ".join(f"{text} = {value}" for text, value in rule.values.items())
    return [f"  {rule.rule}: false that {condition}", *([f"      {values}"] if values else [])]


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
