"""The page's table of nodes: what each row shows, and what it is filtered by."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from engine.graph.planning.causes import root_refusals
from engine.graph.planning.records import MEASURED, Finding, NodePlan
from engine.reports.explanation.explanation_text import describe_node, describe_quiet_rule
from engine.reports.neural_engine.eligibility import MilOpPlan
from engine.reports.saved_plan import MethodAnswers
from engine.terminal import plain

# The estimate does not tell Core ML's other devices apart. The last two are for nodes without a MIL op.
DEVICES = {"ane": "Neural Engine", "cpu": "CPU or GPU", "outside": "outside Core ML", "merged": "no op of its own"}
# The marks and their legend labels, most severe first.
FLOAT16_MARKS = {
    "spoiled": "at risk in float16",
    "float32": "kept in float32",
    "rescaled": "rescaled",
    "rewritten": "rewritten for float16",
}
# In place of a verdict: the rule is about a cast at the delegate's edge, beside which the node stays on the CPU.
EDGE = "edge"


class Tag(NamedTuple):
    verdict: str
    rule: str


@dataclass(frozen=True)
class Row:
    method: str
    node: NodePlan
    # Prefixed with the method's name if there are several methods.
    name: str
    mil_ops: list[MilOpPlan]
    # The findings on the node or its MIL ops, and the rules that forced it outside Core ML through other nodes.
    findings: dict[Tag, Finding]
    # The tags that are only a side effect of another node: of its place outside Core ML, or of its rescale.
    inherited: set[Tag]
    explanation: str
    # Why each of the other rules did not fire.
    quiet: list[str]
    # Why its MIL ops that the Neural Engine could run are expected on the CPU.
    staying: list[str]

    @property
    def eligibility(self) -> str:
        """The status of its worst MIL op."""
        statuses = {op.status for op in self.mil_ops}
        return next((status for status in ("not eligible", "no evidence", "eligible") if status in statuses), "")

    @property
    def devices(self) -> list[str]:
        """The devices expected to run it, by their share of its FLOPs. A plan from an earlier release names none."""
        if not self.mil_ops:
            return ["outside" if self.node.partition is None else "merged"]
        work = Counter[str]()
        for op in self.mil_ops:
            work[op.device or ""] += op.flops
        return [device for device, _ in work.most_common()]

    @property
    def float16(self) -> list[str]:
        marks = set(map(float16_mark, self.findings.values()))
        return [mark for mark in FLOAT16_MARKS if mark in marks]


def float16_mark(finding: Finding) -> str | None:
    if finding.verdict == "float32":
        return "float32"
    if finding.rule in MEASURED and finding.verdict == "warn":
        return "spoiled"
    return "rescaled" if finding.rescales else finding.for_float16


def objections(op: MilOpPlan) -> dict[Tag, Finding]:
    return {Tag(finding.verdict, finding.rule): finding for finding in op.findings if finding.verdict != "eligible"}


def rows_of(method: MethodAnswers, among_others: bool) -> Iterator[Row]:
    plan, roots = method.plan, root_refusals(method.plan)
    mil_ops = defaultdict(list)
    for op in method.eligibility.ops if method.eligibility else ():
        mil_ops[op.node].append(op)
    for node, explanation in zip(plan.nodes, method.explain(plan.nodes), strict=True):
        # Of two findings with one tag, the later one is kept.
        ordered = sorted(node.findings, key=lambda finding: not finding.follows_rescale)
        own = {Tag("cpu" if f in node.refusals else f.verdict, f.rule): f for f in ordered}
        converted = {tag: finding for op in mil_ops[node.name] for tag, finding in objections(op).items()}
        causes = {Tag("cpu", finding.rule): finding for finding in roots[node.name]}
        edges = {Tag(EDGE, finding.rule): finding for op in explanation.edge_casts for finding in op.exclusions}
        yield Row(
            plan.method,
            node,
            f"{plan.method}/{node.name}" if among_others else node.name,
            mil_ops[node.name],
            causes | converted | own | edges,
            {tag for tag in causes if tag not in own or own[tag].cause}
            | {tag for tag, finding in own.items() if finding.follows_rescale},
            describe_node(explanation),
            [plain("\n".join(describe_quiet_rule(rule))) for rule in explanation.checked],
            list(dict.fromkeys(explanation.staying.values())),
        )
