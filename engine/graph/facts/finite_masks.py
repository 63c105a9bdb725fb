"""Finds the values of a graph that may hold a finite mask, such as -1e9, which float16 would make infinite."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from engine.graph import ops
from engine.graph.op_groups import ops_in_group
from engine.numerics.dtypes import FLOAT16_MAX

# coremltools takes a constant of this magnitude for infinite, and narrows it.
AS_INFINITE = 1e38


def large_inputs(calls: Iterable[Sequence[Any]]) -> dict[int, float]:
    """For each position at which these calls' inputs pass float16's range, the smallest such magnitude."""
    found: dict[int, float] = {}
    for position, data in (pair for inputs in calls for pair in enumerate(inputs)):
        for size in _large_magnitudes(data)[:1].tolist():
            found[position] = min(size, found.get(position, size))
    return found


def _large_magnitudes(data: Any) -> torch.Tensor:
    """The distinct magnitudes beyond float16's range."""
    is_readable = torch.is_tensor(data) and data.is_floating_point() and data.numel() and not data.is_meta
    if not is_readable or max(abs(float(end)) for end in torch.aminmax(data.detach())) <= FLOAT16_MAX:
        return torch.empty(0)
    sizes = data.detach().double().abs()
    return sizes[sizes > FLOAT16_MAX].unique()


def finite_masks(calls: Sequence[Any]) -> set[Any]:
    """A large number is a mask if it reaches one of MASK_USERS through MASK_CARRIERS, and wherever else those take it.

    An infinity, or a number near float32's limit, belongs to a mask that it is combined with, and must stay below it.
    """
    users = ops_in_group("MASK_USERS")
    used = [value for call in calls if call.target_name in users for value in (*call.reads, *call.makes)]
    masks = _closure(filter(_starts_finite_mask, _closure(used, _sources)), _results)
    return masks | _closure(filter(_large_numbers, _closure(masks, _sources)), _results)


def _closure(values: Iterable[Any], neighbours: Callable[[Any], list[Any]]) -> set[Any]:
    found = set[Any]()
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in found and value.dtype in ("float32", "float64", "bfloat16"):
            found.add(value)
            pending += neighbours(value)
    return found


def _carries(call: Any) -> bool:
    if call is None or call.target_name not in ops_in_group("MASK_CARRIERS"):
        return False
    bounds = [call.written.get(name) for name in ("min", "max")]
    return not all(isinstance(bound, int | float) and abs(bound) <= FLOAT16_MAX for bound in bounds)


def _operands(call: Any) -> list[Any]:
    """The nodes and numbers that may reach the result. A bound does not, and nor does the model of a shape."""
    unread = ("min", "max", "self") if call.target_name in ops_in_group("MASK_CREATIONS") else ("min", "max")
    names = [p.name for p in ops.parameters(call.target_name) if p.is_operand or p.name in ("tensors", "value")]
    given = [call.written.get(name) for name in names if name not in unread]
    return [each for item in given for each in (item if isinstance(item, list | tuple) else [item])]


def _sources(value: Any) -> list[Any]:
    operands = _operands(value.made_by) if _carries(value.made_by) else []
    return [value.graph.values[fx] for fx in operands if isinstance(fx, torch.fx.Node) and fx in value.graph.values]


def _results(value: Any) -> list[Any]:
    return [made for call in value.readers if _carries(call) and value.fx in _operands(call) for made in call.makes]


def _large_numbers(value: Any) -> list[float]:
    """The magnitudes beyond float16 that are stored in the value, or written in the op that makes it."""
    if value.made_by is None:
        if value.large_magnitudes is None:
            value.large_magnitudes = _large_magnitudes(value.stored).tolist()
        return value.large_magnitudes
    operands = _operands(value.made_by) if _carries(value.made_by) else []
    return [abs(number) for number in operands if isinstance(number, int | float) and abs(number) > FLOAT16_MAX]


def _starts_finite_mask(value: Any) -> bool:
    # A constant near float32's limit can be clamped instead, but an input cannot.
    limit = math.inf if value.role == "input" else AS_INFINITE
    return any(size < limit for size in _large_numbers(value))
