"""Marks a program's nodes as the planner decided."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from engine import hooks, torch_internals
from engine.backend.coreml.conversion.expressions import Conversion
from engine.backend.coreml.delegate import DelegateConversion
from engine.graph.facts.tensors import SYMBOLIC
from engine.graph.planning.layout import Layout

_KEYS = {hooks.DELEGATION_TAG, hooks.CONVERSION, hooks.DELEGATE}


def tag_name(partition: int) -> str:
    return f"tag{partition}"


def tag_program(program: Any, layout: Layout, conversions: Sequence[DelegateConversion]) -> None:
    graph = layout.graph
    for node in program.graph.nodes:
        for key in _KEYS.intersection(node.meta):
            del node.meta[key]
    for number, partition in enumerate(layout.partitions):
        partition.calls[0].fx.meta[hooks.DELEGATE], tag = conversions[number], tag_name(number)
        for call in partition.calls:
            for node in (call.fx, *call.getitems):
                node.meta[hooks.DELEGATION_TAG] = tag
            if (firings := layout.of(call).firings) and (conversion := Conversion.of(firings, graph.environment)):
                call.fx.meta[hooks.CONVERSION] = conversion
        for value in partition.entering if graph.is_dynamic else ():
            _declare_sizes(program, value.meta)
    for weight in graph.inputs:
        partitions = [owner for reader in weight.readers if (owner := layout.of(reader).partition) is not None]
        if weight.folds and partitions:
            # ExecuTorch copies the weight for its consumers in other partitions.
            weight.fx.meta[hooks.DELEGATION_TAG] = tag_name(min(partitions))
            weight.fx.meta[hooks.WEIGHT] = weight.label
    for decision in layout.state:
        # Export leaves a written buffer marked as needing gradients, and to_executorch() then cannot write to it.
        if decision.buffer.meta.requires_grad:
            decision.buffer.fx.meta["val"] = decision.buffer.meta.detach()
        if decision.partition is not None:
            decision.buffer.fx.meta[hooks.DELEGATION_TAG] = tag_name(decision.partition)
        elif decision.buffer.readers and decision.buffer.stored is not None and decision.buffer.stored.any():
            # ExecuTorch would drop the initial value.
            decision.buffer.fx.meta[hooks.INITIALIZED_BUFFER] = True


def _declare_sizes(program: Any, tensor: Any) -> None:
    """Lists a range for each dynamic size, even a derived one such as 2*n, as coremltools requires of inputs."""
    for size in getattr(tensor, "shape", ()):
        if isinstance(size, SYMBOLIC) and not isinstance(torch_internals.size_of(size), int):
            program.range_constraints.setdefault(*torch_internals.range_of(size))
