"""Finds each of eager's buffers among those that a lowered program holds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.runtime.runner import BufferValue

_COMPARED = 4096


def match_buffers(program: Any, wanted: Mapping[str, Tensor], held: Sequence[BufferValue]) -> dict[str, BufferValue]:
    """By name. One that a file leaves without a name is taken for the buffer of its shape that it is nearest to."""
    aliases = {_spelling(alias): name for alias, name in program.graph_signature.inputs_to_buffers.items()}
    aliases |= {_spelling(name): name for name in wanted}
    found, unnamed = {}, []
    for each in held:
        name = each.name if each.name in wanted else aliases.get(_spelling(each.name or ""))
        if name is not None and name in wanted and name not in found:
            found[name] = each
        else:
            unnamed.append(each)
    gaps = sorted(
        (_gap(each.value, value), order, name)
        for order, each in enumerate(unnamed)
        for name, value in wanted.items()
        if name not in found and (each.value.shape or (1,)) == (value.shape or (1,))
    )
    taken = set()
    for _, order, name in gaps:
        if name not in found and order not in taken:
            found[name] = unnamed[order]
            taken.add(order)
    return {name: BufferValue(name, _shaped(each.value, wanted[name]), each.in_coreml) for name, each in found.items()}


def _spelling(name: str) -> str:
    return re.sub(r"\W", "_", name).lower()


def _shaped(value: Tensor, want: Tensor) -> Tensor:
    """Core ML has no state of rank 0."""
    return value.reshape(want.shape) if value.numel() == want.numel() == 1 else value


def _gap(first: Tensor, second: Tensor) -> float:
    step = max(first.numel() // _COMPARED, 1) | 1
    difference = first.flatten()[::step].to(torch.complex64) - second.flatten()[::step].to(torch.complex64)
    return float(difference.abs().nan_to_num(0, 1e30).sum())
