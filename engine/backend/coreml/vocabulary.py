"""The vocabulary of each rule scope, for the installed libraries."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import replace

from engine.backend.coreml import facts as mil
from engine.backend.coreml import internals
from engine.backend.coreml.conversion import tensors
from engine.backend.coreml.conversion.expressions import STOCK_FUNCTIONS
from engine.backend.coreml.conversion.functions import MIL_FUNCTIONS
from engine.backend.coreml.early_errors import MIL_OPERATORS, STOCK_PASSES
from engine.backend.coreml.passes import custom_passes  # noqa: F401 (it registers our passes)
from engine.backend.coreml.passes.replacement import STOCK_OP
from engine.backend.coreml.passes.split_ops import SPANS, SPLITTING
from engine.graph import ops
from engine.graph.facts.functions import GRAPH_FUNCTIONS
from engine.graph.facts.nodes import CALL_NAMES, TARGET_NAMES
from engine.graph.facts.shape_functions import SHAPE_FUNCTIONS
from engine.graph.facts.vocabulary import SUBJECT_NAMES, graph_dialect, graph_vocabulary
from engine.graph.rewriting.functions import NAMESPACES, REPLACE_FUNCTIONS
from engine.language.expressions.functions import FUNCTIONS
from engine.language.expressions.vocabulary import Entry, Namespace, Vocabulary
from engine.language.patterns.parser import Dialect
from engine.language.rules.compiler import compile_entry, compile_rule, compile_time
from engine.language.rules.format import Scope
from engine.language.rules.rule_file import Cost, LookThroughEntry, Rule
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.versions import TARGETS

MIL_OBJECTS = {"mil value": mil.MilValue.facts, "mil op": mil.MilOp.facts}
MIL_NAMESPACE = Namespace(
    lambda: mil.mil_ops().keys(),
    lambda frame, op, _, kwargs: tensors.call(op, **kwargs),
    lambda op: mil.mil_ops()[op].keys(),
)
_MIL_KINDS = {"node": "mil op", "value": "mil value", "list[value]": "list[mil value]"}


class InstalledLanguage:
    def resolve(self, op: str) -> Collection[str]:
        return mil.resolve(op) if op.startswith("mil.") else ops.resolve(op)

    def passes(self) -> Collection[str]:
        return internals.pass_names()

    def selective_passes(self) -> Collection[str]:
        return internals.SELECTIVE_PASSES

    def dialect(self, scope: Scope) -> Dialect:
        if scope == "mil":
            return Dialect(self.resolve, lambda op: list(mil.mil_ops()[op.removeprefix("mil.")]), MIL_OPERATORS, True)
        return graph_dialect(self.resolve)

    def conditions(self, scope: Scope, op_names: Collection[str]) -> Vocabulary:
        if scope == "mil":
            names = {name: Entry("any") for op in op_names for name in mil.mil_ops()[op.removeprefix("mil.")]}
            names |= {name: Entry(_MIL_KINDS.get(entry.kind, entry.kind)) for name, entry in CALL_NAMES.items()}
            return self._on_mil(names)
        return graph_vocabulary(scope, op_names, self._check_op)

    def conversions(self, scope: Scope, op_names: Collection[str]) -> Vocabulary:
        vocabulary = self.conditions("node", op_names)
        return replace(
            vocabulary,
            names={**vocabulary.names, **SUBJECT_NAMES.get(scope, {})},
            functions={**vocabulary.functions, **MIL_FUNCTIONS, **STOCK_FUNCTIONS},
            namespaces={"mil": MIL_NAMESPACE},
        )

    def replacements(self, scope: Scope, op_names: Collection[str]) -> Vocabulary:
        vocabulary = self.conditions(scope, op_names)
        functions, namespaces = (
            (MIL_FUNCTIONS | SPLITTING | {"stock": STOCK_OP}, {"mil": MIL_NAMESPACE})
            if scope == "mil"
            else (REPLACE_FUNCTIONS, NAMESPACES)
        )
        return replace(vocabulary, functions={**vocabulary.functions, **functions}, namespaces=namespaces)

    def whole_program(self) -> Vocabulary:
        return self._on_mil(mil.WholeProgram.facts)

    def _on_mil(self, names: Mapping[str, Entry]) -> Vocabulary:
        functions = FUNCTIONS | GRAPH_FUNCTIONS | SHAPE_FUNCTIONS | SPANS
        return Vocabulary({**names, **TARGET_NAMES}, functions, MIL_OBJECTS, check_op=self._check_op)

    def _check_op(self, name: str) -> str | None:
        try:
            self.resolve(name)
        except ValueError as error:
            return str(error)
        return None


LANGUAGE = InstalledLanguage()


def mil_names() -> str:
    """The names that the early check needs of coremltools, as JSON."""
    names = {
        "coremltools": internals.environment(TARGETS[0], "fp16").coremltools,
        "ops": {op: " ".join(parameters) for op, parameters in sorted(mil.mil_ops().items())},
        "passes": sorted(name for name in internals.pass_names() if name.startswith(STOCK_PASSES)),
        "selective_passes": internals.SELECTIVE_PASSES,
    }
    return json.dumps(names, indent=1) + "\n"


def for_installed_libraries(rules: RuleSet) -> list[Rule]:
    """Returns the rules for the installed releases. Others may name passes and ops that do not exist here."""
    installed = internals.environment(TARGETS[0], "fp16")
    return [rule for rule in rules if rule.spec.applies.fits_libraries(installed)]


def check_rules(rules: RuleSet) -> RuleSet:
    """Compiles every rule, even those that do not apply to this target, so that mistakes show at load time."""
    for rule in for_installed_libraries(rules):
        compile_rule(rule, rules, LANGUAGE)
    entries: list[Cost | LookThroughEntry] = [*rules.costs, *rules.transparent]
    for entry in entries:
        compile_entry(entry, rules, LANGUAGE)
    for time in rules.times:
        compile_time(time, rules, LANGUAGE)
    return rules
