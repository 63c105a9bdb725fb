"""Rules as predicates, reasons and conversions, ready to run."""

from __future__ import annotations

import fnmatch
import keyword
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from engine.conditions.compiler import Expression, compile_condition, compile_expression, compile_template
from engine.conditions.frame import Frame
from engine.conditions.vocabulary import Vocabulary
from engine.errors import RuleError, near_matches
from engine.rules.files import Cost, Placed, Rule
from engine.rules.format import ANY_OP, Case, Passes, RuleSpec, Scope


class Language(Protocol):
    """What the compiler must be told about the installed libraries."""

    def resolve(self, op: str) -> Collection[str]:
        """The overloads that a name stands for. Raises ValueError, saying why, for an unknown one."""

    def conditions(self, scope: Scope, ops: Collection[str]) -> Vocabulary: ...

    def conversions(self, scope: Scope, ops: Collection[str]) -> Vocabulary: ...

    def passes(self) -> Collection[str]: ...


@dataclass(frozen=True)
class Branch:
    """A case of a rule, or the whole of a rule that has none."""

    name: str | None
    ops: frozenset[str] | None
    when: Expression | None
    reason: Callable[[Frame], str]
    help: str | None
    convert: Expression | None
    passes: Passes | None

    @property
    def replaces_converter(self) -> bool:
        """Whether its conversion builds the op by itself, without handing on to coremltools'."""
        return self.convert is not None and not any(name.startswith("stock") for name in self.convert.calls)


@dataclass(frozen=True, eq=False)
class CompiledRule:
    rule: Rule
    scope: Scope
    # None stands for every op.
    ops: frozenset[str] | None
    except_ops: frozenset[str]
    when: Expression | None
    branches: tuple[Branch, ...]
    rewrite: Mapping[str, Expression]

    def covers(self, op: str) -> bool:
        return (self.ops is None or op in self.ops) and op not in self.except_ops

    def covers_module(self, module: str) -> bool:
        patterns = self.rule.spec.modules
        return not patterns or any(module_matches(module, pattern) for pattern in patterns)


@dataclass(frozen=True)
class CompiledCost:
    ops: frozenset[str]
    flops: Expression


def module_matches(module: str, pattern: str) -> bool:
    """A module path stands for the modules inside it too."""
    return fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(module, f"{pattern}.*")


def compile_rule(rule: Rule, language: Language) -> list[CompiledRule]:
    """The rule itself and, if it has a `converted:` part, a second one of scope mil."""
    if not rule.compiled:
        parts = [_RuleCompiler(rule, language).compile()]
        rule.compiled = parts + ([_compile_converted(rule, language)] if rule.spec.converted else [])
    return rule.compiled


def compile_cost(cost: Cost, language: Language) -> CompiledCost:
    if not cost.compiled:
        scope: Scope = "mil" if all(op.startswith("mil.") for op in cost.spec.ops) else "node"
        ops = _resolve(cost, cost.spec.ops, scope, language, "ops") or frozenset()
        flops = compile_expression(cost.source(cost.spec.flops, "flops"), language.conditions(scope, ops), {})
        cost.compiled = [CompiledCost(ops, flops)]
    return cost.compiled[0]


def _resolve(
    owner: Placed, names: Sequence[str], scope: Scope, language: Language, *path: str
) -> frozenset[str] | None:
    if not names or ANY_OP in names:
        return None
    ops: set[str] = set()
    for position, name in enumerate(names):
        try:
            found = language.resolve(name)
        except ValueError as error:
            raise RuleError(owner.where(*path, position), str(error)) from None
        if name.startswith("mil.") != (scope == "mil"):
            raise RuleError(owner.where(*path, position), "mil.* ops go with `scope: mil`, and other ops do not")
        ops.update(found)
    return frozenset(ops)


