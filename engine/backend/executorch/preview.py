"""Previews what one call decomposes into, using meta tensors. That is much faster than decomposing the program."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch

from engine import torch_internals
from engine.backend.executorch import internals
from engine.graph.facts.nodes import Call
from engine.graph.facts.tensors import SYMBOLIC

_MAX_PIECES = 200


class _NeedsSizes(Exception):
    """A piece takes a dynamic size, whose producer is known only in the whole program."""


class _Recorder(torch_internals.TorchDispatchMode):
    def __init__(self, kept: Collection[Any]) -> None:
        super().__init__()
        self.graph, self.kept = torch.fx.Graph(), kept
        self.nodes: dict[int, Any] = {}

    def note(self, node: Any, value: Any) -> Any:
        node.meta["val"] = value
        self.nodes[id(value)] = node
        for position, item in enumerate(value) if isinstance(value, list | tuple) else ():
            self.note(self.graph.call_function(operator.getitem, (node, position)), item)
        return value

    def node_of(self, argument: Any) -> Any:
        if isinstance(argument, SYMBOLIC):
            raise _NeedsSizes
        if isinstance(argument, torch.Tensor) and id(argument) not in self.nodes:
            self.note(self.graph.placeholder("x"), argument)
        return self.nodes[id(argument)] if isinstance(argument, torch.Tensor) else argument

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.graph.nodes) > _MAX_PIECES:
            raise OverflowError
        if op not in self.kept:
            with self:
                result = self.decompose(op, args, kwargs or {})
            if result is not NotImplemented:
                return result
        node = self.graph.call_function(op, *torch.fx.node.map_aggregate((tuple(args), kwargs or {}), self.node_of))
        return self.note(node, op(*args, **(kwargs or {})))

    def decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        return internals.decomposition_table().get(op, op.decompose)(*args, **kwargs)


def pieces_of(call: Call, kept: Collection[Any]) -> torch.fx.Graph | None:
    """Returns the graph that the call decomposes into, or None if it cannot be previewed."""
    if any(value.is_size or value.data_dependent for value in call.reads + call.makes):
        return None

    def empty(node: Any) -> Any:
        return torch.empty(node.meta["val"].shape, dtype=node.meta["val"].dtype, device="meta")

    recorder = _Recorder(kept)
    try:
        # Only in inference mode do composite ops reach the recorder whole.
        with torch.inference_mode(), torch_internals.on_sizes_of([value.meta for value in call.reads]):
            args, kwargs = torch.fx.map_arg((call.fx.args, call.fx.kwargs), empty)
            kwargs = {name: "meta" if name == "device" else value for name, value in kwargs.items()}
            with recorder:
                result = recorder.decompose(call.fx.target, args, kwargs)
        recorder.graph.output([recorder.node_of(leaf) for leaf in torch_internals.tree_leaves(result)])
    except Exception:
        return None
    return None if result is NotImplemented else recorder.graph
