"""Compares what a `replace:` has built with the nodes that it is about to replace."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine.facts import torch_internals
from engine.facts.graph import Graph
from engine.numerics.equivalence import EquivalenceCheck, Mismatch, Rewrite
from engine.numerics.shapes import Sizes
from engine.numerics.subgraphs import Subgraph, cone, has_complex, largest_tensor, operand_for, size_choices
from engine.numerics.thresholds import SMALL_CONSTANT_ELEMENTS


@dataclass(frozen=True)
class Replacement:
    graph: Graph
    rule: str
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


class ReplacementCheck:
    """Each distinct match is compared once. Weights are read where they are, and other inputs are generated."""

    def __init__(self, precision: str) -> None:
        self._check = EquivalenceCheck(precision)
        self._known: dict[Any, Mismatch | None] = {}

    def __call__(self, replacement: Replacement) -> Mismatch | None:
        sides = Sides(replacement)
        if (key := sides.key()) not in self._known:
            self._known[key] = self._check.mismatch([sides.at(sizes) for sizes in size_choices(sides.nodes)])
        return self._known[key]


class Sides:
    """The old and the new nodes as two functions of the same inputs."""

    def __init__(self, replacement: Replacement) -> None:
        inner, self.inputs = replacement.inner_nodes()
        self.nodes, self._values = inner + self.inputs, [replacement.graph.values[fx] for fx in self.inputs]
        self._old = Subgraph(list(replacement.results), self.inputs)
        self._new = Subgraph(list(replacement.results.values()), self.inputs)
        self._constants = {n: data for n, v in enumerate(self._values) if v.folds and (data := v.data()) is not None}

    def key(self) -> Any:
        small = [
            (n, data.flatten().tolist())
            for n, data in self._constants.items()
            if data.numel() <= SMALL_CONSTANT_ELEMENTS
        ]
        forms = [(value.form, value.folds, torch_internals.has_odd_strides(value.meta)) for value in self._values]
        return self._old.structure(), self._new.structure(), repr(forms), repr(small)

    def at(self, sizes: Sizes, given: Mapping[Any, Any] | None = None) -> Rewrite:
        """`given` has the values of all inputs, by node, in place of generated ones."""
        fixed, operands = dict(self._constants), []
        for position, fx in enumerate(self.inputs):
            if position in fixed:
                continue
            if torch.is_tensor(meta := fx.meta["val"]):
                operands.append(operand_for(fx, sizes))
            else:
                fixed[position] = given[fx] if given else torch_internals.value_at(meta, sizes)
        elements, is_complex = largest_tensor(self.nodes, sizes), has_complex(self.nodes)
        return Rewrite(operands, self._old.bound(fixed), self._new.bound(fixed), elements, is_complex=is_complex)
