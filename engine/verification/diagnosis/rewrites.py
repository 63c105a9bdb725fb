"""Finds the rule whose `replace:` changes a result, by rewriting the model again on the values of the failing call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from engine.coreml import internals as coreml_internals
from engine.executorch import internals
from engine.facts.program import weights_of
from engine.numerics.distributions import BOTH_SIGNS
from engine.numerics.eager import EagerInterpreter, cloned, run_program
from engine.numerics.equivalence import EquivalenceCheck, Mismatch
from engine.numerics.subgraphs import size_choices
from engine.rewriting.checking import Replacement, Sides
from engine.rewriting.rewriter import Rewriter
from engine.runtime.delegates import SavedDelegate
from engine.verification.calls.schedule import MethodCall
from engine.verification.diagnosis.float16 import blame
from engine.verification.result import Culprit


class _Found(BaseException):
    """Ends the rewriting, past the handlers that report a rule's own errors."""


def rewrite_culprit(program: Any, call: MethodCall, delegates: Sequence[SavedDelegate]) -> Culprit | None:
    """None if every replacement is right on these values, or if the rules are not known, as for a finished file."""
    conversions = (coreml_internals.delegate_of(delegate.program) for delegate in delegates if delegate.program)
    if (conversion := next(filter(None, conversions), None)) is None:
        return None
    functional = program.run_decompositions({})
    walk = EagerInterpreter(functional.graph_module, keep_values=True)
    data = weights_of(functional)
    data |= {name: value.to(data[name].dtype, copy=True) for name, value in call.wanted.before.items() if name in data}
    run_program(functional, walk, data, list(map(cloned, call.inputs)))
    check = _OnKnownValues(walk.env, conversion.rulebook.environment.precision)
    try:
        Rewriter(conversion.rulebook, internals.libraries(), check).rewrite(functional)
    except _Found as found:
        return found.args[0]
    return None


class _OnKnownValues:
    def __init__(self, values: dict[Any, Any], precision: str) -> None:
        self._values, self._check = values, EquivalenceCheck(precision)

    def __call__(self, replacement: Replacement) -> Mismatch | None:
        sides = Sides(replacement)
        given = {fx: self._value(fx, replacement) for fx in sides.inputs}
        rewrite = sides.at(size_choices(sides.nodes)[0], given)
        by_name = {fx.name: value for fx, value in given.items()}
        values = [by_name[operand.name].to(operand.dtype) for operand in rewrite.operands]
        if mismatch := self._check.on_values(rewrite, iter([values]), replace(BOTH_SIGNS, name="this call's values")):
            detail = f"the `replace:` of rule {replacement.rule} is wrong: {mismatch}"
            node = next(iter(replacement.results))
            raise _Found(blame("rewrite", node.args[0] if node.target is operator.getitem else node, detail))
        return None

    def _value(self, fx: Any, replacement: Replacement) -> Any:
        """A node that an earlier replacement added is computed now."""
        if fx not in self._values:
            if fx.op == "placeholder":
                return replacement.graph.values[fx].stored
            args, kwargs = torch.fx.map_arg((fx.args, fx.kwargs), lambda source: self._value(source, replacement))
            self._values[fx] = fx.target(*args, **kwargs)
        return self._values[fx]
