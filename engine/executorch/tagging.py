"""Marks a program's nodes as the planner decided."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from engine.coreml import internals
from engine.coreml.conversion import Conversion
from engine.coreml.delegate import WEIGHT, DelegateConversion
from engine.executorch.internals import FORGETS_RANGES
from engine.facts import torch_internals
from engine.facts.tensors import SYMBOLIC
from engine.planning.layout import Layout

TAG = "delegation_tag"


def tag_name(partition: int) -> str:
    return f"tag{partition}"


def tag_program(program: Any, layout: Layout, conversions: Sequence[DelegateConversion]) -> None:
    graph = layout.graph
    for node in program.graph.nodes:
        for key in (TAG, internals.CONVERSION, internals.DELEGATE):
            node.meta.pop(key, None)
    for number, partition in enumerate(layout.partitions):
        partition.calls[0].fx.meta[internals.DELEGATE] = conversions[number]
        for call in partition.calls:
            for node in (call.fx, *call.getitems):
                node.meta[TAG] = tag_name(number)
            if (firings := layout.of(call).firings) and (conversion := Conversion.of(firings, graph.environment)):
                call.fx.meta[internals.CONVERSION] = conversion
        for value in partition.entering if graph.is_dynamic else ():
            _declare_sizes(program, value.meta)
    for weight in graph.inputs:
        homes = [home for reader in weight.readers if (home := layout.of(reader).partition) is not None]
        if weight.folds and homes:
            # ExecuTorch copies it for its users elsewhere.
            weight.fx.meta[TAG] = tag_name(min(homes))
            weight.fx.meta[WEIGHT] = weight.label
    for decision in layout.state:
        # Export leaves a written buffer marked as needing gradients, and to_executorch() then cannot write to it.
        if decision.buffer.meta.requires_grad:
            decision.buffer.fx.meta["val"] = decision.buffer.meta.detach()
        if decision.partition is not None:
            decision.buffer.fx.meta[TAG] = tag_name(decision.partition)


def restore_ranges(program: Any, exported: Any) -> None:
    """ExecuTorch 1.5.1 raises the user's minimum of 1 to 2, and a delegate so declared refuses a call of size 1."""
    for size, bounds in exported.range_constraints.items() if FORGETS_RANGES else ():
        symbols = getattr(size, "free_symbols", None)
        if symbols and symbols <= program.range_constraints.keys():
            program.range_constraints[size] = bounds


def _declare_sizes(program: Any, tensor: Any) -> None:
    """coremltools takes a dynamic input only if each size, a derived one such as 2*n too, has a listed range."""
    for size in getattr(tensor, "shape", ()):
        if isinstance(size, SYMBOLIC) and not isinstance(torch_internals.size_of(size), int):
            program.range_constraints.setdefault(*torch_internals.range_of(size))
