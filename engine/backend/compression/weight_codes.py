"""Replaces weights in ExecuTorch's copy of a program with their codes, in the ops that torchao would use."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from engine import torch_internals
from engine.backend.compression.quantizers import Rounded
from engine.graph.rewriting import stored_tensors
from engine.graph.rewriting.builder import insert_before


def insert_compressed(program: Any, by_name: Mapping[str, Rounded], outside: Container[Any], may_be_cut: bool) -> None:
    """A weight stays as it is if a node `outside` Core ML reads it, or if it is still bfloat16.

    With `may_be_cut`, each reader expands the weight for itself, so that it does not pass between delegates as floats.
    """
    names, readers = program.graph_signature.inputs_to_parameters, dict[int, list[Any]]()
    for fx in program.graph.find_nodes(op="placeholder"):
        is_inside = fx.users and not any(user in outside for user in fx.users)
        if is_inside and names.get(fx.name) in by_name and fx.meta["val"].dtype in (torch.float32, torch.float16):
            readers.setdefault(id(by_name[names[fx.name]]), []).append(fx)
    # A tied weight may have a placeholder for each of its names.
    for tied in readers.values():
        users = sorted({user for fx in tied for user in fx.users})
        call, expanded = _expansion(program, tied[0], by_name[names[tied[0].name]]), None
        for user in users:
            expanded = call(user) if may_be_cut or expanded is None else expanded
            for fx in tied:
                user.replace_input_with(fx, expanded)
    stored_tensors.drop_unused(program, {fx for tied in readers.values() for fx in tied})
    if readers:
        program.graph_module.recompile()


def _expansion(program: Any, weight: Any, rounded: Rounded) -> Callable[[Any], Any]:
    """Stores the codes, and returns a function that inserts their expansion before a node."""
    example, bits = weight.meta["val"], rounded.format.bits

    def fake(shape: Any, dtype: torch.dtype) -> Any:
        with torch_internals.like(example):
            return torch.empty(shape, dtype=dtype)

    def constant(suffix: str, tensor: torch.Tensor) -> Any:
        return stored_tensors.add_constant(program, f"{weight.name}_{suffix}", tensor, fake(tensor.shape, tensor.dtype))

    # The op for a palette indexes with its codes, which torch does not do with bytes.
    codes = constant("codes", rounded.codes.int() if rounded.format.kind == "palette" else rounded.codes)
    levels = constant("levels", rounded.levels)
    block = [size // count for size, count in zip(rounded.codes.shape, rounded.levels.shape, strict=False)]
    if rounded.format.kind == "palette":
        op, args = torch.ops.quant.dequantize_codebook.default, [codes, levels, bits, block, example.dtype]
    else:
        limits = [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
        op, args = (
            torch.ops.torchao.dequantize_affine.default,
            [codes, block, levels, None, torch.int8, *limits, example.dtype],
        )
    return lambda user: insert_before(user, op, args, {}, fake(example.shape, example.dtype))
