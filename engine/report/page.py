"""`engine report`: a plan as one HTML file that needs no network."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from engine.ane.eligibility import PREDICTION
from engine.explanation.text import describe_node
from engine.planning.causes import causes, root_refusals
from engine.planning.plan import Plan
from engine.planning.records import NodePlan
from engine.saved_plan import SavedPlan
from engine.text import counted, share

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("engine.report"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.globals.update(share=share, counted=counted)


@dataclass
class Stretch:
    """A delegate, or the ops on the CPU between two delegates."""

    method: str
    partition: int | None
    nodes: list[NodePlan]
    # The rules that put a CPU stretch there, the commonest first.
    rules: list[str]

    @property
    def flops(self) -> int:
        return sum(node.flops for node in self.nodes)


def stretches_of(plan: Plan) -> list[Stretch]:
    """In running order. A CPU op is drawn just after the last delegate that it waits for."""
    turns: dict[str, int] = {}
    for node in plan.nodes:
        waits_for = max((turns[name] for name in node.inputs), default=0)
        turns[node.name] = waits_for + waits_for % 2 if node.partition is None else 2 * node.partition + 1
    roots, stretches = root_refusals(plan), []
    for _, group in itertools.groupby(sorted(plan.nodes, key=lambda n: turns[n.name]), key=lambda n: turns[n.name]):
        nodes = list(group)
        rules = Counter(finding.rule for node in nodes for finding in roots[node.name])
        stretches.append(Stretch(plan.method, nodes[0].partition, nodes, [rule for rule, _ in rules.most_common()]))
    return stretches


def _as_one(plans: list[Plan]) -> Plan:
    """Several methods in one plan, with each node's name led by its method's."""
    if len(plans) == 1:
        return plans[0]
    nodes = []
    for plan in plans:
        named = {node.name: f"{plan.method}/{node.name}" for node in plan.nodes}
        for node in plan.nodes:
            findings = [replace(finding, cause=named.get(finding.cause or "")) for finding in node.findings]
            nodes.append(
                replace(node, name=named[node.name], inputs=[named[n] for n in node.inputs], findings=findings)
            )
    return replace(
        plans[0],
        nodes=nodes,
        partitions=[partition for plan in plans for partition in plan.partitions],
        state=[replace(state, name=f"{plan.method}/{state.name}") for plan in plans for state in plan.state],
        notes=list(dict.fromkeys(note for plan in plans for note in plan.notes)),
    )


def render_page(saved: SavedPlan) -> str:
    plan, eligibility = _as_one(saved.plans), saved.eligibility()
    roots = root_refusals(plan)
    explanations = [each for method in saved.methods for each in method.explain(method.plan.nodes)]
    stretches = [stretch for each in saved.plans for stretch in stretches_of(each)]
    stretch_of = {id(node): number for number, stretch in enumerate(stretches) for node in stretch.nodes}
    # Layers repeat, so each distinct paragraph of the explanations is stored once.
    paragraphs: dict[str, int] = {}
    rows: list[dict[str, Any]] = []
    for node, explanation in zip(plan.nodes, explanations, strict=True):
        statuses = {op.status for op in explanation.neural_engine}
        findings = node.findings + [
            f for op in explanation.neural_engine for f in op.findings if f.verdict != "eligible"
        ]
        rows.append(
            {
                "name": node.name,
                "op": node.op,
                "module": node.module,
                "source": node.source or "",
                "delegate": node.partition,
                "stretch": stretch_of[id(explanation.node)],
                "flops": node.flops,
                "verdicts": list(dict.fromkeys(finding.verdict for finding in findings)),
                "rules": list(dict.fromkeys(finding.rule for finding in findings + roots[node.name])),
                "ane": next((s for s in ("not eligible", "no evidence", "eligible") if s in statuses), ""),
                "text": [
                    paragraphs.setdefault(part, len(paragraphs)) for part in describe_node(explanation).split("\n\n")
                ],
            }
        )
    ane_findings = Counter(
        (f.verdict, f.rule, f.evidence[0].grade if f.evidence else "")
        for op in (eligibility.ops if eligibility else ())
        for f in op.findings
        if f.verdict != "eligible"
    )
    return _TEMPLATES.get_template("report.html").render(
        title=saved.model,
        notes=plan.notes + saved.notes,
        several=len(saved.methods) > 1,
        plan=plan,
        summary=plan.summary,
        stretches=stretches,
        causes=[cause for each in saved.plans for cause in causes(each)],
        ane=eligibility.summary() if eligibility and eligibility.ops else None,
        ane_findings=sorted(ane_findings.items()),
        prediction=PREDICTION,
        data={"rows": rows, "paragraphs": list(paragraphs)},
    )
