"""Checks a rule against the installed libraries, and compiles its expressions and patterns."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, get_args

from engine.errors import RuleError, near_matches
from engine.language.expressions.compiler import Expression, compile_condition, compile_expression, compile_template
from engine.language.expressions.frame import Frame
from engine.language.expressions.vocabulary import Entry, Vocabulary
from engine.language.patterns.parser import Dialect, PatternForm, compile_pattern
from engine.language.rules.compiled_rule import Branch, CompiledRule, ForOps
from engine.language.rules.definitions import Definitions, Lets
from engine.language.rules.format import ANY_OP, PARTITIONING, SAVING, Assumptions, Backend, Case, RuleSpec, Scope
from engine.language.rules.rule_file import Cost, FileEntry, LookThroughEntry, Rule, Time
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.time_estimates import CompiledTime


class Language(Protocol):
    """What the compiler must be told about the installed libraries."""

    def resolve(self, op: str) -> Collection[str]:
        """The overloads that a name stands for. Raises ValueError, saying why, for an unknown one."""

    def dialect(self, scope: Scope) -> Dialect: ...

    def conditions(self, scope: Scope, ops: Collection[str]) -> Vocabulary: ...

    def whole_program(self) -> Vocabulary: ...

    def conversions(self, scope: Scope, ops: Collection[str]) -> Vocabulary: ...

    def replacements(self, scope: Scope, ops: Collection[str]) -> Vocabulary: ...

    def passes(self) -> Collection[str]: ...

    def selective_passes(self) -> Collection[str]:
        """Returns the passes that can be told to skip individual ops."""


def compile_rule(rule: Rule, rules: RuleSet, language: Language) -> list[CompiledRule]:
    """Compiles the rule and, if it has a `converted:` part, a second one of scope mil. `rules` has the definitions."""
    definitions = rules.definitions_for(rule.file)
    if definitions.visible not in rule.compiled:
        rule.compiled[definitions.visible] = compile_uncached(rule, definitions, language)
    return rule.compiled[definitions.visible]


def compile_uncached(rule: Rule, definitions: Definitions, language: Language) -> list[CompiledRule]:
    compiler = _RuleCompiler(rule, language, definitions)
    return [compiler.compile(), *([compiler.converted()] if rule.spec.converted else [])]


def compile_entry(entry: Cost | LookThroughEntry, rules: RuleSet, language: Language) -> ForOps:
    definitions = rules.definitions_for(entry.file)
    if definitions.visible not in entry.compiled:
        resolver = _Resolver(entry, language, definitions)
        ops = resolver.ops(entry.spec.ops, None, "ops") or frozenset()
        vocabulary = language.conditions("mil" if all(op.startswith("mil.") for op in ops) else "node", ops)
        lets = Lets(definitions, vocabulary)
        if isinstance(entry, Cost):
            expression = compile_expression(entry.source(entry.spec.flops, "flops"), vocabulary, lets)
        else:
            expression = entry.spec.when and compile_condition(entry.source(entry.spec.when, "when"), vocabulary, lets)  # type: ignore[assignment]
        entry.compiled[definitions.visible] = ForOps(ops, expression or None)
    return entry.compiled[definitions.visible]


def compile_time(entry: Time, rules: RuleSet, language: Language) -> CompiledTime:
    definitions, spec = rules.definitions_for(entry.file), entry.spec
    if definitions.visible not in entry.compiled:
        ops = _Resolver(entry, language, definitions).ops(spec.ops, "mil", "ops")
        vocabulary = language.conditions("mil", ops or ())
        vocabulary = replace(vocabulary, names={**vocabulary.names, "flops": Entry("number")})
        lets = Lets(definitions, vocabulary)
        when = compile_condition(entry.source(spec.when, "when"), vocabulary, lets) if spec.when else None
        given = {backend: text for backend in get_args(Backend) if (text := getattr(spec, backend))}
        times = {key: compile_expression(entry.source(text, key), vocabulary, lets) for key, text in given.items()}
        entry.compiled[definitions.visible] = CompiledTime(entry, ops, when, times)
    return entry.compiled[definitions.visible]


class _Resolver:
    def __init__(self, owner: FileEntry, language: Language, definitions: Definitions) -> None:
        self.owner, self.language, self.definitions = owner, language, definitions

    def op(self, name: str, scope: Scope | None) -> frozenset[str]:
        found = self.definitions.resolve(name, self.language.resolve)
        if scope and any(op.startswith("mil.") != (scope == "mil") for op in found):
            raise ValueError("mil.* ops go with `scope: mil`, and other ops do not")
        return found

    def ops(self, names: Sequence[str], scope: Scope | None, *path: str) -> frozenset[str] | None:
        """Resolves op and group names. None means every op."""
        if not names or ANY_OP in names:
            return None
        found: set[str] = set()
        for position, name in enumerate(names):
            try:
                found |= self.op(name, scope)
            except RuleError:
                raise
            except ValueError as error:
                raise RuleError(self.owner.where(*path, position), str(error)) from None
        return frozenset(found)


class _RuleCompiler:
    def __init__(self, rule: Rule, language: Language, definitions: Definitions) -> None:
        self.rule, self.spec, self.language, self.definitions = rule, rule.spec, language, definitions
        self.resolver, scope = _Resolver(rule, language, definitions), rule.spec.scope
        parts: dict[str | None, Case | RuleSpec] = {None: self.spec, **self.spec.cases}  # type: ignore[dict-item]
        self.patterns = {name: self._patterns(name, part) for name, part in parts.items()}
        forms = [form for each in self.patterns.values() for form in each]
        self.bound = frozenset(name for form in forms for name in form.names)
        self.ops = self._ops(self.spec.ops, "ops")
        if not self.spec.ops and forms:
            self.ops = frozenset(op for form in forms for op in form.roots)

        ops, whole_program = self.ops or (), self.spec.is_guard and not self.spec.ops and not forms
        self.vocabulary = self._with_bound(
            language.whole_program() if whole_program else language.conditions(scope, ops)
        )
        self.convert_vocabulary = self.replace_vocabulary = widest = self.vocabulary
        if any(part.convert for part in parts.values()):
            self.convert_vocabulary = widest = language.conversions(scope, ops)
        if any(part.replace for part in parts.values()):
            if whole_program:
                raise RuleError(rule.where(), "`replace` needs `ops` or `match`")
            self.replace_vocabulary = self._with_bound(language.replacements(scope, ops))
            widest = _joined(widest, self.replace_vocabulary)
        # A `let` may build ops for `convert:` or `replace:`. It is evaluated only where it is used.
        self.let_vocabulary = self._with_bound(widest)
        self.lets = Lets(definitions, self.let_vocabulary)

    def compile(self) -> CompiledRule:
        rule, spec = self.rule, self.spec
        self._define(spec.let, self.lets)
        whole = self._branch(None, spec, None)
        branches = tuple(self._branch(name, case, whole) for name, case in spec.cases.items()) or (whole,)
        excepted, through = (self._ops(getattr(spec, key), key) or frozenset() for key in ("except_ops", "through"))
        when = self._condition(spec.when, self.lets, "when")
        return CompiledRule(rule, spec.scope, self.ops, excepted, when, branches, through, self.bound)

    def converted(self) -> CompiledRule:
        rule, spec = self.rule, self.spec.converted
        assert spec is not None
        ops = self.resolver.ops(spec.ops, "mil", "converted", "ops")
        vocabulary = self.language.conditions("mil", ops or ())
        lets = Lets(self.definitions, vocabulary)
        when = compile_condition(rule.source(spec.when, "converted", "when"), vocabulary, lets) if spec.when else None
        reason = compile_template(rule.source(spec.reason, "converted", "reason"), vocabulary, lets)
        branch = Branch(None, None, None, reason, rule.spec.help, None, None)
        return CompiledRule(rule, "mil", ops, frozenset(), when, (branch,))

    def _define(self, written: Mapping[str, str], lets: Lets, *path: str) -> None:
        for name, text in written.items():
            if not name.isidentifier() or keyword.iskeyword(name) or name in self.vocabulary.names:
                raise RuleError(self.rule.where(*path, "let", name, key=True), f"{name!r} is taken or is not a name")
            lets.define(name, compile_expression(self.rule.source(text, *path, "let", name), self.let_vocabulary, lets))

    def _with_bound(self, vocabulary: Vocabulary) -> Vocabulary:
        return replace(vocabulary, names={**vocabulary.names, **dict.fromkeys(self.bound, Entry("any"))})

    def _patterns(self, name: str | None, part: Case | RuleSpec) -> tuple[PatternForm, ...]:
        if not part.match:
            return ()
        path, scope = ("cases", name) if name else (), self.spec.scope
        own = self.language.dialect(scope)
        dialect = replace(own, resolve=lambda op: self.resolver.op(op, scope), parts=self.definitions.patterns)
        sources = [self.rule.source(text, *path, "match", position) for position, text in enumerate(part.match)]
        return tuple(compile_pattern(source, dialect) for source in sources)

    def _ops(self, names: Sequence[str], *path: str) -> frozenset[str] | None:
        return self.resolver.ops(names, self.spec.scope, *path)

    def _condition(self, text: str | None, lets: Lets, *path: str) -> Expression | None:
        return None if text is None else compile_condition(self.rule.source(text, *path), self.vocabulary, lets)

    def _branch(self, name: str | None, part: Case | RuleSpec, whole: Branch | None) -> Branch:
        rule, path = self.rule, ("cases", name) if name else ()
        lets = self.lets.copy() if whole else self.lets
        self._define(part.let if whole else {}, lets, *path)
        reason = whole.reason if whole else lambda frame: self.spec.summary
        if part.reason:
            reason = compile_template(rule.source(part.reason, *path, "reason"), self.vocabulary, lets)
        convert, replacement = (whole.convert, whole.replace) if whole else (None, None)
        if part.convert:
            convert = compile_expression(rule.source(part.convert, *path, "convert"), self.convert_vocabulary, lets)
        if part.replace:
            replacement = compile_expression(rule.source(part.replace, *path, "replace"), self.replace_vocabulary, lets)
        self._check_passes(part, path)
        ops = self._ops(part.ops, *path, "ops") if whole else None
        if ops and self.ops and not ops <= self.ops:
            raise RuleError(rule.where(*path, "ops"), "a case's ops must be among the rule's")
        when = self._condition(part.when, lets, *path, "when") if whole else None
        match, before = self.patterns[name] or self.patterns[None], frozenset(part.before or self.spec.before)
        help_text, passes = part.help or self.spec.help, part.passes or self.spec.passes
        assumes = Assumptions.of_all([each.assumes for each in (self.spec, part) if each.assumes])
        branch = Branch(name, ops, when, reason, help_text, convert, passes, replacement, match, before, assumes)
        fixed: Callable[[Frame], str] | None
        if part.fixed:
            fixed = compile_template(rule.source(part.fixed, *path, "fixed"), self.vocabulary, lets)
        else:
            fixed = whole.repaired if whole and self.spec.fixed else None
        is_worded = self.spec.verdict == "repair" and bool(part.reason or self.spec.reason)
        ending = _what_was_done(self.spec, branch, is_worded)
        return replace(branch, repaired=fixed or (lambda frame: reason(frame) + ending))

    def _check_passes(self, part: Case | RuleSpec, path: tuple[str, ...]) -> None:
        known = self.language.passes() if part.passes or part.before else ()
        listed = {("passes", key): names for key, names in part.passes or ()} | {("before",): part.before}
        for keys, names in listed.items():
            allowed = [*known, PARTITIONING, SAVING] if keys == ("before",) else known
            for position, name in enumerate(names):
                where = self.rule.where(*path, *keys, position)
                # A release that dropped a pass needs no guard for it, so bundled rules must still load there.
                if name not in allowed and not (self.rule.bundled and keys[-1] != "add"):
                    raise RuleError(where, f"unknown MIL pass {name!r}{near_matches(name, allowed)}")
                if keys[-1] == "spare" and name in known and name not in self.language.selective_passes():
                    raise RuleError(where, f"only {' and '.join(self.language.selective_passes())} can spare an op")


def _what_was_done(spec: RuleSpec, branch: Branch, is_worded: bool) -> str:
    """Returns the end of a repair's reason, for a rule that does not say itself what it did."""
    if branch.before and not (branch.replace or branch.passes or spec.avoids):
        return ", so the pass is skipped"
    actions = {
        "replaces it with other ops": branch.replace,
        "converts it in its own way": branch.convert and not branch.replace,
        "changes the MIL passes": branch.passes,
        f"scales it by {spec.scale or 1:g}": spec.scale,
        "computes the method in float32": spec.widen,
        "narrows the compute units": spec.avoids,
    }
    done = " and ".join(words for words, is_done in actions.items() if is_done)
    return f"; the rule {done}" if done and not is_worded else ""


def _joined(first: Vocabulary, second: Vocabulary) -> Vocabulary:
    keys = ("names", "functions", "namespaces")
    return replace(second, **{key: {**getattr(first, key), **getattr(second, key)} for key in keys})  # type: ignore[arg-type]
