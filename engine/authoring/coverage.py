"""Records which parts of a rule its tests have reached, and how near its quiet examples come to firing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from engine.backend.coreml.vocabulary import LANGUAGE
from engine.language.patterns.parser import Either, Items, Op, Pattern
from engine.language.rules.compiled_rule import Branch, CompiledRule
from engine.language.rules.compiler import compile_rule
from engine.language.rules.format import ANY_OP
from engine.language.rules.rule_file import Rule
from engine.language.rules.rulebook import Firing, Rulebook
from engine.language.rules.ruleset import RuleSet


class Reached(NamedTuple):
    """One way in which a rule fired."""

    op: str
    case: str | None
    # The parts of its pattern that matched.
    parts: tuple[str, ...]

    @classmethod
    def by(cls, firing: Firing, op: str) -> Reached:
        return cls(op, firing.branch.name, tuple(sorted(set(firing.match.parts))))


class Coverage:
    """Of a rule's `replace` and `convert`. Its other parts need only the examples that a bundled rule must have."""

    def __init__(self, rule: Rule, rules: RuleSet) -> None:
        self.compiled = compiled = compile_rule(rule, rules, LANGUAGE)[0]
        self.repairs = [branch for branch in compiled.branches if branch.replace or branch.convert]
        self.reached: set[Reached] = set()
        definitions = rules.definitions_for(rule.file)
        names = [name for written in rule.spec.ops if written != ANY_OP for name in definitions.members(written)]
        # By each op's name as the rule writes it: the overloads of it that a repair is for.
        self.ops = {name: [op for op in sorted(LANGUAGE.resolve(name)) if self._is_repaired(op)] for name in names}
        self.ops = {name: overloads for name, overloads in self.ops.items() if overloads}
        self.parts = [op for branch in self.repairs for form in branch.match for op in _ops_in(form.pattern)]

    def _is_repaired(self, op: str) -> bool:
        return self.compiled.covers(op) and any(branch.ops is None or op in branch.ops for branch in self.repairs)

    def unreached_ops(self) -> list[str]:
        seen = {each.op for each in self.reached}
        return [name for name, overloads in self.ops.items() if seen.isdisjoint(overloads)]

    def unreached(self) -> list[str]:
        cases, parts = {each.case for each in self.reached}, {part for each in self.reached for part in each.parts}
        missing = [f"the op {name}" for name in self.unreached_ops()]
        missing += [f"the case {b.name}" if b.name else "its repair" for b in self.repairs if b.name not in cases]
        return missing + [
            f"the spelling `{text}`" for text in dict.fromkeys(p.text for p in self.parts) if text not in parts
        ]


def _ops_in(pattern: Pattern) -> Iterator[Op]:
    if isinstance(pattern, Op):
        yield pattern
    inner = pattern.choices if isinstance(pattern, Either) else pattern.items if isinstance(pattern, Items) else ()
    for each in [*pattern.args, *pattern.kwargs.values()] if isinstance(pattern, Op) else inner:
        yield from _ops_in(each)


class RuleObserver:
    """A Rulebook's observer, which watches one rule."""

    def __init__(self, rule_id: str, counts_misses: bool = False) -> None:
        self._rule_id, self._counts_misses = rule_id, counts_misses
        self.reached: list[Reached] = []
        self.applied: list[Firing] = []
        # The reasons of evaluations that raised.
        self.errors: list[str] = []
        # For each case that was evaluated on one of its ops, the fewest clauses that were false.
        self.misses: dict[str | None, int] = {}

    def __call__(
        self, rulebook: Rulebook, rule: CompiledRule, subject: Any, op: str, point: str | None, firings: list[Firing]
    ) -> None:
        if rule.rule.id != self._rule_id:
            return
        self.errors += [firing.reason for firing in firings if firing.kind == "rule_failed"]
        self.applied += (applied := [firing for firing in firings if firing.applied])
        self.reached += [Reached.by(firing, op) for firing in applied]
        for branch in rule.branches if self._counts_misses else ():
            if (count := rulebook.false_clauses(rule, branch, subject, op, point)) is not None:
                self.misses[branch.name] = min(count, self.misses.get(branch.name, count))


def can_be_missed(rule: CompiledRule, branch: Branch) -> bool:
    """A case has no near miss if it fires on every call of its ops, or if another case fires wherever it does not."""
    conditions = [when.source.text.strip() for when in (rule.when, branch.when) if when]
    others = {other.when.source.text.strip() for other in rule.branches if other.when and other.ops == branch.ops}
    conditions = [text for text in conditions if not {f"not {text}", text.removeprefix("not ")} & (others - {text})]
    has_inner_ops = any(len(list(_ops_in(form.pattern))) > 1 for form in branch.match)
    return has_inner_ops or any(text != "True" for text in conditions)
