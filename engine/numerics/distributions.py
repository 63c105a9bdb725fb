"""The kinds of values that a rewrite is tried on."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import Generator, Tensor

from engine.language.rules.format import Assumptions

_Draw = Callable[[list[int], Generator], Tensor]
_LARGEST_INT32 = 2**31 - 1
# Near the limit of int32, and just beyond what float32, float16's range, int16 and float16's steps can tell apart.
_INTEGER_MAGNITUDES = (2**31 - 4, 2**24 + 4, -(2**24) - 4, 70_000, 2**15 + 4, 2**11 + 4, 4 - 2**31, 0)


def _normal(scale: float) -> _Draw:
    return lambda shape, generator: torch.randn(shape, generator=generator) * scale


def _uniform(low: float, high: float) -> _Draw:
    return lambda shape, generator: torch.rand(shape, generator=generator) * (high - low) + low


def _ties(shape: list[int], generator: Generator) -> Tensor:
    """Multiples of a half, many of them equal or zero, and a first row of zeros."""
    values = torch.randint(-5, 6, shape, generator=generator) * (torch.rand(shape, generator=generator) > 0.25) / 2
    if len(shape) > 1 and math.prod(shape[:-1]) > 1:
        values[(0,) * (len(shape) - 1)] = 0
    return values


def _with_some(special: list[float], whole_row: bool = False) -> _Draw:
    def draw(shape: list[int], generator: Generator) -> Tensor:
        chosen = torch.tensor(special)[torch.randint(len(special), shape, generator=generator)]
        values = torch.where(torch.rand(shape, generator=generator) < 0.3, chosen, _normal(1)(shape, generator))
        if whole_row and len(shape) > 1 and values.numel():
            values[(0,) * (len(shape) - 1)] = special[0]
        return values

    return draw


@dataclass(frozen=True)
class Distribution:
    # As it reads after "on".
    name: str
    floats: _Draw
    # The largest magnitude of integers. Smaller ones are tried where these are no valid indices.
    integers: int
    # Whether one operand alone gets these values, and the others ordinary ones.
    one_operand: bool = False
    # The share of bools that are true.
    true_share: float = 0.5
    # Whether a sum of their products may leave float16's range.
    is_large: bool = False
    is_infinite: bool = False
    # Whether some elements are at or near the numbers that are written in the rewrite.
    has_constants: bool = False

    @property
    def has_large_integers(self) -> bool:
        return self.integers == _LARGEST_INT32 or self.has_constants


BOTH_SIGNS = Distribution("values of both signs", _normal(1.5), 7)
ORDINARY = (
    BOTH_SIGNS,
    Distribution("positive values", _uniform(0.05, 0.95), 3, true_share=0.8),
    Distribution("zeros and ties", _ties, 1, true_share=0.2),
)
AT_LOWERING = (
    *ORDINARY,
    Distribution("values around its constants", _normal(1.5), 7, is_large=True, has_constants=True),
    Distribution("large integers", _normal(1.5), _LARGEST_INT32, is_large=True),
)
ALL_KINDS = (
    *AT_LOWERING,
    Distribution("large values", _normal(300), 1000, is_large=True),
    Distribution("values in the tens", _normal(20), 100, is_large=True),
    Distribution("small values", _normal(0.01), 2),
    Distribution("equal small values", _uniform(0.01, 0.01), 1),
    Distribution("infinities", _with_some([-math.inf, math.inf]), 3, one_operand=True, is_infinite=True),
    Distribution("a mask of -inf", _with_some([-math.inf]), 3, one_operand=True, is_infinite=True),
    Distribution("a row of -inf", _with_some([-math.inf], whole_row=True), 3, one_operand=True, is_infinite=True),
    Distribution("values near float16's limit", _with_some([-60000.0, 60000.0]), 3, one_operand=True, is_large=True),
)


@dataclass(frozen=True)
class Operand:
    name: str
    shape: list[int]
    dtype: torch.dtype
    # Its dims by falling stride, unless they are in the default order.
    dim_order: list[int] | None = None
    # Integers that are known to be valid for it.
    example: Tensor | None = None
    # The names of the arguments that it reaches. None if they are not known.
    arguments: frozenset[str] | None = None


@dataclass(frozen=True)
class ValueSource:
    """Draws values for the operands of one rewrite, within what its rule assumes."""

    operands: list[Operand]
    assumes: Assumptions = field(default_factory=Assumptions)
    constants: Collection[float] = ()
    # The largest finite float of the target.
    limit: float = math.inf
    generator: Generator = field(default_factory=Generator)

    def draw(self, kind: Distribution) -> Iterator[list[Tensor]]:
        """One set of floats, with ever safer integers, since those may have to be valid indices.

        Nothing is drawn if no operand would get values of this kind.
        """
        chosen = [operand for operand in self.operands if self._takes(operand, kind)]
        if self.operands and not chosen:
            return
        if kind.one_operand and chosen:
            chosen = [chosen[int(torch.randint(len(chosen), (), generator=self.generator))]]
        values = [self._values(each, kind if any(each is c for c in chosen) else BOTH_SIGNS) for each in self.operands]
        yield values
        if any(map(_is_integer, self.operands)):
            for bounds in ((-2, 2), None, (0, 2), (1, 3), (0, 1)):
                yield [
                    _integers(operand, bounds, self.generator) if _is_integer(operand) else value
                    for operand, value in zip(self.operands, values, strict=True)
                ]

    def _takes(self, operand: Operand, kind: Distribution) -> bool:
        if kind.has_constants:
            return bool(self._near_constants(operand))
        if kind.has_large_integers:
            return _is_integer(operand)
        if kind.is_infinite:
            return self._may_be_infinite(operand)
        return operand.dtype.is_floating_point or not kind.one_operand

    def _may_be_infinite(self, operand: Operand) -> bool:
        finite = self.assumes.finite
        if isinstance(finite, list):
            finite = operand.arguments is None or not operand.arguments.isdisjoint(finite)
        return operand.dtype.is_floating_point and not finite

    def _largest_integer(self, operand: Operand) -> int:
        return min(torch.iinfo(operand.dtype).max, self.assumes.largest_integer or _LARGEST_INT32)

    def _near_constants(self, operand: Operand) -> list[float]:
        finite = sorted(number for number in self.constants if math.isfinite(number))
        if _is_integer(operand):
            whole = [sign * round(number) + offset for number in finite for sign in (1, -1) for offset in (-1, 0, 1)]
            return [
                n for n in whole if abs(n) <= self._largest_integer(operand) and (n >= 0 or operand.dtype.is_signed)
            ]
        if not operand.dtype.is_floating_point:
            return []
        most = min(self.limit, torch.finfo(operand.dtype).max, self.assumes.largest_float or math.inf)
        near = [factor * number + 0 for number in finite for factor in (1, -1, 0.5, 2) if abs(factor * number) <= most]
        return near + sorted(n for n in self.constants if math.isinf(n) and self._may_be_infinite(operand))

    def _values(self, operand: Operand, kind: Distribution) -> Tensor:
        shape, generator = operand.shape, self.generator
        if kind.has_constants:
            near = torch.tensor(self._near_constants(operand), dtype=torch.float64).to(operand.dtype)
            special = near[torch.randint(len(near), shape, generator=generator)]
            ordinary = self._values(operand, BOTH_SIGNS)
            return _stored(torch.where(torch.rand(shape, generator=generator) < 0.5, special, ordinary), operand)
        if _is_integer(operand):
            most = min(kind.integers, self._largest_integer(operand))
            if kind.has_large_integers:
                values = _large_integers(shape, generator).clamp(-most * operand.dtype.is_signed, most)
                return _stored(values, operand)
            return _integers(operand, (-most, most + 1), generator)
        if operand.dtype == torch.bool:
            return _stored(torch.rand(shape, generator=generator) < kind.true_share, operand)
        parts = [kind.floats(shape, generator) for _ in range(1 + operand.dtype.is_complex)]
        if largest := self.assumes.largest_float:
            parts = [torch.where(part.isinf(), part, part.clamp(-largest, largest)) for part in parts]
        return _stored(torch.complex(*parts) if operand.dtype.is_complex else parts[0], operand)


def _large_integers(shape: list[int], generator: Generator) -> Tensor:
    """The position sets the magnitude, so that operands of one shape are close to each other, or equal."""
    magnitudes = torch.tensor(_INTEGER_MAGNITUDES)[torch.arange(math.prod(shape)) % len(_INTEGER_MAGNITUDES)]
    return magnitudes.view(shape) + torch.randint(-3, 4, shape, generator=generator)


def _is_integer(operand: Operand) -> bool:
    return not (operand.dtype.is_floating_point or operand.dtype.is_complex or operand.dtype == torch.bool)


def _integers(operand: Operand, bounds: tuple[int, int] | None, generator: Generator) -> Tensor:
    """Without `bounds`, the operand's example if it has one."""
    if bounds is None and operand.example is not None and list(operand.example.shape) == operand.shape:
        return _stored(operand.example, operand)
    low, high = bounds or (0, 3)
    low = low if operand.dtype.is_signed else max(low, 0)
    return _stored(torch.randint(low, high, operand.shape, generator=generator), operand)


def _stored(values: Tensor, operand: Operand) -> Tensor:
    if operand.dim_order is None:
        return values.to(operand.dtype)
    return torch.empty_permuted(operand.shape, operand.dim_order, dtype=operand.dtype).copy_(values)
