"""Applies one rule to a small program, and says whether the result is still right."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from engine import limits, torch_internals
from engine.authoring.coverage import Coverage, Reached, RuleObserver
from engine.authoring.fuzz.builder import GraphProgram, as_graph, as_mil, evaluate
from engine.authoring.fuzz.programs import Ref, Setting, SmallProgram
from engine.authoring.fuzz.variations import grown
from engine.backend.coreml import internals
from engine.backend.coreml.conversion.expressions import Conversion
from engine.backend.coreml.conversion.trial import Trial
from engine.backend.coreml.conversion.validation import ConversionValidator, convert_calls
from engine.backend.coreml.equivalence import (
    MilReplacementValidator,
    interpreted,
    mil_numbers,
    operands_for,
    rewrite_between,
)
from engine.backend.coreml.passes.guards import GuardedPasses, PassObserver
from engine.backend.coreml.vocabulary import LANGUAGE
from engine.backend.executorch.internals import libraries, source_of_program
from engine.errors import LimitError
from engine.graph.evaluation.subgraphs import (
    Subgraph,
    dtypes_of,
    is_sized_by_data,
    largest_tensor,
    numbers_in,
    operand_for,
    size_choices,
    written_numbers,
)
from engine.graph.planning import node_metadata
from engine.graph.planning.layout import Layout
from engine.graph.planning.planner import Options, lay_out
from engine.graph.planning.verdicts import RuleEvaluator
from engine.graph.program import returned_nodes, user_inputs
from engine.graph.rewriting.rewriter import Rewriter
from engine.graph.rewriting.validation import Replacement, ReplacementValidator
from engine.language.rules.devices import Device
from engine.language.rules.format import Assumptions
from engine.language.rules.loader import read_rules
from engine.language.rules.rule_file import Rule
from engine.language.rules.rulebook import Firing, Rulebook
from engine.language.rules.ruleset import RuleSet
from engine.numerics.criterion import Run, attempt
from engine.numerics.distributions import BOTH_SIGNS, Distribution, Operand, ValueSource
from engine.numerics.equivalence import EquivalenceValidator, Mismatch, Outcome, Rewrite, Unvalidated, combined


class Invalid(Exception):
    """The program cannot be built, whatever the rule does."""


@dataclass
class OracleResult:
    # The ways in which the rule was applied and compared.
    reached: list[Reached] = field(default_factory=list)
    problem: str | None = None
    mismatch: Mismatch | None = None
    # Why the rule was applied and could not be compared.
    unvalidated: str | None = None

    @classmethod
    def of(cls, reached: list[Reached], outcome: Outcome) -> OracleResult:
        if isinstance(outcome, Unvalidated):
            return cls(unvalidated=outcome.why)
        return cls(problem=outcome.summary, mismatch=outcome) if outcome else cls(reached)


class Rulebooks:
    """One for each setting, shared by the tests of all rules of a set."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = replace(rules, target=None)
        self._made: dict[Any, Rulebook] = {}

    def for_rule(self, rule: Rule, setting: Setting) -> Rulebook:
        fix = (rule.id,) * rule.spec.has_fix
        if (setting, fix) not in self._made:
            device = Device.named(setting.chip, setting.os)
            environment = replace(internals.environment(setting.ios, setting.precision), device=device)
            rules = read_rules([f"ios{setting.ios}", self._rules])
            self._made[setting, fix] = Rulebook(rules, LANGUAGE, environment, fix)
        return self._made[setting, fix]


