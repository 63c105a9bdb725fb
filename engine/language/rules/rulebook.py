"""The rules in force for one lowering, indexed by op, and their evaluation."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from engine.errors import LimitError, first_line
from engine.language.expressions.frame import Frame, OutOfSteps
from engine.language.expressions.unknowns import UNKNOWN, Size, Truth, all_of, truth
from engine.language.expressions.vocabulary import FLOAT_DTYPES
from engine.language.patterns.matcher import Match, Matched, Matcher
from engine.language.rules.compiled_rule import Branch, CompiledRule
from engine.language.rules.compiler import Language, compile_entry, compile_rule, compile_time
from engine.language.rules.format import Backend, ChargesSpec, Scope, Verdict
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.time_estimates import estimate
from engine.language.rules.versions import Environment

# What a finding reports: what its rule is for, an error in the rule, or a repair left out for its wrong values.
Kind = Literal["fired", "rule_failed", "repair_rejected"]
_NO_MATCH = Match()
# How many ops of a pattern make a near match. Many bundled ones end in the same two, such as a scaled product.
_NEAR_BUNDLED, _NEAR_OWN = 3, 2


class Firing(NamedTuple):
    """A rule that fired, with the values that its condition read."""

    rule: CompiledRule
    branch: Branch
    verdict: Verdict
    reason: str
    values: dict[str, str]
    # Whether the branch's repair is to be made.
    applied: bool = False
    match: Match = _NO_MATCH
    kind: Kind = "fired"
    # What to show in place of the reason if the repair is made.
    repaired: str = ""

    def subject(self, node: Any, convert: Callable[[Any], Any]) -> Matched:
        """Returns the subject for its `replace:`, with each bound value converted by `convert`."""
        return Matched(node, {name: convert(self.match.names.get(name)) for name in self.rule.bound})


class Rulebook:
    def __init__(
        self,
        rules: RuleSet,
        language: Language,
        environment: Environment,
        fix: bool | Collection[str] = False,
        ignore: Collection[str] = (),
    ) -> None:
        self.environment, self.fix, self.ignore = environment, fix, ignore
        in_force = [rule for rule in rules if rule.id not in ignore and rule.spec.applies.holds(environment)]
        in_force = [rule for rule in in_force if not rule.spec.needs_fix or self.fixes(rule.id)]
        # These are about weights, and are not evaluated on nodes.
        self.weight_rules = [rule for rule in in_force if rule.spec.weights]
        in_force = [rule for rule in in_force if not rule.spec.weights]
        parts = (part for rule in in_force for part in compile_rule(rule, rules, language))
        self.compiled = [_with_cases_in_force(part, environment) for part in parts]
        self.order = {rule: position for position, rule in enumerate(self.compiled)}
        costs = [compile_entry(cost, rules, language) for cost in rules.costs]
        self._costs = {op: cost.expression for cost in costs if cost.expression for op in cost.ops}
        self._times, self._files = [compile_time(time, rules, language) for time in rules.times], rules.files
        self._transparent = [compile_entry(entry, rules, language) for entry in rules.transparent]
        self._index: dict[tuple[Scope, str], list[CompiledRule]] = {}
        # For testing rules: it is shown each evaluation, with the arguments and the result of `apply`.
        self.observer: Callable[..., None] | None = None

    def only(self, rule_id: str) -> Rulebook:
        """A copy with this one rule in force."""
        alone = copy.copy(self)
        alone.compiled, alone._index = [rule for rule in self.compiled if rule.rule.id == rule_id], {}
        return alone

    def rules_for(self, scope: Scope, op: str = "") -> list[CompiledRule]:
        """The rules for this op, without the guards on passes."""
        if (scope, op) not in self._index:
            self._index[scope, op] = [r for r in self.compiled if r.scope == scope and r.covers(op) and not r.points]
        return self._index[scope, op]

    def fixes(self, rule_id: str) -> bool:
        return self.fix is True or bool(self.fix and rule_id in self.fix)

    def guards(self, point: str) -> list[CompiledRule]:
        """Returns the rules that are evaluated before a pass, before partitioning or before saving."""
        return [rule for rule in self.compiled if point in rule.points]

    def evaluate(self, scope: Scope, subject: Any, op: str = "", module: str = "") -> list[Firing]:
        """Returns every rule that fires, not only the first."""
        rules = self.rules_for(scope, op)
        return [firing for rule in rules if rule.covers_module(module) for firing in self.apply(rule, subject, op)]

    def builds(self, call: Any) -> bool:
        """Whether a rule's `convert` builds this call by itself, without coremltools' converter."""
        op = str(call.op)
        rules = [rule for rule in self.rules_for("node", op) if any(b.replaces_converter for b in rule.branches)]
        rules = [rule for rule in rules if not rule.rule.spec.modules or rule.covers_module(call.module)]
        return any(f.applied and f.branch.replaces_converter for rule in rules for f in self.apply(rule, call, op))

    def why_not_fired(
        self, rule: CompiledRule, subject: Any, op: str, point: str | None = None
    ) -> tuple[str, dict[str, str], str | None]:
        """For a rule that did not fire: the condition that was false, the values that it read, and the one thing that
        it lacks if it nearly fired."""
        branches = _branches(rule, op, point)
        matcher = self._matcher(rule, subject)
        found = [(b, match) for b in branches for match in itertools.islice(_matches(matcher, b, subject), 1)]
        if not found:
            forms = dict.fromkeys(form.text for branch in branches for form in branch.match)
            ended = matcher.nearest_miss()
            least = _NEAR_BUNDLED if rule.rule.bundled else _NEAR_OWN
            is_near = matcher.nearest is not None and len(matcher.nearest[0].nodes) >= least
            lacks = f"{ended['then wanted']}, where it found {ended['but found']}" if is_near else None
            return f"it matches {' or '.join(forms)}" if ended else "", ended, lacks
        tests, values = [], dict[str, str]()
        lacks = next(filter(None, (self._last_false_clause(rule, b, subject, match) for b, match in found)), None)
        for branch, match in found:
            frame = Frame(_subject(rule, subject, match), record=True, rules=self)
            with contextlib.suppress(Exception):  # The error is already reported as a finding.
                if rule.when and truth(rule.when(frame)) is False:
                    return rule.when.source.text, match.shown() | frame.values(), lacks
                if branch.when:
                    tests.append(f"({branch.when.source.text})")
                    branch.when(frame)
            values |= match.shown() | frame.values()
        return " or ".join(tests), values, lacks

    def _last_false_clause(self, rule: CompiledRule, branch: Branch, subject: Any, match: Match) -> str | None:
        """Returns the last clause, with its values, if that alone keeps a rule for this very op from firing.

        A bundled rule must have passed some test before it, or every call would be near to dozens. Its guards without
        a pattern look at every product or gather, and are near to none in particular.
        """
        clauses, has_matched = _clauses(rule, branch), len(match.nodes) > 1
        is_selective = has_matched or (len(clauses) > 1 and not rule.points)
        if not (clauses and (rule.ops or rule.rule.spec.modules)) or (rule.rule.bundled and not is_selective):
            return None
        with contextlib.suppress(Exception):  # The error is already reported as a finding.
            for position, (text, clause) in enumerate(clauses, start=1):
                frame = Frame(_subject(rule, subject, match), record=True, rules=self)
                if not _fires(branch, truth(clause(frame))):
                    read = "; ".join(f"{name} = {value}" for name, value in frame.values().items())
                    return text + f", but {read}" * bool(read) if position == len(clauses) else None
        return None

    def flops(self, subject: Any, op: str, elements: Any) -> int:
        """Estimates the op's FLOPs at the example's sizes."""
        try:
            count = self._costs[op](Frame(subject)) if op in self._costs else elements
        except (ArithmeticError, LookupError, TypeError, OutOfSteps):
            count = elements
        return int(count.example if isinstance(count, Size) else count if isinstance(count, int | float) else 0)

    def microseconds(self, subject: Any, op: str, flops: int) -> dict[Backend, float]:
        return estimate(self._times, subject, op, flops)

    @property
    def charges(self) -> ChargesSpec:
        return next(file.spec.charges for file in reversed(self._files) if file.spec.charges)

    def apply(self, rule: CompiledRule, subject: Any, op: str, point: str | None = None) -> list[Firing]:
        firings = self._apply(rule, subject, op, point)
        if self.observer:
            self.observer(self, rule, subject, op, point, firings)
        return firings

    def looked_through(self, rule: CompiledRule) -> set[str]:
        """The ops that the rule's patterns may look through."""
        return {*rule.through, *(op for entry in self._transparent for op in entry.ops)}

    def matched_nodes(self, firing: Firing) -> list[Any]:
        """The nodes that its pattern matched or looked through."""
        if not firing.match.nodes:
            return []
        return [*firing.match.nodes, *self._matcher(firing.rule, firing.match.nodes[0]).looked_through(firing.match)]

    def false_clauses(self, rule: CompiledRule, branch: Branch, subject: Any, op: str, point: str | None) -> int | None:
        """How many clauses of the conditions are false, where a pattern that does not match counts as one.

        None if the branch is not for this op.
        """
        roots = {root for form in branch.match for root in form.roots}
        if branch not in _branches(rule, op, point) or (roots and op not in roots):
            return None
        counts = []
        for match in _matches(self._matcher(rule, subject), branch, subject):
            frame, count = Frame(_subject(rule, subject, match), rules=self), 0
            for _, clause in _clauses(rule, branch):
                with contextlib.suppress(Exception):  # A clause may count on those before it.
                    count += not _fires(branch, truth(clause(frame)))
            counts.append(count)
        return min(counts, default=1)

    def _apply(self, rule: CompiledRule, subject: Any, op: str, point: str | None) -> list[Firing]:
        try:
            if rule.has_patterns:
                return [f for branch in _branches(rule, op, point) for f in self._first_match(rule, branch, subject)]
            frame = Frame(subject, rules=self)
            gate = truth(rule.when(frame)) if rule.when else True
            if gate is False:
                return []
            tested = [(b, all_of([gate, b.when(frame)]) if b.when else gate) for b in _branches(rule, op, point)]
            return [self._fire(rule, branch, subject, holds) for branch, holds in tested if _fires(branch, holds)]
        except LimitError:
            raise
        except OutOfSteps as error:
            raise LimitError(rule.rule.where("match"), str(error)) from None
        except Exception as error:
            return [failure(rule, f"on this node ({first_line(error)})")]

    def _matcher(self, rule: CompiledRule, subject: Any) -> Matcher:
        rewrites = any(branch.replace for branch in rule.branches)

        def looks_through(node: Any) -> Any:
            op = str(node.op)
            conditions = [entry.expression for entry in self._transparent if op in entry.ops]
            if op not in rule.through and not any(not when or truth(when(Frame(node))) is True for when in conditions):
                return None
            tensors = [value for value in node.inputs if not getattr(value, "is_size", False)]
            computed = [value for value in tensors if not value.constant] or tensors[:1]
            if len(computed) != 1:
                return None
            # A rewrite leaves out what it looks through, so that must not be a cast that drops fractions.
            truncates = rewrites and computed[0].dtype in FLOAT_DTYPES and node.result.dtype not in FLOAT_DTYPES
            return None if truncates else computed[0]

        return Matcher(looks_through, Frame(subject))

    def _first_match(self, rule: CompiledRule, branch: Branch, subject: Any) -> list[Firing]:
        for match in _matches(self._matcher(rule, subject), branch, subject):
            frame = Frame(_subject(rule, subject, match), rules=self)
            holds = all_of(when(frame) for when in (rule.when, branch.when) if when)
            if _fires(branch, holds):
                return [self._fire(rule, branch, frame.subject, holds, match)]
        return []

    def _fire(self, rule: CompiledRule, branch: Branch, subject: Any, holds: Truth, match: Match = _NO_MATCH) -> Firing:
        # Evaluate again with recording on, so that the common case of not firing stays cheap.
        frame, spec = Frame(subject, record=True, rules=self), rule.rule.spec
        for condition in (rule.when, branch.when):
            if condition:
                condition(frame)
        values, doubt = frame.values(), ""
        if holds is UNKNOWN:
            unseen = "data that is not known at export" if "unknown" in values.values() else "size"
            doubt = f" (depends on {unseen})"
        repairs = branch.convert or branch.replace or branch.passes or spec.scale or spec.widen or spec.avoids
        applied = spec.verdict == "repair" or bool(repairs and self.fixes(spec.id))
        reason, verdict = branch.reason(frame) + doubt, "repair" if applied else spec.verdict
        repaired = branch.repaired(frame) + doubt if applied and branch.repaired else reason
        return Firing(rule, branch, verdict, reason, values, applied, match, repaired=repaired)


