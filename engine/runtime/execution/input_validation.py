"""The checks that ExecuTorch's runtime makes on a method's inputs, with messages that name the cause."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from executorch.exir import schema

from engine.backend.coreml.pte_files import PteFile, reporting_damage
from engine.errors import EngineError
from engine.numerics.dtypes import dtype_name
from engine.runtime.execution.memory import dtype_of, number_of
from engine.terminal import counted

# How far a float input may be from the one that was exported.
_FLOAT_TOLERANCE = 1e-4


def declared_inputs(file: PteFile, method: str) -> list[Any]:
    plan = file.plans[method]
    return [plan.values[index].val for index in plan.inputs]


def checked_inputs(file: PteFile, method: str, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with NumPy arrays as tensors. Raises EngineError for a call that the runtime would reject.

    The runtime limits only the number of elements of a dynamic input. The range of each dim is Core ML's to enforce.
    """
    file.require_method(method)
    declared = declared_inputs(file, method)
    if len(inputs) != len(declared):
        raise EngineError(f"{method} takes {counted(len(declared), 'input')}, and was given {len(inputs)}")
    given = [torch.as_tensor(value) if isinstance(value, np.ndarray) else value for value in inputs]
    for position, (value, own) in enumerate(zip(given, declared, strict=True)):
        with reporting_damage(file.name):
            problem = _tensor_problem(value, own) if isinstance(own, schema.Tensor) else _number_problem(value, own)
        if problem:
            raise EngineError(f"input {position} of {method} {problem}")
    return [value.detach() if torch.is_tensor(value) else value for value in given]


def _tensor_problem(value: Any, declared: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return f"must be a tensor, not a {type(value).__name__}"
    if value.dtype != dtype_of(declared):
        return f"must be {dtype_name(dtype_of(declared))}, not {dtype_name(value.dtype)}"
    shape, planned = list(value.shape), list(declared.sizes)
    if len(shape) != len(planned):
        return f"must have rank {len(planned)}, but has shape {shape}"
    if declared.shape_dynamism == schema.TensorShapeDynamism.STATIC:
        return None if shape == planned else f"must have shape {planned}, not {shape}"
    return None if value.numel() <= math.prod(planned) else f"has shape {shape}, and the largest allowed is {planned}"


def _number_problem(value: Any, declared: Any) -> str | None:
    """Export makes a constant of an input that is not a tensor, and the runtime accepts only that value."""
    exported = number_of(declared)
    if type(value) is type(exported):
        close = isinstance(value, float) and (abs(value - exported) < _FLOAT_TOLERANCE or str(value) == str(exported))
        if close or value == exported:
            return None
    given = "a tensor" if torch.is_tensor(value) else f"{value!r:.60}"
    return f"must be {exported!r}, the value that it was exported with, not {given}"


def placeholder_inputs(file: PteFile, method: str, enumerated: dict[int, list[list[int]]]) -> list[Any]:
    """Inputs for a trial run: ones for floats, and zeros for other tensors, since zero is a valid index.

    A dynamic input gets its first enumerated shape, or else its largest one.
    """
    with reporting_damage(file.name):
        return [
            torch.full(enumerated.get(n, [own.sizes])[0], dtype_of(own).is_floating_point, dtype=dtype_of(own))
            if isinstance(own, schema.Tensor)
            else number_of(own)
            for n, own in enumerate(declared_inputs(file, method))
        ]
