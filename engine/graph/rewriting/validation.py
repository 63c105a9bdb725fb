"""Compares what a `replace:` has built with the nodes that it is about to replace."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from engine import torch_internals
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
from engine.graph.facts.graph import Graph
from engine.graph.inputs.shapes import Sizes
from engine.graph.program import cone
from engine.language.rules.format import Assumptions
from engine.numerics.distributions import Operand
from engine.numerics.equivalence import (
    EquivalenceValidator,
    Mismatch,
    Outcome,
    Rewrite,
    Unvalidated,
    combined,
    fingerprint,
    unvalidated_note,
)


@dataclass(frozen=True)
class Replacement:
    graph: Graph
    rule: str
    assumes: Assumptions
    # The nodes of the old results, and the new node for each.
    results: Mapping[Any, Any]
    # The nodes that were built.
    added: Sequence[Any]
    # The nodes that the rule matched or looked through, and those that it only looked at.
    matched: Collection[Any]
    visited: Collection[Any]

    def inner_nodes(self) -> tuple[list[Any], list[Any]]:
        """The nodes that either side computes, and the nodes that stand for their inputs."""
        inner = {*self.results, *self.added, *self.matched}
        sources = {source for fx in inner for source in fx.all_input_nodes}
        # If one input is computed from another by nodes that the rule looked at, the two are not independent.
        for fx in sorted(self.visited):
            if any(source in sources or source in inner for source in fx.all_input_nodes):
                inner.add(fx)
        return cone([*self.results, *self.results.values()], lambda fx: fx in inner or self._is_computed_here(fx))

    def _is_computed_here(self, fx: Any) -> bool:
        """A constant that is too large for the graph to keep its data is computed from the weights."""
        value = self.graph.values.get(fx)
        if value is None:
            return fx.op == "call_function"  # It has several results, or is a size that the rule has added.
        return value.folds and value.made_by is not None and value.data() is None


class ReplacementValidator:
    """Compares each match on the model's own values, and each distinct one on generated values."""

    def __init__(self, validator: EquivalenceValidator, examples: ExampleValues | None = None) -> None:
        self._validator, self._examples = validator, examples or ExampleValues()
        self._known: dict[Any, Outcome] = {}
        # By rule, for those that were applied without a comparison.
        self.notes: dict[str, str] = {}

    def __call__(self, replacement: Replacement) -> Mismatch | None:
        outcome = self.outcome(replacement)
        if not isinstance(outcome, Unvalidated):
            return outcome
        self.notes.setdefault(replacement.rule, unvalidated_note("replace", replacement.rule, outcome))
        return None

    def outcome(self, replacement: Replacement) -> Outcome:
        sides = Sides(replacement)
        if (key := sides.key()) not in self._known:
            self._known[key] = self._validator.on_generated([sides.at(sizes) for sizes in size_choices(sides.nodes)])
        known = self._examples.of(replacement.graph, sides.inputs)
        on_examples = (sides.on_values(self._validator, given, label) for label, given in known)
        return combined(itertools.chain([self._known[key]], on_examples))


class Sides:
    """The old and the new nodes as two functions of the same inputs."""

    def __init__(self, replacement: Replacement) -> None:
        self._inner, self.inputs = replacement.inner_nodes()
        self.nodes, self._assumes = self._inner + self.inputs, replacement.assumes
        self._values = [replacement.graph.values[fx] for fx in self.inputs]
        self._old = Subgraph(list(replacement.results), self.inputs)
        self._new = Subgraph(list(replacement.results.values()), self.inputs)
        known = ((n, value.data()) for n, value in enumerate(self._values) if value.folds)
        self._constants = {n: data for n, data in known if data is not None and not data.is_meta}

    def key(self) -> Any:
        constants = tuple((n, fingerprint(data)) for n, data in self._constants.items())
        forms = [(value.form, value.folds, torch_internals.has_odd_strides(value.meta)) for value in self._values]
        return self._old.structure(), self._new.structure(), repr(forms), constants, str(self._assumes)

    def on_values(self, validator: EquivalenceValidator, given: Mapping[Any, Any], label: str) -> Outcome:
        """`given` has the values of all inputs, by node."""
        fixed = {n: given[fx] for n, fx in enumerate(self.inputs) if n in self._constants or self._values[n].is_size}
        fed = [fx for n, fx in enumerate(self.inputs) if n not in fixed]
        operands = [Operand(fx.name, list(given[fx].shape), given[fx].dtype) for fx in fed]
        return validator.on_values(self._rewrite(operands, fixed), [given[fx] for fx in fed], label)

    def at(self, sizes: Sizes) -> Rewrite:
        fixed, operands = dict(self._constants), []
        for position, fx in enumerate(self.inputs):
            if position in fixed:
                continue
            if torch.is_tensor(meta := fx.meta["val"]):
                operands.append(operand_for(fx, sizes))
            else:
                fixed[position] = torch_internals.value_at(meta, sizes)
        return replace(
            self._rewrite(operands, fixed),
            constants=written_numbers(self._inner) | numbers_in(self._constants.values()),
            elements=largest_tensor(self.nodes, sizes),
            is_sized_by_data=is_sized_by_data(self._inner),
        )

    def _rewrite(self, operands: list[Operand], fixed: Mapping[int, Any]) -> Rewrite:
        dtypes = dtypes_of(self._old.graph.nodes)
        return Rewrite(operands, self._old.bound(fixed), self._new.bound(fixed), self._assumes, dtypes=dtypes)
