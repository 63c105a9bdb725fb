"""Turns what a user names as MODEL into exported programs, one for each method. This runs the model's code."""

from __future__ import annotations

import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from engine import torch_internals
from engine.driver.pipeline.shapes import Shapes, dynamic_shapes_for
from engine.driver.pipeline.user_code import call_function, names_a_function, require_model
from engine.errors import EngineError, first_line
from engine.graph.planning.recorder import source_line
from engine.graph.program import user_inputs

_RESULTS = "an ExportedProgram, (module, example_inputs), (module, args, kwargs), or a dict of methods"


def load_model(model: str | os.PathLike[str], shapes: Shapes | None = None) -> dict[str, Any]:
    written, path = os.fspath(model), Path(model)
    require_model(written)
    if names_a_function(written):
        return as_methods(call_function(written), written, shapes)
    try:
        return {"forward": torch.export.load(path)}
    except Exception as error:
        raise EngineError(f"{path} cannot be read as a file of torch.export.save ({first_line(error, 160)})") from error


def as_methods(made: Any, name: str = "the model", shapes: Shapes | None = None) -> dict[str, Any]:
    if not isinstance(made, Mapping):
        return {"forward": _as_program(made, name, shapes)}
    if not made or not all(isinstance(method, str) for method in made):
        raise EngineError(f"{name} must name each method: {{'prefill': ..., 'decode': ...}}")
    return {method: _as_program(each, f"method {method!r} of {name}", shapes) for method, each in made.items()}


def _as_program(made: Any, name: str, shapes: Shapes | None) -> Any:
    if isinstance(made, torch.export.ExportedProgram):
        return made
    if not (isinstance(made, tuple | list) and len(made) in (2, 3) and isinstance(made[0], torch.nn.Module)):
        raise EngineError(f"{name} is a {type(made).__name__}, not {_RESULTS}")
    module, inputs, keywords = (*made, None)[:3]
    if not isinstance(keywords, Mapping | None):
        raise EngineError(f"in (module, args, kwargs), {name} has a {type(keywords).__name__} for the keywords")
    args, kwargs = split_inputs(inputs)
    kwargs |= keywords or {}
    dynamic = dynamic_shapes_for(module, args, kwargs, shapes) if shapes else None
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    except Exception as error:
        raise EngineError(f"torch.export failed on {name}: {_export_problem(error)}") from error


def _export_problem(error: Exception) -> str:
    if "transformers.cache_utils" in str(error):
        return "it returns a cache object; load it with use_cache=False"
    if "data-dependent expression" not in str(error):
        return first_line(error)
    place, code = source_line("".join(traceback.format_tb(error.__traceback__)), os.getcwd())
    return (
        f"at {place}, `{code}` needs a size or a value that depends on data ({first_line(error, 120)}).\n"
        "Keep the shapes static, with torch.where in place of a mask or an `if`, and topk in place of a threshold. "
        "Or state what always holds of the size before that line, as with torch._check(y.shape[0] > 0)."
    )


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Splits example inputs into args and kwargs. Any mapping, such as a tokenizer's output, gives kwargs."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def original_methods(original: Any, programs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the float model's methods, which `programs` were compressed from. A module is exported as they were."""
    if isinstance(original, torch.nn.Module):
        first, *others = programs.values()
        if others or first.example_inputs is None:
            raise EngineError("original is a module, so the model must be one method with example inputs")
        shapes = torch.export.ShapesCollection()
        for example, fx in zip(torch_internals.tree_leaves(first.example_inputs), user_inputs(first), strict=True):
            sizes = enumerate(getattr(fx.meta.get("val"), "shape", ()))
            if dynamic := {dim: torch.export.Dim.AUTO for dim, size in sizes if type(size) is not int}:
                shapes[example] = dynamic
        try:
            return dict.fromkeys(programs, torch.export.export(original, *first.example_inputs, dynamic_shapes=shapes))
        except Exception as error:
            raise EngineError(f"the original cannot be exported on the model's inputs: {first_line(error)}") from error
    methods = load_model(original) if isinstance(original, str | os.PathLike) else as_methods(original)
    if missing := [name for name in programs if name not in methods]:
        raise EngineError(f"the original has no method {missing[0]!r}; it has {', '.join(methods)}")
    return methods
