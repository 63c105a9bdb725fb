"""`samples`: the calls that a program is measured and verified on, in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engine import torch_internals
from engine.errors import EngineError, near_matches
from engine.graph.program import user_inputs

_FORMS = "a tuple of inputs, a dict of keywords, or (method, inputs)"


@dataclass(frozen=True)
class Sample:
    method: str
    # Flat, in the order of the program's user inputs.
    inputs: list[Any]
    # What a message calls it.
    label: str = "the example"


def listed(calls: Any) -> list[Any] | None:
    """Validates the user's calls and returns them as a list, since they may come from a generator."""
    if calls is None:
        return None
    if not isinstance(calls, Iterable) or isinstance(calls, Mapping | torch.Tensor | str):
        raise EngineError(f"samples is a list of calls, each {_FORMS}, not a {type(calls).__name__}")
    if not (found := list(calls)):
        raise EngineError("samples is empty; leave it out to use the example inputs")
    return found


def read_samples(calls: list[Any], programs: Mapping[str, Any]) -> list[Sample]:
    return [_read(call, f"samples[{position}]", programs) for position, call in enumerate(calls)]


def examples_of(programs: Mapping[str, Any]) -> list[Sample]:
    """Returns the example inputs of each method that was saved with them."""
    with_examples = {name: p.example_inputs for name, p in programs.items() if p.example_inputs is not None}
    return [Sample(name, torch_internals.tree_leaves(inputs)) for name, inputs in with_examples.items()]


def _read(call: Any, label: str, programs: Mapping[str, Any]) -> Sample:
    if isinstance(call, tuple | list) and len(call) == 2 and isinstance(call[0], str):
        method, call = call
        if method not in programs:
            hint = near_matches(method, programs) or f"; the methods are {', '.join(programs)}"
            raise EngineError(f"{label}: there is no method {method!r}{hint}")
    elif len(programs) == 1 or "forward" in programs:
        method = "forward" if "forward" in programs else next(iter(programs))
    else:
        raise EngineError(f"{label}: write (method, inputs), since the program has {', '.join(programs)}")
    program = programs[method]
    inputs = torch_internals.tree_leaves(_in_order(call, label, program) if isinstance(call, Mapping) else call)
    declared = user_inputs(program)
    if len(inputs) != len(declared):
        raise EngineError(f"{label} has {len(inputs)} inputs, and {method} takes {len(declared)}; a call is {_FORMS}")
    for given, fx in zip(inputs, declared, strict=True):
        if problem := _mismatch(given, fx.meta.get("val")):
            raise EngineError(f"{label}: {fx.name} {problem}")
    return Sample(method, inputs, label)


def _in_order(keywords: Mapping[str, Any], label: str, program: Any) -> list[Any]:
    signature = program.module_call_graph[0].signature if program.module_call_graph else None
    names = getattr(signature, "forward_arg_names", None) or [fx.name for fx in user_inputs(program)]
    for name in keywords:
        if name not in names:
            hint = near_matches(name, names) or f"; the inputs are {', '.join(names)}"
            raise EngineError(f"{label}: there is no input {name!r}{hint}")
    if missing := [name for name in names if name not in keywords]:
        raise EngineError(f"{label} lacks {', '.join(missing)}")
    return [keywords[name] for name in names]


def _mismatch(given: Any, declared: Any) -> str | None:
    if not isinstance(declared, torch.Tensor):
        return None
    if not isinstance(given, torch.Tensor):
        return f"is a {type(given).__name__}, not a tensor"
    if given.dtype != declared.dtype:
        return f"is {given.dtype}, and was exported as {declared.dtype}"
    pairs = zip(given.shape, declared.shape, strict=False)
    if given.dim() != declared.dim() or any(type(wanted) is int and size != wanted for size, wanted in pairs):
        return f"has shape {list(given.shape)}, and was exported as {list(declared.shape)}"
    return None
