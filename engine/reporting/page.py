"""`engine report`: a plan as one HTML file that needs no network."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jinja2

from engine.planning.causes import causes, root_refusals
from engine.planning.eligibility import PREDICTION, Eligibility
from engine.planning.explanation import NodeExplanation
from engine.planning.plan import NodePlan, Plan
from engine.reporting.explanation import describe_node
from engine.reporting.text import counted, share

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("engine.reporting"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.globals.update(share=share, counted=counted)


@dataclass
class Stretch:
    """A delegate, or the ops on the CPU between two delegates."""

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
        stretches.append(Stretch(nodes[0].partition, nodes, [rule for rule, _ in rules.most_common()]))
    return stretches


def render_page(title: str, plan: Plan, explanations: list[NodeExplanation], eligibility: Eligibility | None) -> str:
    stretches, roots = stretches_of(plan), root_refusals(plan)
    stretch_of = {node.name: number for number, stretch in enumerate(stretches) for node in stretch.nodes}
    # Layers repeat, so each distinct paragraph of the explanations is stored once.
    paragraphs: dict[str, int] = {}
    rows: list[dict[str, Any]] = []
    for explanation in explanations:
        node, statuses = explanation.node, {op.status for op in explanation.neural_engine}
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
                "stretch": stretch_of[node.name],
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
        title=title,
        plan=plan,
        summary=plan.summary,
        stretches=stretches,
        causes=causes(plan),
        ane=eligibility.summary() if eligibility and eligibility.ops else None,
        ane_findings=sorted(ane_findings.items()),
        prediction=PREDICTION,
        data={"rows": rows, "paragraphs": list(paragraphs)},
    )
