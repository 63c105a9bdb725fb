"""The trial conversion: converts each distinct call once, on placeholders, to catch failures that no rule predicts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.backend.coreml import facts as mil
from engine.backend.coreml import internals
from engine.backend.coreml.conversion.draft_rules import draft_rule
from engine.backend.coreml.conversion.expressions import BrokenConversion, Conversion, convert_call
from engine.backend.coreml.conversion.tensors import free_variable, stored_dtype, working_dtype
from engine.backend.coreml.conversion.validation import ConversionValidator
from engine.errors import LimitError, first_line
from engine.graph.facts.nodes import Call, Value
from engine.graph.facts.tensors import MOST_LISTED_VALUES
from engine.graph.planning.layout import Decision, Layout
from engine.graph.planning.records import TRIAL, Evidence, Finding
from engine.graph.planning.verdicts import finding_of
from engine.language.expressions.vocabulary import COMPLEX_DTYPES
from engine.language.rules.format import PARTITIONING, Verdict
from engine.language.rules.rulebook import Firing, Rulebook, rejection

_HELP = "No rule foresaw this. `engine check MODEL --draft-rules FILE` writes one for it."


class Rejected(Exception):
    """The converter ran, but a result is missing or has the wrong shape or dtype."""


class Refused(Exception):
    """A rule fired on an op that the converter built."""


class Trial:
    """Converts calls in order, feeding results forward, so that converters see realistic shapes and dtypes."""

    def __init__(
        self, ios: int, validator: ConversionValidator | None = None, wanted: Callable[[Call], bool] = lambda call: True
    ) -> None:
        """With a `validator`, the values of each rule's conversion are compared too."""
        self._function, self._validator, self._wanted = internals.scratch_function(ios), validator, wanted
        self._outcomes: dict[Any, list[Any] | Finding] = {}
        self._placeholders: dict[Any, Any] = {}
        self._symbols: dict[Any, Any] = {}

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *error: object) -> None:
        internals.forget_scratch_names()

    def __call__(self, layout: Layout) -> dict[Call, Finding]:
        failures = {}
        with internals.building(self._function), np.errstate(all="ignore"):
            for partition in layout.partitions:
                variables: dict[Value, Any] = {}
                for decision in map(layout.of, partition.calls):
                    if decision.trusted or not self._wanted(decision.call):
                        continue
                    outcome = self._try(layout.rulebook, decision, variables)
                    if isinstance(outcome, Finding):
                        failures[decision.call] = outcome
                    elif outcome and (wrong := self._wrong_values(decision)):
                        failures[decision.call] = wrong
                    else:
                        variables.update(zip(decision.call.makes, outcome, strict=False))
        return failures

    def _try(self, rulebook: Rulebook, decision: Decision, variables: dict[Value, Any]) -> list[Any] | Finding:
        call = decision.call
        operands = {value: variables.get(value) or self._placeholder(value) for value in call.reads}
        if not all(operands.values()):
            return []  # MIL lacks an operand's dtype, and its producer may yet be rejected.
        conversion = Conversion.of(decision.firings, call.graph.environment)
        used = tuple(bool(value.readers or value.returned) for value in call.makes)
        key = call.form, conversion, used, *map(_cache_key, operands.values())
        if key in self._outcomes:
            return self._outcomes[key]
        results = _attempt(rulebook, call, conversion, operands)
        if isinstance(results, Exception):
            self._outcomes[key] = _finding(rulebook, call, conversion, operands, results)
            return self._outcomes[key]
        # A new symbol belongs to one call alone: sharing it would make two sizes look equal.
        known = {size for operand in operands.values() for size in operand.shape}
        if all(
            isinstance(size, int | np.integer) or size in known for result in results if result for size in result.shape
        ):
            self._outcomes[key] = results
        return results

    def _wrong_values(self, decision: Decision) -> Finding | None:
        """A `warn` for the rule whose conversion is to be left out, or a refusal if the op is wrong without it too."""
        call, converting = decision.call, [f for f in decision.firings if f.applied and f.branch.convert]
        was_rejected = any(finding.kind == "repair_rejected" for finding in decision.findings)
        if self._validator is None or not (converting or was_rejected):
            return None
        conversion = Conversion.of(converting, call.graph.environment)
        if (mismatch := self._validator(call, conversion)) is None:
            return None
        if conversion is None:
            reason = f"coremltools' own converter is wrong too: {mismatch}"
            return Finding(TRIAL, None, _refusal(call), reason, None, [Evidence("reproduced")])

        def is_right_without(firing: Firing) -> bool:
            others = Conversion.of([each for each in converting if each is not firing], call.graph.environment)
            return self._validator is not None and not self._validator(call, others)

        # A user's rule is suspected first, and then one that builds the op by itself.
        in_use = [f for f in converting if any(f.rule.rule is rule for rule, _ in conversion.steps)]
        suspects = sorted(in_use, key=lambda f: (f.rule.rule.bundled, not f.branch.replaces_converter))
        culprit = next(filter(is_right_without, suspects), suspects[0])
        return finding_of(rejection(culprit.rule, "convert", call.label, mismatch))

    def _placeholder(self, value: Value) -> Any:
        if (name := stored_dtype(value.dtype)) is None:
            return None
        small = value.folds and value.numel <= (1 if "float" in name else MOST_LISTED_VALUES)
        data = value.data() if small else None
        key = value.form, value.folds, None if data is None else str(data.flatten().tolist())
        if key not in self._placeholders:
            if data is not None:
                self._placeholders[key] = mb.const(val=data.numpy())
            elif value.folds:
                # A broadcast scalar represents the weight without allocating it.
                self._placeholders[key] = mb.const(val=np.broadcast_to(np.array("float" in name, name), value.shape))
            else:
                self._placeholders[key] = free_variable(self._function, value, self._symbols)
        return self._placeholders[key]


