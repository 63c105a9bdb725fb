"""Finds the ops of a traced decoder that belong outside Core ML, wherever the family's own code has put them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from engine.graph.inputs.input_roles import keeps_values
from engine.graph.op_groups import is_in_group
from engine.graph.program import user_inputs

# Each keeps the ops on the CPU that are given its name as their module.
POSITION_RULES, WRITE_RULES = (Path(__file__).with_name(f"{name}.yaml") for name in ("positions", "cache_writes"))


def mark_bookkeeping(program: Any) -> None:
    """Marks what is made from the positions, which are the method's last input, and each indexed write of the cache."""
    signature, nodes = program.graph_signature, list(program.graph.nodes)
    cache = {name for name, target in signature.inputs_to_buffers.items() if target.startswith("cache.")}
    *others, positions = user_inputs(program)
    stored = {*cache, *signature.inputs_to_parameters}
    of_data = _reached_from(nodes, {*others, *(fx for fx in nodes if fx.name in stored)})
    of_positions = _reached_from(nodes, {positions}) - of_data
    outside: set[Any] = set()
    for fx in reversed(nodes):
        # The last views stay with their readers, or each layer's own view would be another input of the delegate.
        if fx not in of_data and (not outside.isdisjoint(fx.users) or (fx in of_positions and not keeps_values(fx))):
            outside.add(fx)
    for fx in nodes:
        if fx.op == "call_function" and fx in outside:
            _move(fx, "positions_outside_coreml")
        elif is_in_group(fx, "CACHE_ROW_WRITES") and fx.args[0].name in cache:
            _move(fx, "cache_write_outside_coreml")


def _reached_from(nodes: list[Any], sources: set[Any]) -> set[Any]:
    reached = set(sources)
    for fx in nodes:
        if not reached.isdisjoint(fx.all_input_nodes) and not is_in_group(fx, "SHAPE_READERS"):
            reached.add(fx)
    return reached


def _move(fx: Any, module: str) -> None:
    fx.meta.update(nn_module_stack={module: (module, "torch.nn.modules.module.Module")})
