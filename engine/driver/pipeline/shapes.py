"""`--shapes INPUT=1x16,1x64`: the only shapes that an input will have."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from engine.backend.coreml import specs
from engine.errors import EngineError, near_matches

Shapes = Mapping[str, list[list[int]]]


def dynamic_shapes_for(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Shapes) -> Any:
    """Returns `dynamic_shapes` for a module that we export: each dim in which the listed shapes differ is dynamic."""
    named = inspect.signature(module.forward).bind_partial(*args).arguments | kwargs
    for name, value in list(named.items()):  # As export names the items of *inputs.
        named |= {f"{name}_{i}": item for i, item in enumerate(value)} if isinstance(value, tuple | list) else {}
    collection = torch.export.ShapesCollection()
    for name, listed in shapes.items():
        if isinstance(example := named.get(name), torch.Tensor):
            if any(len(shape) != example.dim() for shape in listed):
                raise EngineError(f"--shapes: {name} has {example.dim()} dims, as in {_written(example.shape)}")
            sizes = enumerate(zip(example.shape, *listed, strict=True))
            varying = {dim: each for dim, each in sizes if len(set(each)) > 1}
            if any(example.shape[dim] < 2 for dim in varying):
                raise EngineError(
                    f"--shapes: export fixes a size of 1, so give {name} a larger example where it varies"
                )
            collection[example] = {dim: torch.export.Dim.DYNAMIC(min=min(n), max=max(n)) for dim, n in varying.items()}
    return collection


def shape_specs(programs: Mapping[str, Any], shapes: Shapes) -> dict[str, list[Any]]:
    """For each method, the compile spec that enumerates its inputs. A method whose inputs are static has none."""
    inputs = {method: _user_inputs(program) for method, program in programs.items()}
    for name, listed in shapes.items():
        examples = [own[name] for own in inputs.values() if name in own]
        if not examples:
            known = sorted({name for own in inputs.values() for name in own})
            hint = near_matches(name, known) or f"; the inputs are {', '.join(known)}"
            raise EngineError(f"--shapes: there is no input {name!r}{hint}")
        if not any(map(_is_dynamic, examples)):
            exported, wanted = _written(examples[0].shape), _written(listed[-1])
            raise EngineError(f"--shapes: {name} was exported as {exported} alone; for {wanted}, use dynamic_shapes")
    own = {m: {n: s for n, s in shapes.items() if _is_dynamic(inputs[m].get(n))} for m in programs}
    return {m: [specs.enumerated_shapes_spec(programs[m], own[m])] if own[m] else [] for m in programs}


def _user_inputs(program: Any) -> dict[str, Any]:
    values = {fx.name: fx.meta.get("val") for fx in program.graph.find_nodes(op="placeholder")}
    return {n: v for n, v in values.items() if n in program.graph_signature.user_inputs and isinstance(v, torch.Tensor)}


def _is_dynamic(example: Any) -> bool:
    return example is not None and not all(type(size) is int for size in example.shape)


def _written(shape: Any) -> str:
    return "x".join(map(str, shape))
