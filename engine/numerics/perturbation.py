"""Simulates exaggerated rounding. Its effect on the reference bounds how far off a correct result can be."""

from __future__ import annotations

import contextlib
import random
from typing import Any

import torch
from torch import Tensor

from engine import torch_internals
from engine.numerics import thresholds
from engine.numerics.dtypes import FLOAT16_MAX

# The low mantissa bits of a float32 that each format lacks. Float32 loses some too, to model the order of summation.
_LOST_BITS = {"fp32": 3, "fp16": 13, torch.float16: 13, torch.bfloat16: 16}
NARROW = (torch.float16, torch.bfloat16)
_SMALLEST_FLOAT16 = 2.0**-24
# A piece of this size fits the processor's cache, and torch does not split it between threads, which would have to wait
# for each other at every step on a busy machine.
_CHUNK = 1 << 15
# A weight with more elements than this is perturbed in the cheaper way.
_LARGE_WEIGHT = 1 << 16


class Perturbation:
    """Changes a value by up to `gain` rounding errors. Perturbations 2n and 2n + 1 go in opposite directions.

    As with real rounding, equal values stay equal, and whole or exactly representable numbers do not change.
    """

    def __init__(self, precision: str, number: int, gain: float) -> None:
        self.number, self._bits, self._gain = number, _LOST_BITS[precision], -gain if number % 2 else gain
        self._multiplier = random.Random(number // 2).getrandbits(30) | 1 << 30 | 1

    def __call__(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        """`dtype` is the one that the value is about to be stored in."""
        # A subclass, such as a quantized weight, is perturbed once an op has unpacked it.
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return value
        if value.is_complex():
            return torch.view_as_complex(self(torch.view_as_real(value.resolve_conj())).contiguous())
        if value.dtype not in (torch.float32, torch.float64):
            return value
        bits, flat = max(self._bits, _LOST_BITS.get(dtype, 0)), value.detach().float().reshape(-1)
        perturbed = torch.empty_like(flat)
        for start in range(0, len(flat), _CHUNK):
            perturbed[start : start + _CHUNK] = self._perturbed(flat[start : start + _CHUNK].contiguous(), bits)
        # The strides are kept, since a view that follows may need them.
        return torch.empty_like(value, dtype=dtype).copy_(perturbed.view(value.shape))

    def stored(self, value: Any) -> Any:
        """Perturbs an input or a constant. coremltools rounds a tiny one up to float16's smallest value."""
        perturbed = self(value)
        if self._bits == _LOST_BITS["fp16"] and perturbed is not value and perturbed.dtype == torch.float32:
            for part in perturbed.view(-1).split(_CHUNK) if perturbed.is_contiguous() else [perturbed]:
                if (tiny := (part.abs() < _SMALLEST_FLOAT16) & part.bool()).any():
                    part.copy_(torch.where(tiny, part.sign() * abs(self._gain) * _SMALLEST_FLOAT16, part))
        return perturbed

    def weight(self, value: Any) -> Any:
        """Perturbs a read-only constant. For speed, a large one changes by a multiple of its own rounding error."""
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.dtype == torch.float32
        if not is_plain or value.numel() <= _LARGE_WEIGHT or not value.is_contiguous():
            return self.stored(value)
        perturbed = torch.empty_like(value)
        for part, target in zip(value.detach().view(-1).split(_CHUNK), perturbed.view(-1).split(_CHUNK), strict=True):
            error = _rounded(part.view(torch.int32).clone(), self._bits).sub_(part).nan_to_num_(0, 0, 0)
            torch.add(part, error, alpha=self._gain, out=target)
        return perturbed

    def call(self, op: Any, args: Any, kwargs: Any, declared: torch.dtype | None) -> Any:
        """Runs one op and perturbs its result. `declared` is the result's dtype."""
        overload = torch_internals.overload_of(op)
        if overload is None:
            return op(*args, **kwargs)
        schema = torch_internals.schema(overload)
        if torch.Tag.pointwise in overload.tags:
            args = [self._number(argument) for argument in args]
        if schema.is_mutable:
            result = overload(*args, **kwargs)
            return result.copy_(self(result)) if isinstance(result, Tensor) else result
        casts = schema.name in ("aten::to", "aten::type_as") and args[0].dtype != declared
        if overload.is_view and not casts:
            return overload(*args, **kwargs)
        if declared in NARROW:
            float32_args, float32_kwargs = torch_internals.tree_map(_as_float32, (args, kwargs))
            with contextlib.suppress(RuntimeError, AssertionError):  # The op may insist on its dtypes.
                return self(overload(*float32_args, **float32_kwargs), declared).to(declared)
        return torch_internals.tree_map(self, overload(*args, **kwargs))

    def _number(self, value: Any) -> Any:
        return float(self(torch.tensor(value))) if isinstance(value, float) and abs(value) < 2**24 else value

    def _promoted(self, op: Any, args: Any, declared: torch.dtype | None) -> Any:
        """An integer that the op promotes to a float is rounded as that float is."""
        overload, tensors = torch_internals.overload_of(op), [each for each in args if isinstance(each, Tensor)]
        promotes = overload and (torch.Tag.pointwise in overload.tags or len(tensors) == 1)
        if not (promotes and declared and declared.is_floating_point):
            return args
        return [self(each.to(declared)) if _is_integer(each) else each for each in args]

    def _perturbed(self, values: Tensor, bits: int) -> Tensor:
        pattern, lost = values.view(torch.int32), (1 << bits) - 1
        inexact = (pattern & lost).bool()
        if not inexact.any():
            return values
        # A hash of the value is the noise, uniform between -2**31 and 2**31.
        noise = ((pattern & 0x7FFFFFFF) * self._multiplier).float()
        perturbed = torch.addcmul(values, values, noise.mul_(self._gain * 2.0 ** (bits - 24 - 31)))
        rounded = _rounded(perturbed.view(torch.int32), bits)
        return torch.where(inexact & (values.frac().abs() > 0), rounded, values)


class Float16Rounding(Perturbation):
    """Real rounding to float16, with its overflow and underflow, in place of an exaggerated one."""

    def __init__(self) -> None:
        super().__init__("fp16", 0, 1.0)

    def __call__(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
            return value
        if value.is_complex():
            return torch.view_as_complex(self(torch.view_as_real(value.resolve_conj())).contiguous())
        return value.half().to(dtype or value.dtype)

    def stored(self, value: Any) -> Any:
        return self(value)

    def weight(self, value: Any) -> Any:
        """coremltools keeps a tiny constant from vanishing, and an op with a large one in float32."""
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return self(value)
        size = value.abs()
        tiny = torch.where(size < _SMALLEST_FLOAT16, value.sign() * _SMALLEST_FLOAT16, self(value))
        return torch.where(size > FLOAT16_MAX, value, tiny)

    def call(self, op: Any, args: Any, kwargs: Any, declared: torch.dtype | None) -> Any:
        return super().call(op, self._promoted(op, args, declared), kwargs, declared)

    def _number(self, value: Any) -> Any:
        return float(self.weight(torch.tensor(value, dtype=torch.float64))) if isinstance(value, float) else value


class Float64(Perturbation):
    """Runs each op in float64, and moves each value by up to `step` times its size, in a seeded `direction`."""

    def __init__(self, step: float = 0.0, direction: int = 0) -> None:
        super().__init__("fp32", direction, 0.0)
        self._step, self._generator = step, torch.Generator().manual_seed(direction)

    def __call__(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        if type(value) not in (Tensor, torch.nn.Parameter) or not (value.is_floating_point() or value.is_complex()):
            return value
        value = _as_float64(value)
        if not self._step:
            return value
        # A complex number moves in any direction.
        noise = torch.empty(value.shape, dtype=value.dtype).uniform_(-1, 1, generator=self._generator)
        return torch.empty_like(value).copy_(value * (1 + self._step * noise))

    def stored(self, value: Any) -> Any:
        return self(value)

    def weight(self, value: Any) -> Any:
        return self(value)

    def call(self, op: Any, args: Any, kwargs: Any, declared: torch.dtype | None) -> Any:
        args, kwargs = torch_internals.tree_map(_as_float64, (self._promoted(op, args, declared), kwargs))
        # The default dtype decides the result of a factory, and of an op such as the sine of an integer.
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            result = op(*args, **kwargs)
        finally:
            torch.set_default_dtype(default)
        return result if getattr(op, "is_view", False) else torch_internals.tree_map(self, result)


def perturbations(precision: str, strong: bool = False) -> list[Perturbation]:
    """Returns the perturbations that a comparison tries, in order. They are seeded, so verdicts are reproducible."""
    gains = enumerate(thresholds.STRONG_GAINS, len(thresholds.GAINS)) if strong else enumerate(thresholds.GAINS)
    return [Perturbation(precision, number, gain) for number, gain in gains]


def _rounded(pattern: Tensor, bits: int) -> Tensor:
    """Rounds the low bits of floats away, in place. They are given as int32, and returned as float32."""
    return pattern.add_(1 << bits - 1).bitwise_and_(-1 << bits).view(torch.float32)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int16, torch.int32, torch.int64)


def _as_float32(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.float() if argument.dtype in NARROW else argument
    return torch.float32 if isinstance(argument, torch.dtype) and argument in NARROW else argument


def _as_float64(argument: Any) -> Any:
    wider = dict.fromkeys((*NARROW, torch.float32), torch.float64) | {torch.complex64: torch.complex128}
    if isinstance(argument, Tensor):
        return argument.to(wider.get(argument.dtype, argument.dtype))
    return wider.get(argument, argument) if isinstance(argument, torch.dtype) else argument
