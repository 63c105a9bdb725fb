"""The kinds of values that a rewrite is tried on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

_Draw = Callable[[list[int], Generator], Tensor]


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
    # Whether their squares, or their differences, may vanish in float16.
    is_small: bool = False
    is_all_equal: bool = False
    has_zeros: bool = False
    is_infinite: bool = False
    is_mask: bool = False
    # With `one_operand`, the names of the operands that may be the one. None for all.
    only: frozenset[str] | None = None


BOTH_SIGNS = Distribution("values of both signs", _normal(1.5), 7)
ORDINARY = (
    BOTH_SIGNS,
    Distribution("positive values", _uniform(0.05, 0.95), 3, true_share=0.8),
    Distribution("zeros and ties", _ties, 1, true_share=0.2, has_zeros=True),
)
EXTREME = (
    Distribution("large values", _normal(300), 1000, is_large=True),
    Distribution("values in the tens", _normal(20), 100, is_large=True),
    Distribution("small values", _normal(0.01), 2, is_small=True),
    Distribution("equal small values", _uniform(0.01, 0.01), 1, is_small=True, is_all_equal=True),
    Distribution("infinities", _with_some([-math.inf, math.inf]), 3, one_operand=True, is_infinite=True),
    Distribution("a mask of -inf", _with_some([-math.inf]), 3, one_operand=True, is_infinite=True, is_mask=True),
    Distribution(
        "a row of -inf", _with_some([-math.inf], whole_row=True), 3, one_operand=True, is_infinite=True, is_mask=True
    ),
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


def draw_operands(operands: list[Operand], kind: Distribution, generator: Generator) -> Iterator[list[Tensor]]:
    """One set of floats, with ever safer integers, since those may have to be valid indices."""
    floats = [n for n, operand in enumerate(operands) if operand.dtype.is_floating_point]
    floats = [n for n in floats if kind.only is None or operands[n].name in kind.only]
    special = floats[int(torch.randint(len(floats), (), generator=generator))] if floats else None
    kinds = [BOTH_SIGNS if kind.one_operand and n != special else kind for n in range(len(operands))]
    values = [_draw(operand, own, generator) for operand, own in zip(operands, kinds, strict=True)]
    yield values
    if any(map(_is_integer, operands)):
        for bounds in ((-2, 2), None, (0, 2), (1, 3), (0, 1)):
            yield [
                _integers(operand, bounds, generator) if _is_integer(operand) else value
                for operand, value in zip(operands, values, strict=True)
            ]


def _is_integer(operand: Operand) -> bool:
    return not (operand.dtype.is_floating_point or operand.dtype.is_complex or operand.dtype == torch.bool)


def _draw(operand: Operand, kind: Distribution, generator: Generator) -> Tensor:
    if _is_integer(operand):
        most = min(kind.integers, torch.iinfo(operand.dtype).max)
        return _integers(operand, (-most, most + 1), generator)
    if operand.dtype == torch.bool:
        return _stored(torch.rand(operand.shape, generator=generator) < kind.true_share, operand)
    parts = [kind.floats(operand.shape, generator) for _ in range(1 + operand.dtype.is_complex)]
    return _stored(torch.complex(*parts) if operand.dtype.is_complex else parts[0], operand)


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