def _compile_converted(rule: Rule, language: Language) -> CompiledRule:
    spec = rule.spec.converted
    assert spec is not None
    ops = _resolve(rule, spec.ops, "mil", language, "converted", "ops")
    words = language.conditions("mil", ops or ())
    when = compile_condition(rule.source(spec.when, "converted", "when"), words, {}) if spec.when else None
    reason = compile_template(rule.source(spec.reason, "converted", "reason"), words, {})
    branch = Branch(None, None, None, reason, rule.spec.help, None, None)
    return CompiledRule(rule, "mil", ops, frozenset(), when, (branch,), {})


class _RuleCompiler:
    def __init__(self, rule: Rule, language: Language) -> None:
        self.rule, self.spec, self.language = rule, rule.spec, language
        self.ops = self._ops(self.spec.ops, "ops")
        self.words = language.conditions(self.spec.scope, self.ops or ())
        self.lets: dict[str, Expression] = {}
        converts = self.spec.convert or any(case.convert for case in self.spec.cases.values())
        self.mil_words = language.conversions(self.spec.scope, self.ops or ()) if converts else self.words

    def compile(self) -> CompiledRule:
        rule, spec = self.rule, self.spec
        for name, text in spec.let.items():
            if not name.isidentifier() or keyword.iskeyword(name) or name in self.words.names:
                raise RuleError(rule.where("let", name, key=True), f"{name!r} is taken or is not a name")
            # A `let` may build MIL ops for `convert:`. It is evaluated only where it is used.
            self.lets[name] = compile_expression(rule.source(text, "let", name), self.mil_words, dict(self.lets))
        for name in spec.rewrite:
            if name not in self.words.names:
                problem = f"unknown argument {name!r}{near_matches(name, self.words.names)}"
                raise RuleError(rule.where("rewrite", name, key=True), problem)
        rewrite = {
            name: compile_expression(rule.source(text, "rewrite", name), self.words, self.lets)
            for name, text in spec.rewrite.items()
        }
        whole = self._branch(None, spec, None)
        branches = tuple(self._branch(name, case, whole) for name, case in spec.cases.items()) or (whole,)
        excepted = self._ops(spec.except_ops, "except_ops") or frozenset()
        return CompiledRule(rule, spec.scope, self.ops, excepted, self._condition(spec.when, "when"), branches, rewrite)

    def _ops(self, names: Sequence[str], *path: str) -> frozenset[str] | None:
        return _resolve(self.rule, names, self.spec.scope, self.language, *path)

    def _condition(self, text: str | None, *path: str) -> Expression | None:
        return None if text is None else compile_condition(self.rule.source(text, *path), self.words, self.lets)

    def _branch(self, name: str | None, part: Case | RuleSpec, whole: Branch | None) -> Branch:
        rule, path = self.rule, ("cases", name) if name else ()
        reason = whole.reason if whole else lambda frame: self.spec.summary
        if part.reason:
            reason = compile_template(rule.source(part.reason, *path, "reason"), self.words, self.lets)
        convert = whole.convert if whole else None
        if part.convert:
            convert = compile_expression(rule.source(part.convert, *path, "convert"), self.mil_words, self.lets)
        for key, names in part.passes or ():
            for position, pass_name in enumerate(names):
                # There is nothing to skip in a release that has dropped the pass, so ours go on loading there.
                if pass_name not in self.language.passes() and not (rule.bundled and key == "skip"):
                    problem = f"unknown MIL pass {pass_name!r}{near_matches(pass_name, self.language.passes())}"
                    raise RuleError(rule.where(*path, "passes", key, position), problem)
        ops = self._ops(part.ops, *path, "ops") if whole else None
        if ops and self.ops and not ops <= self.ops:
            raise RuleError(rule.where(*path, "ops"), "a case's ops must be among the rule's")
        when = self._condition(part.when, *path, "when") if whole else None
        return Branch(name, ops, when, reason, part.help or self.spec.help, convert, part.passes or self.spec.passes)
