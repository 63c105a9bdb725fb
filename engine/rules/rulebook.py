"""The rules in force for one lowering, indexed by op, and what they say of a subject."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from engine.conditions.frame import Frame
from engine.conditions.values import UNKNOWN, Size, Truth, all_of, truth
from engine.errors import LimitError, first_line
from engine.rules.compiled import Branch, CompiledRule, Language, compile_cost, compile_rule
from engine.rules.format import Scope, Verdict
from engine.rules.ruleset import RuleSet
from engine.rules.versions import Environment

# How the reason begins when the fault is the rule's own.
RULE_FAILED = "the rule failed"


@dataclass(frozen=True)
class Firing:
    """A rule that fired, with the values that made it."""

    rule: CompiledRule
    branch: Branch
    verdict: Verdict
    reason: str
    values: dict[str, str]
    # Whether the branch's conversion and passes are to be used.
    applied: bool = False


class Rulebook:
    def __init__(
        self,
        rules: RuleSet,
        language: Language,
        environment: Environment,
        fix: bool | Collection[str] = False,
        ignore: Collection[str] = (),
    ) -> None:
        self.environment, self.fix = environment, fix
        in_force = [rule for rule in rules if rule.id not in ignore and rule.spec.applies.holds(environment)]
        self.compiled = [part for rule in in_force for part in compile_rule(rule, language)]
        self.order = {rule: position for position, rule in enumerate(self.compiled)}
        costs = [compile_cost(cost, language) for cost in rules.costs]
        self._costs = {op: cost.flops for cost in costs for op in cost.ops}
        self._index: dict[tuple[Scope, str], list[CompiledRule]] = {}

    def rules_for(self, scope: Scope, op: str = "") -> list[CompiledRule]:
        if (scope, op) not in self._index:
            self._index[scope, op] = [rule for rule in self.compiled if rule.scope == scope and rule.covers(op)]
        return self._index[scope, op]

    def judge(self, scope: Scope, subject: Any, op: str = "", module: str = "") -> list[Firing]:
        """Every rule that fires, not only the first."""
        rules = self.rules_for(scope, op)
        return [firing for rule in rules if rule.covers_module(module) for firing in self.apply(rule, subject, op)]

    def why_quiet(self, rule: CompiledRule, subject: Any, op: str) -> tuple[str, dict[str, str]]:
        """For a rule that did not fire: the condition that was false, and the values that it read."""
        frame = Frame(subject, record=True)
        if rule.when and truth(rule.when(frame)) is False:
            return rule.when.source.text, frame.values()
        tests = [b.when for b in rule.branches if b.when and (b.ops is None or op in b.ops)]
        for test in tests:
            test(frame)
        return " or ".join(f"({test.source.text})" for test in tests), frame.values()

    def flops(self, subject: Any, op: str, elements: Any) -> int:
        """At the example's sizes."""
        try:
            count = self._costs[op](Frame(subject)) if op in self._costs else elements
        except (ArithmeticError, LookupError, TypeError):
            count = elements
        return int(count.example if isinstance(count, Size) else count if isinstance(count, int | float) else 0)

    def apply(self, rule: CompiledRule, subject: Any, op: str) -> list[Firing]:
        frame = Frame(subject)
        try:
            gate = truth(rule.when(frame)) if rule.when else True
            if gate is False:
                return []
            firings = []
            for branch in rule.branches:
                if branch.ops is None or op in branch.ops:
                    holds = all_of([gate, branch.when(frame)]) if branch.when else gate
                    if holds is not False:
                        firings.append(self._fire(rule, branch, subject, holds))
            return firings
        except LimitError:
            raise
        except Exception as error:
            return [_failure(rule, error)]

    def _fire(self, rule: CompiledRule, branch: Branch, subject: Any, holds: Truth) -> Firing:
        # Evaluated again with recording on, which keeps the common, quiet case cheap.
        frame, spec = Frame(subject, record=True), rule.rule.spec
        for condition in (rule.when, branch.when):
            if condition:
                condition(frame)
        values, reason = frame.values(), branch.reason(frame)
        if holds is UNKNOWN:
            unseen = "data that is not known at export" if "unknown" in values.values() else "size"
            reason += f" (depends on {unseen})"
        wanted = spec.verdict == "repair" or self.fix is True or (self.fix and spec.id in self.fix)
        applied = bool(wanted and (branch.convert or branch.passes or rule.rewrite))
        return Firing(rule, branch, "repair" if applied else spec.verdict, reason, values, applied)


def _failure(rule: CompiledRule, error: Exception) -> Firing:
    """A rule that cannot be evaluated takes the safe side, and says so."""
    verdict = rule.rule.spec.verdict
    branch = Branch(None, None, None, str, f"Correct the rule at {rule.rule.place}.", None, None)
    reason = f"{RULE_FAILED} on this node ({first_line(error)})"
    return Firing(rule, branch, verdict if verdict in ("cpu", "decompose") else "warn", reason, {})
