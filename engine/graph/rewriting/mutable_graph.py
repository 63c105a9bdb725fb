"""A graph's facts, kept up to date while its nodes are replaced."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import Any

from engine.graph.facts.graph import Graph, GraphSource
from engine.graph.facts.nodes import Call, Value


class EditableGraph(Graph):
    """An update takes time in proportion to the nodes that changed, and not to the graph."""

    constants: set[Value]

    def __init__(self, source: GraphSource, sizes_cross_edges: bool = False) -> None:
        self._fx_graph = source.fx_graph
        super().__init__(source, sizes_cross_edges=sizes_cross_edges)
        self._branches = {fx.graph: call.branch for fx, call in self.call_at.items()}

    def add_weight(self, fx: Any, data: Any) -> None:
        self._add_node(fx, "")
        value = self.values[fx]
        value.role, value.label, value.stored = "weight", fx.name, data
        self.constants.add(value)

    def update(self, changed: Iterable[Any], erased: Collection[Any]) -> set[Any]:
        """`changed` are the FX nodes that are new or differ. Returns every node whose facts may differ now."""
        affected: set[Any] = set()
        for fx in erased:
            affected |= self._remove(fx)
            self.values.pop(fx, None)
        # The results of a call with several are read by nodes of their own.
        nodes = {each for fx in changed if fx not in erased for each in (fx, *filter(_unpacks, fx.users))}
        for fx in sorted(nodes):
            affected |= self._rebuild(fx)
        pending = [self.call_at[fx] for fx in sorted(nodes, reverse=True) if fx in self.call_at]
        while pending:
            call = pending.pop()
            affected.update(reader.fx for value in call.makes for reader in value.readers)
            if self._settle_constants(call):
                pending += [reader for value in call.makes for reader in value.readers]
        self.forget_analyses()
        return (affected | nodes).difference(erased)

    def _in_order(self) -> list[Call]:
        in_branches = [call for call in self.call_at.values() if call.branch]
        return in_branches + [self.call_at[fx] for fx in self._fx_graph.nodes if fx in self.call_at]

    def _remove(self, fx: Any) -> set[Any]:
        """Returns the nodes that have lost a user."""
        if (call := self.call_at.pop(fx, None)) is None:
            return set()
        self._unpacked.pop(fx, None)
        for value in call.reads:
            value.readers.remove(call)
        return _nodes_of(call.reads)

    def _rebuild(self, fx: Any) -> set[Any]:
        affected, old = self._remove(fx), self.values.pop(fx, None)
        if fx.op == "placeholder" and old is not None:
            old.meta, self.values[fx] = fx.meta["val"], old
            return affected
        self._add_node(fx, self._branches.get(fx.graph, ""))
        if old is not None and (new := self.values.get(fx)) not in (None, old):
            assert new is not None
            new.readers, new.returned = old.readers, old.returned
            for reader in new.readers:
                reader.reads = [new if value is old else value for value in reader.reads]
            if old in self.constants:
                self.constants.add(new)
            if old in self.new_states:
                self.writes = {buffer: new if value is old else value for buffer, value in self.writes.items()}
                self.new_states = set(self.writes.values())
        return affected | (_nodes_of(self.call_at[fx].reads) if fx in self.call_at else set())

    def _settle_constants(self, call: Call) -> bool:
        """Says whether the call's results have become constants, or have stopped being so."""
        folds = call.can_fold and self.constants.issuperset(call.reads)
        changed = [value for value in call.makes if (value in self.constants) != folds]
        (self.constants.update if folds else self.constants.difference_update)(changed)
        return bool(changed)


def _unpacks(fx: Any) -> bool:
    return fx.target is operator.getitem


def _nodes_of(values: Iterable[Value]) -> set[Any]:
    return {fx for value in values for fx in (value.fx, value.made_by and value.made_by.fx) if fx is not None}
