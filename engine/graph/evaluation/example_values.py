"""The values that the nodes of an FX graph have on the model's own calls."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from engine import torch_internals
from engine.graph import ops
from engine.graph.evaluation.known_values import KnownValues
from engine.graph.evaluation.subgraphs import AS_COPIES
from engine.graph.facts.nodes import GraphContext


class ExampleValues:
    def __init__(self, calls: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """`calls` has each call's inputs by their placeholders' names, under a label that reads well after "on"."""
        self._calls = calls or {}
        self._graph: GraphContext | None = None
        # Only those of the latest FX graph are kept.
        self._fx_graph: Any = None
        self._known: dict[str, KnownValues] = {}

    def of(self, graph: GraphContext, nodes: Sequence[Any]) -> Iterator[tuple[str, dict[Any, Any]]]:
        """The label of each call on which these nodes can be computed, with their values."""
        self._graph = graph
        if nodes and nodes[0].graph is not self._fx_graph:
            self._fx_graph, sources_of = nodes[0].graph, operator.attrgetter("all_input_nodes")
            self._known = {
                label: KnownValues(sources_of, functools.partial(self._compute, inputs))
                for label, inputs in self._calls.items()
            }
        for label, known in self._known.items() if nodes else ():
            if (values := known.of(nodes)) is not None:
                yield label, dict(zip(nodes, values, strict=True))

    def forget(self) -> None:
        self._graph, self._fx_graph, self._known = None, None, {}

    def _compute(self, inputs: Mapping[str, Any], fx: Any, value_of: Callable[[Any], Any]) -> Any:
        assert self._graph is not None
        if fx.op == "placeholder":
            value = inputs.get(fx.name, self._graph.values[fx].stored)
            if value is None or getattr(value, "is_meta", False):
                raise LookupError(f"{fx.name} has no value")
            return value.to(fx.meta["val"].dtype) if torch.is_tensor(value) else value
        if fx.op == "get_attr":
            return operator.attrgetter(fx.target)(fx.graph.owning_module)
        if (overload := torch_internals.overload_of(fx.target)) and torch_internals.schema(overload).is_mutable:
            raise ValueError(f"{fx.name} would write to the user's tensors")
        return ops.call_node(fx, value_of, AS_COPIES.get(fx.target))
