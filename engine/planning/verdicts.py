"""Node rules over a graph. Calls with one signature are judged once."""

from __future__ import annotations

from typing import Any

from engine.facts.nodes import Call
from engine.planning.plan import Evidence, Finding
from engine.rules.compiled import CompiledRule
from engine.rules.rulebook import Firing, Rulebook

REFUSING = ("cpu", "decompose")


def finding_of(firing: Firing, cause: str | None = None) -> Finding:
    rule, branch = firing.rule.rule, firing.branch
    evidence = [Evidence(item.grade, item.source) for item in rule.spec.evidence]
    # Help says how to get rid of a finding, and an optional conversion has done that.
    help_text = None if firing.verdict != rule.spec.verdict and firing.applied else branch.help
    return Finding(
        rule.id, branch.name, firing.verdict, firing.reason, help_text, evidence, firing.values, rule.place, cause
    )


class NodeJudge:
    def __init__(self, book: Rulebook) -> None:
        self.book = book
        # By signature: what fired on it alone, and the rules that must see each node.
        self._known: dict[Any, tuple[list[Firing], list[CompiledRule]]] = {}

    def __call__(self, call: Call, signature: Any) -> list[Firing]:
        op, graph = call.target_name, call.graph
        if signature not in self._known:
            shared, particular = [], []
            for rule in self.book.rules_for("node", op):
                before = graph.context_reads
                firings = None if rule.rule.spec.modules else self.book.apply(rule, call, op)
                if firings is not None and graph.context_reads == before:
                    shared += firings
                else:
                    particular.append(rule)
            self._known[signature] = shared, particular
        shared, particular = self._known[signature]
        rules = [rule for rule in particular if rule.covers_module(call.module_path)]
        firings = shared + [firing for rule in rules for firing in self.book.apply(rule, call, op)]
        if any(firing.applied and firing.branch.replaces_converter for firing in firings):
            return [firing for firing in firings if not firing.rule.rule.spec.unless_converted]
        return firings
