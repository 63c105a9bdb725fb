"""Propagates new strides through a graph, after a replacement has changed its result's dim order."""

from __future__ import annotations

import heapq
from typing import Any

import torch

from engine import hooks, torch_internals
from engine.graph import ops
from engine.graph.program import weights_of
from engine.graph.rewriting import stored_tensors
from engine.graph.rewriting.builder import insert_before

_aten = torch.ops.aten


class Strides:
    def __init__(self) -> None:
        # For each node whose strides have changed, its earlier fake tensor.
        self._former: dict[Any, Any] = {}

    def update(self, fx: Any, example: Any) -> None:
        if _layout(example) != _layout(fx.meta["val"]):
            self._former.setdefault(fx, fx.meta["val"])
        fx.meta["val"] = example

    def pass_on(self) -> list[Any]:
        """Updates the nodes after those that changed, and returns every node that it touched or added.

        An op that counts on the former strides, as a view may, is given a copy that has them.
        """
        pending, touched = sorted({user for fx in self._former for user in fx.users}), list[Any]()
        while pending:
            fx = heapq.heappop(pending)
            if (touched and touched[-1] is fx) or not _layout(fx.meta.get("val")) or fx.meta.get("unbacked_bindings"):
                continue
            if (example := _recomputed(fx)) is None:
                for source in [source for source in fx.all_input_nodes if source in self._former]:
                    touched += (copy := _in_order_of(self._former[source], source, fx))
                    fx.replace_input_with(source, copy[-1])
            elif _layout(example) != _layout(fx.meta["val"]):
                self.update(fx, example)
                for user in fx.users:
                    heapq.heappush(pending, user)
            touched.append(fx)
        return touched


def store_buffers_plainly(program: Any) -> None:
    """A buffer that the model writes gets the default dim order, which is the one that its new value will have."""
    signature, strides = program.graph_signature, Strides()
    for fx in program.graph.find_nodes(op="placeholder"):
        name = signature.inputs_to_buffers.get(fx.name)
        is_written = name in signature.buffers_to_mutate.values() or hooks.SHARED_BUFFER in fx.meta.get("custom", {})
        if is_written and torch_internals.has_odd_strides(example := fx.meta["val"]):
            stored_tensors.store(program, name, weights_of(program)[name].detach().contiguous())
            with torch_internals.like(example):
                strides.update(fx, example.contiguous())
    strides.pass_on()


def _layout(example: Any) -> list[tuple[str, bool]]:
    tensors = filter(torch.is_tensor, torch_internals.tree_leaves(example))
    return [(str(tensor.stride()), tensor.is_conj()) for tensor in tensors]


def _recomputed(fx: Any) -> Any:
    if torch_internals.is_higher_order(fx.target) or torch_internals.names_strides(fx.target):
        return None
    try:
        with torch_internals.like(next(filter(torch.is_tensor, torch_internals.tree_leaves(fx.meta["val"])))):
            return ops.call_node(fx, lambda source: source.meta["val"])
    except (RuntimeError, ValueError):
        return None


def _in_order_of(former: Any, source: Any, reader: Any) -> list[Any]:
    """The nodes that copy `source` to the dim order of `former`."""
    order, added = torch_internals.dims_by_stride(former), []
    steps: list[tuple[Any, list[Any], dict[str, Any]]] = [
        (_aten.permute.default, [order], {}),
        (_aten.clone.default, [], {"memory_format": torch.contiguous_format}),
        (_aten.permute.default, [[order.index(dim) for dim in range(len(order))]], {}),
    ]
    # An op that addresses memory is given it flat, since ExecuTorch would copy a permuted view to the default order.
    if torch_internals.names_strides(reader.target):
        steps[2] = (_aten.view.default, [[-1]], {})
    for op, args, kwargs in steps[1:2] if order == sorted(order) else steps:
        with torch_internals.like(former):
            source = insert_before(reader, op, [source, *args], kwargs, op(source.meta["val"], *args, **kwargs))
            added.append(source)
    return added
