"""Compares what a rule's `convert:` builds with torch's own op."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb

from engine import torch_internals
from engine.backend.coreml import internals
from engine.backend.coreml.conversion.expressions import Conversion, convert_call
from engine.backend.coreml.conversion.tensors import free_variable
from engine.backend.coreml.equivalence import interpreted, mil_numbers
from engine.errors import LimitError, first_line
from engine.graph.evaluation.example_values import ExampleValues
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
from engine.graph.facts.nodes import Call, Value
from engine.graph.op_groups import is_in_group
from engine.language.rules.format import Assumptions
from engine.numerics.criterion import Run
from engine.numerics.distributions import Operand
from engine.numerics.equivalence import (
    CannotRun,
    EquivalenceValidator,
    Mismatch,
    Outcome,
    Rewrite,
    Unvalidated,
    combined,
    fingerprint,
    unvalidated_note,
)
from engine.numerics.perturbation import Perturbation

# Converters write into constants, so each gets a copy. A larger weight is passed at run time, and is not copied.
_MOST_COPIED_ELEMENTS = 1 << 16


class ConversionValidator:
    """Compares each call on the model's own values, and each distinct one on generated values."""

    def __init__(
        self,
        validator: EquivalenceValidator,
        examples: ExampleValues | None = None,
        valid: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """`valid` are values that some nodes are known to accept, by name."""
        self._validator, self._examples, self._valid = validator, examples or ExampleValues(), valid or {}
        self._by_form: dict[Any, tuple[_Sides, Outcome]] = {}
        self._by_node: dict[Any, Outcome] = {}
        # By rule, for those that were applied without a comparison.
        self.notes: dict[str, str] = {}

    def __call__(self, call: Call, conversion: Conversion | None) -> Mismatch | None:
        """Without a conversion, the stock converter is tried."""
        outcome = self.outcome(call, conversion)
        if not isinstance(outcome, Unvalidated):
            return outcome
        for rule, _ in conversion.steps if conversion else ():
            self.notes.setdefault(rule.id, unvalidated_note("convert", rule.id, outcome))
        return None

    def outcome(self, call: Call, conversion: Conversion | None) -> Outcome:
        used = tuple(n for n, value in enumerate(call.makes) if value.readers or value.returned)
        if used and (key := (call.fx, call.signature(), conversion, used)) not in self._by_node:
            outcome = self._outcome(call, conversion, used)
            # A later pass makes some programs valid, such as one that gathers at a negative index.
            if conversion and _is_error(outcome) and _is_error(self.outcome(call, None)):
                outcome = Unvalidated("coremltools' own conversion of the op does not run before its passes either")
            self._by_node[key] = outcome
        return self._by_node[key] if used else None

    def forget(self) -> None:
        """Lets go of the graphs and their weights."""
        self._by_form.clear()
        self._by_node.clear()

    def _outcome(self, call: Call, conversion: Conversion | None, used: tuple[int, ...]) -> Outcome:
        stored = ((n, value.data()) for n, value in enumerate(call.reads) if value.folds)
        constants = {n: data for n, data in stored if data is not None and not data.is_meta}
        key = call.signature(), conversion, used, tuple((n, fingerprint(data)) for n, data in constants.items())
        if key not in self._by_form:
            sides = _Sides(call, conversion, constants, used)
            self._by_form[key] = sides, self._validator.on_generated(sides.variants(self._valid))
        sides, on_generated = self._by_form[key]
        nodes = [value.fx for value in call.reads]
        known = self._examples.of(call.graph, nodes)
        on_examples = (sides.on_values(self._validator, nodes, given, label) for label, given in known)
        return combined(itertools.chain([on_generated], on_examples))


def _is_error(outcome: Outcome) -> bool:
    return isinstance(outcome, Mismatch) and outcome.is_error


class _Sides:
    """A call in torch and its conversion, as two functions of the same inputs. Operands are known by position."""

    def __init__(
        self, call: Call, conversion: Conversion | None, constants: Mapping[int, Any], used: Sequence[int]
    ) -> None:
        self._call, self._constants, self._used = call, constants, [call.makes[n] for n in used]
        self._assumes = conversion.assumes if conversion else Assumptions()
        self._ours, self._stock = (_Converted(call, each, constants, self._used) for each in (conversion, None))
        self._original = Subgraph([value.fx for value in self._used], [value.fx for value in call.reads])
        self._nodes = [value.fx for value in (*call.reads, *self._used)]

    def variants(self, valid: Mapping[str, torch.Tensor]) -> list[Rewrite]:
        call, variants = self._call, []
        numbers = written_numbers([call.fx]) | numbers_in(self._constants.values()) | self._ours.numbers()
        for sizes in size_choices(self._nodes):
            fixed = {n: torch_internals.value_at(v.meta, sizes) for n, v in enumerate(call.reads) if v.is_size}
            fixed |= self._constants
            operands = [
                replace(operand_for(v.fx, sizes, valid.get(v.fx.name)), dim_order=None, arguments=self._arguments(v))
                for n, v in enumerate(call.reads)
                if n not in fixed
            ]
            elements, by_data = largest_tensor(self._nodes, sizes), is_sized_by_data([call.fx])
            rewrite = self._rewrite(operands, fixed)
            variants.append(replace(rewrite, constants=numbers, elements=elements, is_sized_by_data=by_data))
        return variants

    def on_values(
        self, validator: EquivalenceValidator, nodes: list[Any], given: Mapping[Any, Any], label: str
    ) -> Outcome:
        """`nodes` are the operands of a call of the same form, and `given` has their values."""
        fixed = {n: given[fx] for n, fx in enumerate(nodes) if n in self._constants or self._call.reads[n].is_size}
        fed = [fx for n, fx in enumerate(nodes) if n not in fixed]
        operands = [Operand(fx.name, list(given[fx].shape), given[fx].dtype) for fx in fed]
        return validator.on_values(self._rewrite(operands, fixed), [given[fx] for fx in fed], label)

    def _arguments(self, value: Value) -> frozenset[str]:
        written = self._call.written.items()
        return frozenset(name for name, given in written if value.fx in torch_internals.tree_leaves(given))

    def _rewrite(self, operands: list[Operand], fixed: Mapping[int, Any]) -> Rewrite:
        runs = self._original.bound(fixed), self._ours.run(fixed), self._stock.run(fixed)
        original, ours, stock = (self._with_ties_resolved(run, fixed) for run in runs)
        return Rewrite(operands, original, ours, self._assumes, dtypes=dtypes_of(self._nodes), unrepaired=stock)

    def _with_ties_resolved(self, run: Run, fixed: Mapping[int, Any]) -> Run:
        """Where the order of equal elements is not specified, indices are compared by the elements that they select."""
        if not is_in_group(self._call.fx, "UNORDERED_TIES"):
            return run
        # The indices are the last result.
        positions = [n for n, value in enumerate(self._used) if value is self._call.makes[-1]]

        def selected(values: list[Any], rounding: Perturbation | None) -> list[Any]:
            results, source = run(values, rounding), fixed[0] if 0 in fixed else values[0]
            dim = self._call.lookup("dim")
            return [source.gather(dim, each) if n in positions else each for n, each in enumerate(results)]

        return selected


class _Converted:
    """One call as a MIL function of its own, built when it is first needed."""

    def __init__(
        self, call: Call, conversion: Conversion | None, constants: Mapping[int, Any], used: Sequence[Value]
    ) -> None:
        self._call, self._conversion, self._used = call, conversion, used
        self._stored = {call.reads[n]: data for n, data in constants.items() if data.numel() <= _MOST_COPIED_ELEMENTS}
        self._fed = [value for value in call.reads if value not in self._stored]

    def run(self, fixed: Mapping[int, Any]) -> Run:
        """`fixed` has the constants and the sizes. The function takes the call's other operands."""

        def run(values: list[Any], rounding: Perturbation | None) -> list[Any]:
            rest = iter(values)
            fed = {value: fixed[n] if n in fixed else next(rest) for n, value in enumerate(self._call.reads)}
            results = self._built[0]([fed[value] for value in self._fed], rounding)
            return [r if v.is_size else r.to(v.meta.dtype) for r, v in zip(results, self._used, strict=True)]

        return run

    def numbers(self) -> set[float]:
        try:
            return self._built[1]
        except CannotRun:
            return set()

    @functools.cached_property
    def _built(self) -> tuple[Run, set[float]]:
        try:
            function, variables = convert_calls([(self._call, self._conversion)], self._stored)
        except LimitError:
            raise
        except Exception as error:  # The trial conversion reports what does not convert.
            raise CannotRun(f"the op does not convert by itself ({first_line(error, 160)})") from error
        results, inputs = [variables.get(v) for v in self._used], [variables[v] for v in self._fed]
        if any(result is None for result in results):
            raise CannotRun("the converter leaves out one of the op's results")
        return interpreted(function, results, inputs), mil_numbers(function.operations)


def convert_calls(
    calls: Sequence[tuple[Call, Conversion | None]], constants: Mapping[Value, Any]
) -> tuple[Any, dict[Value, Any]]:
    """A MIL function of these calls alone, and the variable of each value. What else they read is a free variable."""
    function = internals.scratch_function(calls[0][0].graph.environment.ios)
    variables: dict[Value, Any] = {}
    symbols: dict[Any, Any] = {}
    with internals.building(function):
        for call, conversion in calls:
            for value in (value for value in call.reads if value not in variables):
                if value in constants:
                    variables[value] = mb.const(val=constants[value].detach().contiguous().numpy().copy()[()])
                else:
                    variables[value] = free_variable(function, value, symbols)
            results = convert_call(call, conversion, _lookup(call, variables))
            variables.update(zip(call.makes, results, strict=False))
    return function, variables


def _lookup(call: Call, variables: Mapping[Value, Any]) -> Callable[[Any], Any]:
    return lambda fx: variables[call.graph.values[fx]]
