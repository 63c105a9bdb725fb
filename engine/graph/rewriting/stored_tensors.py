"""Adds, changes and removes the stored tensors of ExecuTorch's copy of a program."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from engine import torch_internals


def add_constant(program: Any, name: str, tensor: torch.Tensor, example: Any) -> Any:
    """`example` is its fake tensor."""
    specs, placeholders = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    # Constants come after parameters and buffers, and before the user's inputs.
    position = next((n for n, spec in enumerate(specs) if spec.kind == InputKind.USER_INPUT), len(specs))
    following = (
        placeholders[position]
        if position < len(specs)
        else next(n for n in program.graph.nodes if n.op != "placeholder")
    )
    with program.graph.inserting_before(following):
        fx = program.graph.placeholder(f"c_{name}")
    fx.target, fx.meta["val"] = fx.name, example
    specs.insert(position, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(fx.name), fx.name))
    torch_internals.own_weights(program)[1][fx.name] = tensor
    return fx


def store(program: Any, target: str, tensor: torch.Tensor) -> None:
    state, constants = torch_internals.own_weights(program)
    home = state if target in state else constants
    home[target] = torch.nn.Parameter(tensor, False) if isinstance(home[target], torch.nn.Parameter) else tensor


def drop_unused(program: Any, candidates: Collection[Any]) -> None:
    """Of these placeholders, the weights that nothing reads any more."""
    specs, written = program.graph_signature.input_specs, set(program.graph_signature.buffers_to_mutate.values())
    for spec, fx in list(zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)):
        if fx in candidates and not fx.users and spec.target and spec.target not in written:
            specs.remove(spec)
            program.graph.erase_node(fx)
            for home in torch_internals.own_weights(program):
                home.pop(spec.target, None)
