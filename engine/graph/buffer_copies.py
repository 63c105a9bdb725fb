"""The last copy into a buffer, which torch replaces with its source after each decomposition."""

from __future__ import annotations

from typing import Any

import torch

from engine.graph.program import returned_nodes


def needed_copies(graph: torch.fx.Graph, signature: Any) -> list[Any]:
    """The last copies into buffers whose sources cannot stand in for them."""
    targets = {**signature.buffers_to_mutate, **signature.parameters_to_mutate}
    finals = [fx for fx in graph.output_node().all_input_nodes if fx.name in targets]
    stored = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}
    written = {name for name, target in stored.items() if target in targets.values()}
    written.update(signature.user_inputs_to_mutate.values())
    needed, taken = [], set(finals)
    for fx in (fx for fx in finals if fx.target is torch.ops.aten.copy.default):
        source = fx.args[1]
        if (
            _form(source) != _form(fx)
            # One node cannot be the new value of two buffers.
            or source in taken
            # ExecuTorch writes the buffers back one by one, so the source may be overwritten first.
            or _storage(source).name in written
            # A reader may view the buffer in a way that the source's strides do not allow.
            or (len(fx.users) > 1 and str(source.meta["val"].stride()) != str(fx.meta["val"].stride()))
        ):
            needed.append(fx)
        taken.add(source)
    return needed


def lost_copies(program: Any) -> list[str]:
    """The buffers whose copy torch has already dropped, although a result may depend on it."""
    signature, nodes = program.graph_signature, {fx.name: fx for fx in program.graph.nodes}
    buffers = {target: nodes[name] for name, target in signature.inputs_to_buffers.items()}
    lost, overwritten = [], set()
    for name, target in signature.buffers_to_mutate.items():
        new = nodes[name]
        is_read = len(new.users) > 1 or new in returned_nodes(program)
        if new in overwritten or (is_read and _form(new, any_float=True) != _form(buffers[target], any_float=True)):
            lost.append(target)
        overwritten.add(buffers[target])
    return lost


def _form(fx: Any, any_float: bool = False) -> tuple[str, Any] | None:
    """The shape is text, since a comparison of dynamic sizes would add a guard to the program."""
    meta = getattr(fx, "meta", {}).get("val")
    if not isinstance(meta, torch.Tensor):
        return None
    return str(meta.shape), float if any_float and meta.is_floating_point() else meta.dtype


def _storage(fx: Any) -> Any:
    """The node whose memory this one may share. ExecuTorch removes clones."""
    while getattr(fx.target, "is_view", False) or fx.target is torch.ops.aten.clone.default:
        fx = fx.args[0]
    return fx