def _with_cases_in_force(rule: CompiledRule, environment: Environment) -> CompiledRule:
    cases = rule.rule.spec.cases
    kept = tuple(b for b in rule.branches if b.name is None or cases[b.name].applies.holds(environment))
    return rule if len(kept) == len(rule.branches) else replace(rule, branches=kept)


def _fires(branch: Branch, holds: Truth) -> bool:
    """An unknown condition counts as true, except for rewrites."""
    return holds is True or (holds is UNKNOWN and not branch.replace)


def _clauses(rule: CompiledRule, branch: Branch) -> list[tuple[str, Callable[[Frame], Any]]]:
    return [clause for when in (rule.when, branch.when) if when for clause in when.clauses()]


def _branches(rule: CompiledRule, op: str, point: str | None) -> list[Branch]:
    return [b for b in rule.branches if (b.ops is None or op in b.ops) and (point is None or point in b.before)]


def _matches(matcher: Matcher, branch: Branch, node: Any) -> Iterator[Match]:
    if not branch.match:
        yield _NO_MATCH
    for form in branch.match:
        yield from matcher.matches(form.pattern, node)


def _subject(rule: CompiledRule, node: Any, match: Match) -> Any:
    """Adds the match's names to the subject. A name that only another form of the pattern binds is None."""
    return Matched(node, {**dict.fromkeys(rule.bound), **match.names}) if rule.bound else node


def failure(rule: CompiledRule, problem: str) -> Firing:
    """Reports a rule that could not be evaluated.

    A `cpu` or `decompose` verdict stands, and any other becomes a warning.
    """
    verdict = rule.rule.spec.verdict
    branch = Branch(None, None, None, str, f"Correct the rule at {rule.rule.place}.", None, None)
    verdict = verdict if verdict in ("cpu", "decompose") else "warn"
    return Firing(rule, branch, verdict, f"the rule failed {problem}", {}, kind="rule_failed")


def rejection(rule: CompiledRule, key: str, node: str, mismatch: object) -> Firing:
    """Reports a `replace` or a `convert` that computes something else than the op that it is for."""
    branch = Branch(None, None, None, str, f"Correct the rule at {rule.rule.place}, and run `engine test`.", None, None)
    reason = f"the repair was not applied: at {node}, the `{key}:` of {rule.rule.id} is wrong; {mismatch}"
    return Firing(rule, branch, "warn", reason, {}, kind="repair_rejected")
