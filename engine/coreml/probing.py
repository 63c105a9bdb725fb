"""Runs a MIL function on one fixed set of inputs, to tell whether two forms of it mean the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from coremltools.converters.mil.mil import types

from engine.coreml import internals
from engine.interpreter.execution import Inspector, Interpreter, Observer

# By the coarsest floats in the program: how far a result may move as a share of its largest element, and how far
# each op is shaken to learn what rounding alone can do to it.
_CLOSE = {"fp32": 2e-5, "fp16": 2e-3}
_JITTER = {"fp32": 2e-6, "fp16": 3e-4}
_NOISE_FACTOR = 5
# One huge element, such as a mask's, must not excuse a fault in the others.
_MOST_TIMES_TYPICAL = 100

Values = list[torch.Tensor]


@dataclass(frozen=True)
class Probe:
    """By position, since passes rename inputs."""

    inputs: Values
    state: Values

    @classmethod
    def of(cls, function: Any, given: Mapping[str, torch.Tensor], redraws: bool = True) -> Probe:
        """Real values keep indices and masks valid. Floats that are all alike hide faults, and are redrawn."""
        generator, probe = torch.Generator().manual_seed(0), cls([], [])
        for name, variable in function.inputs.items():
            shape = [size if isinstance(size, int) else 2 for size in variable.shape]
            value = given.get(internals.own_name(name), torch.zeros(shape))
            value = value.reshape(value.shape or shape)
            if redraws and types.is_float(variable.dtype) and not _varies(value):
                value = value.float().nan_to_num(0, 0, 0) + torch.randn(value.shape, generator=generator)
            (probe.state if types.is_state(variable.sym_type) else probe.inputs).append(value)
        return probe

    def run(
        self,
        function: Any,
        shaken: bool = False,
        observe: Observer | None = None,
        seen: Callable[[Any, torch.Tensor], None] | None = None,
        halves: Callable[[Any], bool] | None = None,
        inspector: Inspector | None = None,
    ) -> Values:
        """The results, and then the state. Only the ops of `halves` round to float16. `seen` is shown the inputs."""
        jitter = _JITTER[precision_of(function)] if shaken else 0.0
        interpreter = Interpreter(function, wide=not halves, jitter=jitter, keep_constants=False, halves=halves)
        interpreter.inspector = inspector
        interpreter.state = dict(zip(interpreter.state, (value.float() for value in self.state), strict=True))
        inputs = dict(zip([n for n in function.inputs if n not in interpreter.state], self.inputs, strict=True))
        for name, value in inputs.items():
            if seen:
                seen(function.inputs[name], value)
        return interpreter.run(inputs, observe) + list(interpreter.state.values())


def _varies(value: torch.Tensor) -> bool:
    flat = value.flatten()
    return not bool(flat.isnan().all()) and ((len(flat) == 1 and bool(flat[0] != 0)) or bool((flat != flat[:1]).any()))


def precision_of(function: Any) -> str:
    variables = (variable for op in function.operations for variable in op.outputs)
    return "fp16" if any(v.is_tensor_or_scalar_of("fp16") for v in variables) else "fp32"


def noise_between(plain: Values, shaken: Values) -> list[float]:
    return [_size(_errors(a, b)) if a.shape == b.shape else torch.inf for a, b in zip(plain, shaken, strict=True)]


def difference(before: Values, after: Values, precision: str, noise: list[float] | None = None) -> str | None:
    """What changed, beyond rounding. `noise` is how far shaking moves each value."""
    if len(before) != len(after):
        return f"{len(after)} results for {len(before)}"
    for position, (old, new) in enumerate(zip(before, after, strict=True)):
        if noise and noise[position] == torch.inf:
            continue
        if (
            old.numel() != new.numel()
            or old.squeeze().shape != new.squeeze().shape
            or (old.dim() and old.dim() != new.dim())
        ):
            return f"shape {list(new.shape)} for {list(old.shape)}"
        errors = _errors(old, new)
        if not errors.any():
            continue
        sizes = old.flatten().float().nan_to_num(0, 0, 0).abs()
        typical = sizes[sizes > 0].median().nan_to_num(0)
        scale = torch.minimum(sizes.max(), _MOST_TIMES_TYPICAL * (sizes + typical))
        excess = errors - _CLOSE[precision] * scale * old.is_floating_point()
        if excess.max() > 0 and not (noise and _size(errors) <= _NOISE_FACTOR * noise[position]):
            worst = int(excess.argmax())
            return f"{float(new.flatten()[worst]):.6g} for {float(old.flatten()[worst]):.6g}"
    return None


def _errors(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    old, new = old.flatten(), new.flatten()
    same = (old == new) | (old.isnan() & new.isnan())
    return torch.where(same, 0.0, (old.double() - new.double()).abs().nan_to_num(1e30, 1e30).clamp(max=1e30))


def _size(errors: torch.Tensor) -> float:
    return float(errors.norm())
