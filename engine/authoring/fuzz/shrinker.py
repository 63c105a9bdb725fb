"""Makes a failing program as small as it can be while it still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from engine.authoring.fuzz.programs import Ref, SmallProgram, is_op
from engine.authoring.fuzz.variations import cut_at, with_size, without_first_dim
from engine.numerics.notation import Input

_MOST_TRIES = 200


def shrink(
    program: SmallProgram, fails: Callable[[SmallProgram], bool], values_of: Callable[[SmallProgram], Mapping[str, Any]]
) -> SmallProgram:
    """Takes the first simpler program that fails too, until none does."""
    tries = 0
    while tries < _MOST_TRIES:
        for simpler in _simpler(program, values_of(program)):
            tries += 1
            if tries > _MOST_TRIES:
                break
            if simpler.steps and fails(simpler):
                program = simpler
                break
        else:
            break
    return program


def _simpler(program: SmallProgram, values: Mapping[str, Any]) -> Iterator[SmallProgram]:
    """The largest steps come first."""
    ops = [name for name, step in program.steps.items() if is_op(step)]
    for name in ops:
        if program.outputs != (Ref(name),):
            yield replace(program, outputs=(Ref(name),)).pruned()
    for name in (name for name in reversed(ops) if Ref(name) not in program.outputs):
        if torch.is_tensor(values.get(name)):
            yield cut_at(program, name, values[name]).pruned()
        for source in program.steps[name].refs()[:1]:
            yield program.substituted(Ref(name), source).pruned()
    plain = {name: Input(given.tensor.contiguous(), given.role, {}) for name, given in program.inputs.items()}
    if any(given.dynamic or not given.tensor.is_contiguous() for given in program.inputs.values()):
        yield replace(program, inputs=plain)
    highest = max((given.tensor.dim() for given in program.inputs.values()), default=0)
    lower = {name: without_first_dim(g) for name, g in program.inputs.items() if g.tensor.dim() == highest > 0}
    if lower:
        yield replace(program, inputs=program.inputs | lower)
    for size in sorted({size for given in program.inputs.values() for size in given.tensor.shape}, reverse=True):
        for smaller in dict.fromkeys(n for n in (1, 2, 3, size // 2) if 0 < n < size):
            yield with_size(program, size, smaller)
            if size > 3:
                yield with_size(program, size, smaller, in_arguments=True)
    for name in ops:
        arguments = program.steps[name].arguments
        if len(arguments) > 1:
            yield program.with_arguments(name, dict(list(arguments.items())[:-1])).pruned()
