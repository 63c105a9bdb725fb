"""Why one node is where it is, and how a user's query finds nodes."""

from __future__ import annotations

import dataclasses
import fnmatch
from dataclasses import dataclass, field
from typing import Any

from engine.errors import EngineError, near_matches
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import Finding, NodePlan, QuietRule, StatePlan
from engine.reports.neural_engine.cpu_reasons import reasons_for_staying
from engine.reports.neural_engine.eligibility import Eligibility, MilOpPlan


@dataclass(frozen=True)
class Link:
    node: str
    rule: str
    reason: str
    source: str | None


@dataclass
class NodeExplanation:
    target: str
    node: NodePlan
    # The chain of nodes that forced it outside Core ML, from the nearest to the root cause.
    chain: list[Link] = field(default_factory=list)
    state: list[StatePlan] = field(default_factory=list)
    checked: list[QuietRule] = field(default_factory=list)
    neural_engine: list[MilOpPlan] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    method: str = "forward"
    # By MIL op, why one that the Neural Engine could run is expected on the CPU.
    staying: dict[str, str] = field(default_factory=dict)
    # Whether it is in a delegate, but the converted program has no op that was made from it.
    merged_away: bool = False
    # The nodes whose scales it follows, each with the reason for its scale.
    peaks: list[Link] = field(default_factory=list)
    # The casts of the delegate's inputs and outputs that `staying` cites.
    edge_casts: list[MilOpPlan] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        """Those on the node, and those on its MIL ops."""
        return [*self.node.findings, *(finding for op in self.neural_engine for finding in op.findings)]

    @property
    def rules(self) -> set[str]:
        """The rules that fired on it, and those that were checked and did not."""
        return {finding.rule for finding in self.findings} | {rule.rule for rule in self.checked}

    def to_dict(self) -> dict[str, Any]:
        whole = dataclasses.asdict(self)
        return whole.pop("node") | whole


class Explainer:
    def __init__(self, plan: Plan, eligibility: Eligibility | None = None) -> None:
        self.plan, self.nodes = plan, {node.name: node for node in plan.nodes}
        self.mil_ops: dict[str | None, list[MilOpPlan]] = {}
        self.staying: dict[str | None, dict[str, str]] = {}
        self.edge_casts: dict[str | None, dict[str, MilOpPlan]] = {}
        self.is_converted = eligibility is not None
        for delegate in eligibility.delegates if eligibility else ():
            reasons = reasons_for_staying(delegate)
            casts = {op.name: op for op in delegate.edge_casts}
            for op in delegate.ops:
                self.mil_ops.setdefault(op.node, []).append(op)
                if op.name in reasons:
                    self.staying.setdefault(op.node, {})[op.name] = reasons[op.name].reason
                    cited = {name: casts[name] for name in reasons[op.name].cited if name in casts}
                    self.edge_casts.setdefault(op.node, {}).update(cited)
        self.state: dict[str, list[StatePlan]] = {}
        for state in plan.state:
            for name in dict.fromkeys(use.node for use in state.uses):
                self.state.setdefault(name, []).append(state)

    def __call__(self, node: NodePlan, checked: list[QuietRule] | None = None) -> NodeExplanation:
        chain: dict[str, Link] = {}
        cause = next((finding.cause for finding in node.refusals if finding.cause), None)
        while cause in self.nodes and cause not in chain and cause != node.name and self.nodes[cause].refusals:
            source, finding = self.nodes[cause].source, self.nodes[cause].refusals[0]
            chain[cause] = Link(cause, finding.rule, finding.reason, source)
            cause = finding.cause
        # A rule that fired on the node is not repeated for its MIL ops.
        reported = {finding.rule for finding in node.findings}
        ops = [
            dataclasses.replace(op, findings=[f for f in op.findings if f.rule not in reported])
            for op in self.mil_ops.get(node.name, [])
        ]
        return NodeExplanation(
            self.plan.target,
            node,
            list(chain.values()),
            self.state.get(node.name, []),
            checked or [],
            ops,
            self.plan.notes,
            self.plan.method,
            self.staying.get(node.name, {}),
            self.is_converted and node.placement == "coreml" and not ops,
            [link for finding in node.findings if finding.follows_rescale for link in self._peak_of(finding)],
            list(self.edge_casts.get(node.name, {}).values()),
        )

    def _peak_of(self, follower: Finding) -> list[Link]:
        if (peak := self.nodes.get(follower.cause or "")) is None:
            return []
        own = (f for f in peak.findings if f.rule == follower.rule and f.rescales and not f.follows_rescale)
        return [Link(peak.name, follower.rule, next(own, follower).reason, peak.source)]


def _op_spellings(node: NodePlan) -> set[str]:
    found = {node.function} if node.function else set()
    for op in (node.op, *(finding.decomposed_from for finding in node.findings if finding.decomposed_from)):
        for parts in (op.split("."), op.replace("_copy.", ".").split(".")):
            found |= {".".join(parts[start:stop]) for start in (0, 1) for stop in (2, 3)}
    return found - {""}


def select_nodes(plans: list[Plan], query: str, rules: set[str]) -> list[list[NodePlan]]:
    """Returns, for each plan, the nodes that match a name, an op, a module path or file:line.

    `rules` are offered for a mistyped query too.
    """
    wanted = query.removeprefix("torch.ops.").removeprefix("./").replace("::", ".")

    def matches(node: NodePlan) -> bool:
        in_module = any(fnmatch.fnmatchcase(node.module, pattern) for pattern in (wanted, f"{wanted}.*"))
        source = f"/{node.source or ''}"
        at_line = bool(node.source) and (source.endswith(f"/{wanted}") or wanted.endswith(source))
        return wanted == node.name or wanted in _op_spellings(node) or in_module or at_line

    if any(found := [[node for node in plan.nodes if wanted and matches(node)] for plan in plans]):
        return found
    names = {name for plan in plans for node in plan.nodes for name in (node.name, node.module, *_op_spellings(node))}
    lines = {node.source.rpartition("/")[2] for plan in plans for node in plan.nodes if node.source}
    hint = near_matches(wanted.rpartition("/")[2], (names | lines | rules) - {""}) or "; `engine report` lists them all"
    raise EngineError(f"no node, op, module, line or rule matches {query!r}{hint}")
