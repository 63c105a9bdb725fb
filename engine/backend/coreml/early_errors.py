"""Finds mistakes in rules with torch alone, since ExecuTorch and coremltools take several times as long to import.

It reports only what is a mistake whatever is imported later. The rest is for the full check in `vocabulary.py`.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from importlib import metadata
from typing import Any, NoReturn

from engine import torch_internals
from engine.errors import near_matches
from engine.graph import ops
from engine.graph.facts.nodes import CALL_NAMES, TARGET_NAMES
from engine.graph.facts.vocabulary import SUBJECT_NAMES, graph_dialect, graph_vocabulary
from engine.language.expressions.vocabulary import Entry, Namespace, Vocabulary
from engine.language.patterns.parser import Dialect
from engine.language.rules.compiler import compile_uncached
from engine.language.rules.format import Scope
from engine.language.rules.loader import with_bundled
from engine.language.rules.paths import DATA
from engine.language.rules.rule_file import Rule
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.versions import TARGETS, Environment

# `engine docs` writes it from coremltools.
MIL_NAMES = "schema/mil.json"
# The passes of other namespaces may be ours, or the user's.
STOCK_PASSES = "common::"
MIL_OPERATORS = {"+": ["mil.add"], "-": ["mil.sub"], "*": ["mil.mul"], "/": ["mil.real_div"], "**": ["mil.pow"]}


class _NeedsLibraries(Exception):
    """The rule names something that only the libraries or the model can register."""


def check_early(given: RuleSet, rules: Iterable[Rule]) -> None:
    """Raises RuleError for a mistake in one of `rules`, which are among the given."""
    installed = Environment(TARGETS[0], "fp16", metadata.version("coremltools"), metadata.version("executorch"))
    language, whole = _EarlyLanguage(installed.coremltools), with_bundled(given, given.target or TARGETS[0])
    for rule in rules:
        if rule.spec.applies.fits_libraries(installed) and not _names_other_passes(rule):
            with contextlib.suppress(_NeedsLibraries):
                compile_uncached(rule, whole.definitions_for(rule.file), language)


def _names_other_passes(rule: Rule) -> bool:
    parts: list[Any] = [rule.spec, *rule.spec.cases.values()]
    lists = [names for part in parts for names in (part.before, *dict(part.passes or ()).values())]
    return any("::" in name and not name.startswith(STOCK_PASSES) for names in lists for name in names)


def _never_called(*arguments: Any) -> NoReturn:
    raise NotImplementedError("these rules are compiled only to be checked")


class _EarlyLanguage:
    def __init__(self, coremltools: str) -> None:
        self._stored = json.loads((DATA / MIL_NAMES).read_bytes())
        self._is_current = self._stored["coremltools"] == coremltools

    def _mil(self, key: str) -> Any:
        if not self._is_current:
            raise _NeedsLibraries
        return self._stored[key]

    def resolve(self, op: str) -> Collection[str]:
        if op.startswith("mil."):
            if op not in (known := [f"mil.{name}" for name in self._mil("ops")]):
                raise ValueError(f"unknown op {op!r}{near_matches(op, known)}")
            return [op]
        plain = op.removeprefix("torch.ops.").replace("::", ".")
        name = plain.removeprefix("aten.").partition(".")[0]
        overloads = torch_internals.overloads("aten", name) if name.isidentifier() else []
        if any(map(torch_internals.takes_memory_format, overloads)):
            raise _NeedsLibraries  # ExecuTorch has other forms of it.
        try:
            return ops.resolve(op)
        except ValueError:
            if "." in plain and not plain.startswith("aten."):
                raise _NeedsLibraries from None
            raise

    def passes(self) -> Collection[str]:
        return self._mil("passes")

    def selective_passes(self) -> Collection[str]:
        return self._mil("selective_passes")

    def dialect(self, scope: Scope) -> Dialect:
        if scope == "mil":
            return Dialect(self.resolve, self._parameters, MIL_OPERATORS, True)
        return graph_dialect(self.resolve)

    def _parameters(self, op: str) -> list[str]:
        return self._mil("ops")[op.removeprefix("mil.")].split()

    def conditions(self, scope: Scope, op_names: Collection[str]) -> Vocabulary:
        if scope != "mil":
            return graph_vocabulary(scope, op_names, self._check_op)
        names = [*(name for op in op_names for name in self._parameters(op)), *CALL_NAMES, *TARGET_NAMES]
        return Vocabulary(dict.fromkeys(names, Entry("any")), {}, lacks_calls=True, lacks_facts=True)

    def whole_program(self) -> Vocabulary:
        raise _NeedsLibraries

    def conversions(self, scope: Scope, op_names: Collection[str]) -> Vocabulary:
        vocabulary = self._building(self.conditions("node", op_names), "mil")
        return replace(vocabulary, names={**vocabulary.names, **SUBJECT_NAMES.get(scope, {})})

    def replacements(self, scope: Scope, op_names: Collection[str]) -> Vocabulary:
        return self._building(self.conditions(scope, op_names), "mil" if scope == "mil" else "aten")

    def _building(self, vocabulary: Vocabulary, prefix: str) -> Vocabulary:
        aten = {"aten": Namespace(lambda: ops.callable_ops("aten"), _never_called)}
        mil = {"mil": Namespace(lambda: self._mil("ops"), _never_called, self._parameters)} if self._is_current else {}
        return replace(vocabulary, namespaces=mil if prefix == "mil" else aten, lacks_calls=True)

    def _check_op(self, name: str) -> str | None:
        try:
            self.resolve(name)
        except ValueError as error:
            return str(error)
        except _NeedsLibraries:
            pass
        return None