class Oracle:
    def __init__(self, rule: Rule, rulebooks: Rulebooks, coverage: Coverage, as_lowering: bool) -> None:
        """With `as_lowering`, a lowering's own validation of a `replace` runs too, and must not reject it."""
        self._rule, self._rulebooks, self._as_lowering = rule, rulebooks, as_lowering
        self._replaces = any(branch.replace for branch in coverage.repairs)
        self._converts = any(branch.convert for branch in coverage.repairs)
        # The test of this tester puts another judge here.
        self.validator_class = EquivalenceValidator

    def __call__(self, program: SmallProgram, kinds: Sequence[Distribution], seed: int) -> OracleResult:
        rulebook = self._rulebooks.for_rule(self._rule, program.setting)
        validator = self.validator_class(program.setting.precision, kinds, seed, in_float16=True)
        rulebook.observer = observer = RuleObserver(self._rule.id)
        tests = [self._on_mil] if self._rule.spec.is_guard else [self._on_graph] * self._replaces
        reached: list[Reached] = []
        unvalidated = None
        try:
            for test in tests + [self._converted] * self._converts:
                verdict = test(program, rulebook, validator)
                if verdict.problem or observer.errors:
                    return replace(verdict, problem=verdict.problem or observer.errors[0])
                reached, unvalidated = reached + verdict.reached, unvalidated or verdict.unvalidated
        finally:
            rulebook.observer = None
            internals.forget_scratch_names()
        return OracleResult(reached, unvalidated=unvalidated)

    def _on_graph(self, small: SmallProgram, rulebook: Rulebook, validator: EquivalenceValidator) -> OracleResult:
        program = _built(as_graph, small)
        _require_declared_shapes(small, program)
        nodes, original = list(program.graph.nodes), _as_function(program)
        observer, numbers, dtypes = rulebook.observer, written_numbers(nodes), dtypes_of(nodes)
        at_lowering, alone = ReplacementValidator(EquivalenceValidator(small.setting.precision)), list[Outcome]()

        def validate_each(replacement: Replacement) -> Mismatch | None:
            example_sizes = size_choices([*nodes, *replacement.added])[0]
            if largest_tensor(replacement.added, example_sizes) > limits.EXAMPLE_ELEMENTS:
                raise Invalid  # A mask between two long axes would fill the memory.
            if replacement.assumes.clamps_from:
                alone.append(ReplacementValidator(validator).outcome(replacement))
            return at_lowering(replacement) if self._as_lowering else None

        rewriter = Rewriter(rulebook.only(self._rule.id), libraries(), validate_each)
        rewriter.rewrite(program)
        rewriter.rewrite_sizes(program)
        rewriter.rewrite_outside(program, [fx for fx in program.graph.nodes if fx.op == "call_function"])
        findings = [finding for each in node_metadata.findings_in(program.graph).values() for finding in each]
        if problem := next((f.reason for f in findings if f.kind != "fired"), None):
            return OracleResult(problem=problem)
        if not findings:
            return OracleResult()
        assert isinstance(observer, RuleObserver)
        replacement, choices, inputs = _as_function(program), size_choices(nodes), user_inputs(program)
        if len(choices) == 1 and any(given.dynamic for given in small.inputs.values()):
            raise Invalid  # Its ops fix a size that it declares as dynamic, which export would refuse.
        if alone:  # The ops that follow a clamped result are meant to differ, so each replacement is judged alone.
            return OracleResult.of(observer.reached, combined(alone))
        numbers |= written_numbers(program.graph.nodes) | numbers_in(program.constants.values())
        rewrite = Rewrite([], original, replacement, _assumptions(observer.applied), numbers, dtypes)
        rewrite = replace(rewrite, is_sized_by_data=is_sized_by_data(nodes))
        operands = ([_described(operand_for(fx, sizes), fx.name, small) for fx in inputs] for sizes in choices)
        return OracleResult.of(
            observer.reached, validator.on_generated([replace(rewrite, operands=o) for o in operands])
        )

    def _converted(self, small: SmallProgram, rulebook: Rulebook, validator: EquivalenceValidator) -> OracleResult:
        layout, ours = _layout(small, rulebook), dict[Any, Conversion]()
        for decision in layout.decisions.values():
            conversion = Conversion.of(decision.firings, rulebook.environment)
            # Where another rule warns, the values are known to be off.
            if conversion and decision.inside and all(firing.verdict != "warn" for firing in decision.firings):
                in_use = any(rule.id == self._rule.id for rule, _ in conversion.steps)
                ours |= {decision.call: conversion} if in_use else {}
        if not ours:
            return OracleResult()
        values = ConversionValidator(validator, valid={name: given.tensor for name, given in small.inputs.items()})
        failures = Trial(rulebook.environment.ios, values, ours.__contains__)(layout)
        for call, finding in failures.items():
            if finding.rule == self._rule.id:
                mismatch = values(call, ours[call]) if finding.kind == "repair_rejected" else None
                return OracleResult.of([], mismatch) if mismatch else OracleResult(problem=finding.reason)
        outcomes = {call: values.outcome(call, ours[call]) for call in ours if call not in failures}
        fired = ((call, f) for call, outcome in outcomes.items() if outcome is None for f in layout.of(call).firings)
        reached = [Reached.by(f, call.target_name) for call, f in fired if f.rule.rule.id == self._rule.id]
        unvalidated = next((outcome.why for outcome in outcomes.values() if isinstance(outcome, Unvalidated)), None)
        return OracleResult(reached, unvalidated=unvalidated)

    def _on_mil(self, small: SmallProgram, rulebook: Rulebook, validator: EquivalenceValidator) -> OracleResult:
        alone, observer = rulebook.only(self._rule.id), rulebook.observer
        function, inputs = _built(_as_mil, small, rulebook)
        at_lowering = MilReplacementValidator(small.setting.precision) if self._as_lowering else None
        passes = GuardedPasses(alone, PassObserver(), validator=at_lowering)
        for point in sorted({point for rule in alone.compiled for point in rule.points}):
            passes.apply_guards(SimpleNamespace(functions={"main": function}), point)
        findings = [finding for _, finding in passes.outcome.findings]
        problem = next((f.reason for f in findings if f.kind != "fired"), None)
        if not problem and not any(finding.verdict == "repair" for finding in findings):
            return OracleResult()
        assert isinstance(observer, RuleObserver)
        before, own = _as_mil(small, rulebook)
        original = interpreted(before, before.outputs, [*own.values()])
        variants = [
            [_described(operand, name, small) for name, operand in zip(own, each, strict=True)]
            for each in operands_for([*own.values()])
        ]
        if problem:
            # MIL accepts some dynamic shapes that contradict each other, and only a run shows that.
            draws = (ValueSource(each).draw(BOTH_SIGNS) for each in variants)
            runs = all(any(attempt(original, values) is not None for values in each) for each in draws)
            return OracleResult(problem=problem if runs else None)
        replacement = interpreted(function, function.outputs, [*inputs.values()])
        rewrite = rewrite_between(before, before.outputs, [*own.values()], replacement)
        rewrite = replace(rewrite, assumes=_assumptions(observer.applied), constants=mil_numbers(function.operations))
        return OracleResult.of(
            observer.reached, validator.on_generated([replace(rewrite, operands=o) for o in variants])
        )