def _cache_key(variable: Any) -> Any:
    known = variable.sym_val
    is_small = known is not None and np.size(known) <= (1 if types.is_float(variable.dtype) else 16)
    return (
        variable.dtype,
        variable.shape,
        mil.is_constant(variable),
        variable.val is None,
        str(known) if is_small else None,
    )


def check_conversion(rulebook: Rulebook, call: Call, results: list[Any], operands: list[Any]) -> None:
    _check_results(call, results)
    _check_ops(rulebook, results, operands)


def _check_results(call: Call, results: list[Any]) -> None:
    used = [call.is_used(position) for position in range(len(call.makes))]
    for position, value in enumerate(call.makes):
        result = results[position] if position < len(results) else None
        if result is None and used[position]:
            raise Rejected(f"the converter does not produce result {position}")
        if result is None or not used[position]:
            continue
        pairs = zip(result.shape, value.shape, strict=False)
        static = [pair for pair in pairs if all(isinstance(size, int | np.integer) for size in pair)]
        if result.rank != value.rank or not all(operator.eq(*pair) for pair in static):
            shape = [int(size) if isinstance(size, int | np.integer) else "?" for size in result.shape]
            raise Rejected(f"the converter gives shape {shape} where torch gives {value.shape}")
        if value.dtype not in COMPLEX_DTYPES and working_dtype(mil.dtype_of(result)) != working_dtype(value.dtype):
            raise Rejected(f"the converter gives {mil.dtype_of(result)} where torch gives {value.dtype}")


def _check_ops(rulebook: Rulebook, results: list[Any], operands: list[Any]) -> None:
    """Applies the `before: partitioning` guards, for ops that coremltools would reject only after its passes."""
    seen, pending = {id(operand) for operand in operands}, [result for result in results if result]
    rules = rulebook.guards(PARTITIONING)
    while pending:
        variable = pending.pop()
        if id(variable) in seen or variable.op is None or mil.is_constant(variable):
            continue
        seen.update(map(id, variable.op.outputs))  # A split is checked once, however many results it has.
        op = mil.MilOp(mil.MilProgram(rulebook.environment, variable.op.enclosing_block), variable.op)
        for rule in (rule for rule in rules if rule.covers(op.op)):
            for firing in rulebook.apply(rule, op, op.op, PARTITIONING):
                raise Refused(firing)
        pending += variable.op.get_flattened_inputs()


def _attempt(
    rulebook: Rulebook, call: Call, conversion: Conversion | None, operands: dict[Value, Any]
) -> list[Any] | Exception:
    try:
        results = convert_call(call, conversion, lambda fx: operands[call.graph.values[fx]])
        check_conversion(rulebook, call, results, list(operands.values()))
    except LimitError:
        raise
    except Exception as error:
        return error
    return results


def _refusal(call: Call) -> Verdict:
    return "decompose" if call.decomposes else "cpu"


def _finding(
    rulebook: Rulebook, call: Call, conversion: Conversion | None, operands: dict[Value, Any], error: Exception
) -> Finding:
    """Describes a failed trial.

    A rule is blamed if its `convert:` raised, or if the stock converter did not cause the failure.
    """
    verdict = _refusal(call)
    if isinstance(error, Refused):
        return replace(finding_of(error.args[0]), verdict=verdict)
    problem = str(error) if isinstance(error, Rejected) else first_line(error)
    if isinstance(error, BrokenConversion):
        rule, problem = error.rule, error.problem
    elif conversion and (
        conversion.replaces_converter or not isinstance(_attempt(rulebook, call, None, operands), Exception)
    ):
        rule = min((rule for rule, _ in reversed(conversion.steps)), key=lambda rule: rule.bundled)
    else:
        reason, draft = f"the trial conversion failed: {problem}", draft_rule(call, verdict, problem)
        return Finding(TRIAL, None, verdict, reason, _HELP, [Evidence("reproduced")], draft=draft)
    reason = f"the rule failed in its `convert:` ({problem})"
    help_text = f"Correct the rule at {rule.place}."
    return Finding(rule.id, None, verdict, reason, help_text, place=rule.place, kind="rule_failed")
