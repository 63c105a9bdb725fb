"""Compares what a rule's `convert:` builds with torch's own op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb

from engine.coreml import internals
from engine.coreml.conversion.expressions import Conversion, convert_call
from engine.coreml.conversion.tensors import free_variable
from engine.coreml.equivalence import interpreted
from engine.errors import LimitError
from engine.facts import torch_internals
from engine.facts.nodes import Call, Value
from engine.numerics.equivalence import CannotRun, EquivalenceCheck, Mismatch, Rewrite
from engine.numerics.perturbation import Perturbation
from engine.numerics.refinement import Run
from engine.numerics.roles import is_in_group
from engine.numerics.subgraphs import Subgraph, largest_tensor, operand_for, size_choices
from engine.numerics.thresholds import SMALL_CONSTANT_ELEMENTS

# Converters write into constants, so each gets a copy. A larger weight is passed at run time, and is not copied.
_MOST_COPIED_ELEMENTS = 1 << 16


class ConversionCheck:
    """Each distinct call is compared once."""

    def __init__(self, check: EquivalenceCheck, examples: Mapping[str, torch.Tensor] | None = None) -> None:
        """`examples` are valid values for some nodes, by name."""
        self._check, self._examples = check, examples or {}
        self._known: dict[Any, Mismatch | None] = {}

    def __call__(self, call: Call, conversion: Conversion | None) -> Mismatch | None:
        """None also where the call cannot be run. Without a conversion, the stock converter is tried."""
        used = [value for value in call.makes if value.readers or value.returned]
        small = [value.data() for value in call.reads if value.folds and value.numel <= SMALL_CONSTANT_ELEMENTS]
        data = repr([None if each is None or each.is_meta else each.tolist() for each in small])
        key = call.signature(), conversion, tuple(map(call.makes.index, used)), data
        if key not in self._known:
            self._known[key] = self._mismatch(call, conversion, used) if used else None
        return self._known[key]

    def _mismatch(self, call: Call, conversion: Conversion | None, used: list[Value]) -> Mismatch | None:
        if is_in_group(call.fx, "UNORDERED_INDICES") and not call.reads[0].meta.is_floating_point():
            return None  # Among integers, most elements are tied.
        if is_in_group(call.fx, "UNORDERED_TIES"):
            used = [value for value in used if value is call.makes[0]]
        constants = {v: data for v in call.reads if v.folds and (data := v.data()) is not None and not data.is_meta}
        ours, stock = (_Converted(call, each, constants, used) for each in (conversion, None))
        original = Subgraph([value.fx for value in used], [value.fx for value in call.reads])
        nodes, variants = [value.fx for value in (*call.reads, *used)], []
        for sizes in size_choices(nodes):
            given = {v: torch_internals.value_at(v.meta, sizes) for v in call.reads if v.is_size} | constants
            fed = [value.fx for value in call.reads if value not in given]
            operands = [replace(operand_for(fx, sizes, self._examples.get(fx.name)), dim_order=None) for fx in fed]
            in_torch = original.bound({call.reads.index(value): data for value, data in given.items()})
            run = ours.run(given)
            # What only prepares the operands for the stock converter is not to blame for that converter's arithmetic.
            unrepaired = _or_else(stock.run(given), in_torch if conversion and conversion.replaces_converter else run)
            variants.append(Rewrite(operands, in_torch, run, largest_tensor(nodes, sizes), unrepaired))
        mismatch = self._check.mismatch(variants)
        # A later pass makes some programs valid, such as one that gathers at a negative index.
        if mismatch and conversion and mismatch.is_error:
            with_stock = self(call, None)
            return None if with_stock and with_stock.is_error else mismatch
        return mismatch


class _Converted:
    """One call as a MIL function of its own, built when it is first run."""

    def __init__(
        self, call: Call, conversion: Conversion | None, constants: Mapping[Value, Any], used: Sequence[Value]
    ) -> None:
        self._call, self._conversion, self._used = call, conversion, used
        self._stored = {value: data for value, data in constants.items() if data.numel() <= _MOST_COPIED_ELEMENTS}
        self._fed = [value for value in call.reads if value not in self._stored]
        self._run: Run | None = None

    def run(self, given: Mapping[Value, Any]) -> Run:
        """`given` has the constants and the sizes. The function takes the call's other operands."""

        def run(values: list[Any], rounding: Perturbation | None) -> list[Any]:
            rest = iter(values)
            fed = {value: given[value] if value in given else next(rest) for value in self._call.reads}
            results = self._built()([fed[value] for value in self._fed], rounding)
            return [r if v.is_size else r.to(v.meta.dtype) for r, v in zip(results, self._used, strict=True)]

        return run

    def _built(self) -> Run:
        if self._run is None:
            try:
                function, variables = convert_calls([(self._call, self._conversion)], self._stored)
            except LimitError:
                raise
            except Exception as error:  # The trial conversion reports what does not convert.
                raise CannotRun from error
            self._run = interpreted(function, [variables[v] for v in self._used], [variables[v] for v in self._fed])
        return self._run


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


def _or_else(first: Run, second: Run) -> Run:
    def run(values: list[Any], rounding: Perturbation | None) -> list[Any]:
        try:
            return first(values, rounding)
        except CannotRun:
            return second(values, rounding)

    return run