def _assumptions(firings: Iterable[Firing]) -> Assumptions:
    return Assumptions.of_all([firing.branch.assumes for firing in firings])


def _described(operand: Operand, name: str, small: SmallProgram) -> Operand:
    """With what the program knows of its input of this name."""
    reached, arguments = {name}, set()
    for step_name, step in small.steps.items():
        for argument, given in step.arguments.items():
            if any(isinstance(leaf, Ref) and leaf.name in reached for leaf in torch_internals.tree_leaves(given)):
                arguments.add(argument)
                reached.add(step_name)
    return replace(operand, name=name, example=small.inputs[name].tensor, arguments=frozenset(arguments))


def _require_declared_shapes(small: SmallProgram, program: GraphProgram) -> None:
    """A dynamic size that is 1 in the example may be taken for a fixed one, which export would guard against."""
    if not any(given.dynamic for given in small.inputs.values()):
        return
    for name, value in _built(evaluate, grown(small)).items():
        built, real = torch_internals.tree_leaves(program.steps[name]), torch_internals.tree_leaves(value)
        if len(built) != len(real):
            raise Invalid  # A split of a dynamic size has more parts now.
        for own, result in zip(built, real, strict=True):
            sizes = zip(own.fx.meta["val"].shape, result.shape, strict=True) if torch.is_tensor(result) else ()
            if any(isinstance(declared, int) and declared != size for declared, size in sizes):
                raise Invalid


def _built(build: Any, *arguments: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return build(*arguments)
    except LimitError:
        raise
    except Exception as error:
        raise Invalid from error


def _as_function(program: GraphProgram) -> Run:
    """Of its user inputs, as the graph is now."""
    placeholders = program.graph.find_nodes(op="placeholder")
    constants = {n: program.constants[fx.name] for n, fx in enumerate(placeholders) if fx.name in program.constants}
    return Subgraph(returned_nodes(program), placeholders).bound(constants)


def _layout(small: SmallProgram, rulebook: Rulebook) -> Layout:
    program = _built(as_graph, small)
    return lay_out(source_of_program(program, rulebook.environment), RuleEvaluator(rulebook), Options())


def _as_mil(small: SmallProgram, rulebook: Rulebook) -> tuple[Any, dict[str, Any]]:
    """A function, and its inputs by name. ATen ops are converted as a lowering would, but no pass runs."""
    if small.is_mil:
        function = as_mil(small)
        return function, dict(function.inputs)
    layout = _layout(small, rulebook)
    if not all(decision.inside for decision in layout.decisions.values()):
        raise Invalid
    calls = [(d.call, Conversion.of(d.firings, rulebook.environment)) for d in layout.decisions.values()]
    function, variables = convert_calls(calls, {value: value.stored for value in layout.graph.inputs if value.folds})
    function.set_outputs([variable for value, variable in variables.items() if value.returned])
    return function, {value.fx.name: variables[value] for value in layout.graph.inputs if not value.folds}
