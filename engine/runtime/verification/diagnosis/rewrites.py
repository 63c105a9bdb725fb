"""Finds the rule whose `replace:` changes a result, by rewriting the model again on the values of the failing call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from engine.backend.coreml import internals as coreml_internals
from engine.backend.executorch import internals
from engine.graph.evaluation.example_values import ExampleValues
from engine.graph.program import user_inputs
from engine.graph.rewriting.rewriter import Rewriter
from engine.graph.rewriting.validation import Replacement, Sides
from engine.numerics.equivalence import EquivalenceValidator, Mismatch
from engine.runtime.execution.delegates import SavedDelegate
from engine.runtime.verification.calls.schedule import MethodCall
from engine.runtime.verification.diagnosis.float16 import blame
from engine.runtime.verification.result import Culprit


class _Found(BaseException):
    """Ends the rewriting, past the handlers that report a rule's own errors."""


def rewrite_culprit(program: Any, call: MethodCall, delegates: Sequence[SavedDelegate]) -> Culprit | None:
    """None if every replacement is right on these values, or if the rules are not known, as for a finished file."""
    conversions = (coreml_internals.delegate_of(delegate.program) for delegate in delegates if delegate.program)
    if (conversion := next(filter(None, conversions), None)) is None:
        return None
    functional = program.run_decompositions({})
    names = [fx.name for fx in user_inputs(functional)]
    buffers = functional.graph_signature.inputs_to_buffers
    state = {name: call.wanted.before[target] for name, target in buffers.items() if target in call.wanted.before}
    examples = ExampleValues({"this call's values": state | dict(zip(names, call.inputs, strict=True))})
    validator = EquivalenceValidator(conversion.rulebook.environment.precision)

    def stop_if_wrong(replacement: Replacement) -> None:
        sides = Sides(replacement)
        for label, given in examples.of(replacement.graph, sides.inputs):
            if isinstance(mismatch := sides.on_values(validator, given, label), Mismatch):
                detail = f"the `replace:` of rule {replacement.rule} is wrong: {mismatch}"
                node = next(iter(replacement.results))
                raise _Found(blame("rewrite", node.args[0] if node.target is operator.getitem else node, detail))

    try:
        Rewriter(conversion.rulebook, internals.libraries(), stop_if_wrong).rewrite(functional)
    except _Found as found:
        return found.args[0]
    return None
