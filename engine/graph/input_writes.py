"""Which inputs a graph writes in place. A fresh export does not list them in its signature."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from engine import torch_internals
from engine.graph import ops


def written_inputs(graph: torch.fx.Graph) -> set[Any]:
    """Returns the nodes that are written in place, directly or through a view."""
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
    """Finds writes in a subgraph, such as a no_grad or autocast region. Its inputs are the call's last arguments."""
    found = []
    for source in fx.all_input_nodes:
        body = getattr(graph.owning_module, source.target, None) if source.op == "get_attr" else None
        if body is not None and hasattr(body, "graph"):
            inner = written_inputs(body.graph)
            inputs = body.graph.find_nodes(op="placeholder")
            pairs = zip(reversed(inputs), reversed(torch_internals.tree_leaves(list(fx.args))), strict=False)
            found += [outer for placeholder, outer in pairs if placeholder in inner]
    return found


def written_buffers(program: Any) -> set[str]:
    signature = program.graph_signature
    in_place = {signature.inputs_to_buffers.get(getattr(fx, "name", None)) for fx in written_inputs(program.graph)}
    return {*signature.buffers_to_mutate.values(), *in_place} - {None}


def shared_buffers(programs: Mapping[str, Any]) -> dict[str, set[str]]:
    """For each method, the buffers that it and another method use, and that one of them writes."""
    users: dict[tuple[Any, ...], set[str]] = {}
    written: set[tuple[Any, ...]] = set()
    for method, program in programs.items() if len(programs) > 1 else ():
        targets, own = program.graph_signature.inputs_to_buffers, written_buffers(program)
        for fx in program.graph.find_nodes(op="placeholder"):
            if fx.name in targets and (fx.users or targets[fx.name] in own):
                key = targets[fx.name], str(fx.meta["val"].shape), fx.meta["val"].dtype
                users.setdefault(key, set()).add(method)
                written.update([key] * (targets[fx.name] in own))
    shared = [key for key in written if len(users[key]) > 1]
    return {method: {key[0] for key in shared if method in users[key]} for method in programs}
