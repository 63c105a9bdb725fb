"""Finds each of eager's buffers among those that a lowered program holds, and the rows of it that are in use."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.numerics.comparison import Reruns, Results
from engine.runtime.execution.runner import BufferValue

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
    unmatched = {name: _sample(value) for name, value in wanted.items() if name not in found}
    gaps = sorted(
        (float((ours - theirs).abs().nan_to_num(0, 1e30).sum()), order, name)
        for order, ours in enumerate(_sample(each.value) for each in unnamed)
        for name, theirs in unmatched.items()
        if (unnamed[order].value.shape or (1,)) == (wanted[name].shape or (1,))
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


def _sample(value: Tensor) -> Tensor:
    step = max(value.numel() // _COMPARED, 1) | 1
    return value.flatten()[::step].to(torch.complex64 if value.is_complex() else torch.float32).contiguous()


class WrittenRows:
    """Leaves out the rows of each buffer that are zero in eager and in every lowered run, which is most of a cache."""

    def __init__(self, reruns: Reruns, *runs: Results) -> None:
        self._reruns, self._rows = reruns, {}
        for key, value in runs[0].items():
            values = [run[key] for run in runs if key in run]
            if key.kind == "buffer" and value.numel() > _COMPARED and all(each.shape == value.shape for each in values):
                written = torch.stack([each.any(-1) for each in values]).any(0)
                if 0 < 2 * written.sum() <= written.numel():
                    self._rows[key] = written

    def __call__(self, values: Results) -> dict[Any, Any]:
        return {key: value[self._rows[key]] if key in self._rows else value for key, value in values.items()}

    def perturbed(self, strong: bool = False) -> Iterator[Results]:
        return map(self, self._reruns.perturbed(strong))

    def unrounded(self) -> Results:
        return self(self._reruns.unrounded())
