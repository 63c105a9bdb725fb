"""Which inputs a graph writes in place. A fresh export does not list them in its signature."""

from __future__ import annotations

from typing import Any

import torch

from engine.facts import ops, torch_internals


def written_inputs(graph: torch.fx.Graph) -> set[Any]:
    """Also through views."""
    bases: dict[Any, Any] = {}
    written: set[Any] = set()
    for fx in graph.nodes:
        sources = fx.all_input_nodes
        if overload := torch_internals.overload_of(fx.target):
            schema, given = torch_internals.schema(overload), ops.bind(ops.name_of(overload), fx.args, fx.kwargs)
            for argument in schema.arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    written |= {bases.get(leaf, leaf) for leaf in torch_internals.tree_leaves(given.get(argument.name))}
            if sources and any(result.alias_info for result in schema.returns):
                bases[fx] = bases.get(sources[0], sources[0])
        elif sources and sources[0] in bases and ops.name_of(fx.target) == "getitem":
            bases[fx] = bases[sources[0]]
        elif torch_internals.is_higher_order(fx.target):
            written |= {bases.get(source, source) for source in _written_in_body(graph, fx)}
    return written - {None}


def _written_in_body(graph: torch.fx.Graph, fx: Any) -> list[Any]:
    """Export wraps a stretch under no_grad or autocast in a body, whose inputs are the call's last arguments."""
    found = []
    for source in fx.all_input_nodes:
        body = getattr(graph.owning_module, source.target, None) if source.op == "get_attr" else None
        if body is not None and hasattr(body, "graph"):
            inner = written_inputs(body.graph)
            inputs = body.graph.find_nodes(op="placeholder")
            pairs = zip(reversed(inputs), reversed(torch_internals.tree_leaves(list(fx.args))), strict=False)
            found += [outer for placeholder, outer in pairs if placeholder in inner]
    return found
