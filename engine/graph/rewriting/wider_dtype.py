"""Has a whole method compute one dtype as float32, while its inputs and outputs keep theirs."""

from __future__ import annotations

from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

from engine import torch_internals
from engine.graph.program import checks_metadata, weights_of
from engine.graph.rewriting import stored_tensors
from engine.graph.rewriting.builder import origin_of

_CAST = torch.ops.aten._to_copy.default


def widen(program: Any, dtype: torch.dtype) -> None:
    graph, signature, stored = program.graph, program.graph_signature, weights_of(program)
    narrow = {fx for fx in graph.nodes if _dtype(fx) == dtype}
    kept = {fx for fx in graph.nodes if fx.op == "call_function" and _keeps_dtype(fx)}
    # A tied weight has two names, and must still be one tensor.
    widened: dict[int, torch.Tensor] = {}
    for spec, fx in zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
        if fx in narrow and spec.kind == InputKind.USER_INPUT:
            kept.add(fx)
        elif fx in narrow:
            tensor = stored[spec.target]
            if id(tensor) not in widened:
                widened[id(tensor)] = tensor.detach().float()
            stored_tensors.store(program, spec.target, widened[id(tensor)])

    # The results of a kept op with several are read out by nodes of their own.
    kept |= {user for fx in kept if isinstance(fx.meta.get("val"), list | tuple) for user in fx.users}
    for fx in list(graph.nodes):
        if checks_metadata(fx):
            graph.erase_node(fx)
        elif fx not in kept and fx.op != "output":
            _retype(fx, dtype)
    for fx in [fx for fx in graph.nodes if fx in kept]:
        _fence(fx, narrow, kept, dtype)
    _restore_outputs(program, narrow, dtype)
    program.graph_module.recompile()


def _keeps_dtype(fx: Any) -> bool:
    """The body of a branch or a loop is not widened, and a view as another dtype reads the bits."""
    is_view = getattr(torch_internals.overload_of(fx.target), "is_view", False)
    reads_bits = is_view and _dtype(fx) not in (None, _dtype(fx.all_input_nodes[0]))
    return reads_bits or torch_internals.is_higher_order(fx.target)


def _dtype(fx: Any) -> Any:
    return getattr(fx.meta.get("val"), "dtype", None)


def _retype(fx: Any, dtype: torch.dtype) -> None:
    def wider(item: Any) -> Any:
        return (
            torch.float32
            if item is dtype
            else _as(item, torch.float32)
            if getattr(item, "dtype", None) == dtype
            else item
        )

    fx.args, fx.kwargs = torch.fx.node.map_aggregate((fx.args, fx.kwargs), wider)
    fx.meta.pop("tensor_meta", None)
    if "val" in fx.meta:
        fx.meta["val"] = torch_internals.tree_map(wider, fx.meta["val"])


def _as(example: Any, dtype: torch.dtype) -> Any:
    with example.fake_mode, torch.no_grad():
        return torch.empty_strided(example.shape, example.stride(), dtype=dtype)


def _cast(source: Any, dtype: torch.dtype, before: Any, like: Any) -> Any:
    with source.graph.inserting_before(before):
        cast = source.graph.call_function(_CAST, (source,), {"dtype": dtype})
    with source.meta["val"].fake_mode, torch.no_grad():
        cast.meta = origin_of(like) | {"val": _CAST(source.meta["val"], dtype=dtype)}
    return cast


def _fence(fx: Any, narrow: set[Any], kept: set[Any], dtype: torch.dtype) -> None:
    """Casts on both sides of a node that keeps the dtype."""
    for source in [source for source in fx.all_input_nodes if source in narrow and source not in kept]:
        fx.replace_input_with(source, _cast(source, dtype, fx, fx))
    if fx in narrow and (readers := sorted(user for user in fx.users if user not in kept and user.op != "output")):
        wide = _cast(fx, torch.float32, readers[0], readers[0])
        for reader in readers:
            reader.replace_input_with(fx, wide)


def _restore_outputs(program: Any, narrow: set[Any], dtype: torch.dtype) -> None:
    """A buffer has been widened, so its new value is wanted as float32. All else leaves as it did."""
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results = list(output.args[0])
    for position, (spec, fx) in enumerate(zip(specs, results, strict=True)):
        wanted = torch.float32 if spec.kind == OutputKind.BUFFER_MUTATION else dtype
        if fx in narrow and _dtype(fx) != wanted:
            results[position] = _cast(fx, wanted, output, fx)
            specs[position] = type(spec)(spec.kind, TensorArgument(results[position].name), spec.target)
    output.args = (tuple(results),)
