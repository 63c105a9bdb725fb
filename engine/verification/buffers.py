"""Finds each of eager's buffers among those that a lowered program holds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.runtime.runner import BufferValue

_COMPARED = 4096


def match_buffers(program: Any, wanted: Mapping[str, Tensor], lowered: Sequence[BufferValue]) -> dict[str, BufferValue]:
    """Matches buffers by name.

    An unnamed one is paired with the buffer of the same shape that has the closest values.
    """
    aliases = {_normalized(alias): name for alias, name in program.graph_signature.inputs_to_buffers.items()}
    aliases |= {_normalized(name): name for name in wanted}
    found, unnamed = {}, []
    for each in lowered:
        name = each.name if each.name in wanted else aliases.get(_normalized(each.name or ""))
        if name is not None and name in wanted and name not in found:
            found[name] = each
        else:
            unnamed.append(each)
    gaps = sorted(
        (_distance(each.value, value), order, name)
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


def _normalized(name: str) -> str:
    return re.sub(r"\W", "_", name).lower()


def _shaped(value: Tensor, want: Tensor) -> Tensor:
    """Gives a one-element value eager's shape, since Core ML has no state of rank 0."""
    return value.reshape(want.shape) if value.numel() == want.numel() == 1 else value


def _distance(first: Tensor, second: Tensor) -> float:
    step = max(first.numel() // _COMPARED, 1) | 1
    difference = first.flatten()[::step].to(torch.complex64) - second.flatten()[::step].to(torch.complex64)
    return float(difference.abs().nan_to_num(0, 1e30).sum())
