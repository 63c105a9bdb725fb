"""Evaluates node and boundary rules over a graph, once for each distinct signature."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from engine.graph.facts.edges import Crossing
from engine.graph.facts.nodes import Call
from engine.graph.planning.records import Evidence, Finding
from engine.graph.planning.verdict_cache import RuleMemo
from engine.language.rules.format import Scope
from engine.language.rules.rulebook import Firing, Rulebook

REFUSING = ("cpu", "decompose")


def finding_of(firing: Firing, cause: str | None = None) -> Finding:
    rule, branch = firing.rule.rule, firing.branch
    evidence = [Evidence(item.grade, item.source) for item in rule.spec.evidence]
    # The help says how to remove a finding, which an applied optional conversion has already done.
    help_text = None if firing.verdict != rule.spec.verdict and firing.applied else branch.help
    finding = Finding(
        rule.id,
        branch.name,
        firing.verdict,
        firing.repaired if firing.applied and firing.verdict == "repair" else firing.reason,
        help_text,
        evidence,
        firing.match.shown() | firing.values,
        rule.place,
        cause,
        kind=firing.kind,
    )
    rewrites = rule.spec.verdict == "repair" and rule.spec.scope == "node" and rule.spec.applies.precision == "fp16"
    if firing.applied and (rule.spec.scale or rewrites):
        return replace(finding, for_float16="rescaled" if rule.spec.scale else "rewritten", scale=rule.spec.scale)
    return finding


def _is_missed_rewrite(firing: Firing) -> bool:
    """Whether an optional rewrite still fires at planning time. Then it was not made, so the `cpu` verdict stands."""
    spec = firing.rule.rule.spec
    return firing.applied and spec.verdict == "cpu" and bool(firing.branch.replace or spec.widen)


class RuleEvaluator:
    def __init__(self, rulebook: Rulebook) -> None:
        self.rulebook = rulebook
        self._memos: dict[Any, RuleMemo] = {}

    def node(self, call: Call, signature: Any) -> list[Firing]:
        firings = self._evaluate("node", call, call, signature)
        if firings and any(map(_is_missed_rewrite, firings)):
            firings = [
                f._replace(verdict=f.rule.rule.spec.verdict, applied=False) if _is_missed_rewrite(f) else f
                for f in firings
            ]
        return firings

    def crossing(self, crossing: Crossing, signature: Any) -> list[Firing]:
        """Returns the boundary rules that fire. `signature` is that of the call inside the partition."""
        value, call = crossing.crossing, crossing.inside
        key = signature, (call.reads + call.makes).index(value), value.folds, crossing.outside
        return self._evaluate("boundary", crossing, call, key)

    def _evaluate(self, scope: Scope, subject: Any, call: Call, signature: Any) -> list[Firing]:
        op = call.target_name
        if (memo := self._memos.get(signature)) is None:
            memo = self._memos[signature] = RuleMemo(self.rulebook.rules_for(scope, op))
        firings = memo.firings(call, lambda rule: self.rulebook.apply(rule, subject, op))
        # Sort into rule order, since the later of two conversions wins.
        return sorted(firings, key=lambda firing: self.rulebook.order[firing.rule]) if len(firings) > 1 else firings
