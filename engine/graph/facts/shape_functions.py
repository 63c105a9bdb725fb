"""The functions of a condition that bring sizes, dims and scale factors into one form."""

from __future__ import annotations

import math
from typing import Any

from engine.language.expressions.frame import Frame
from engine.language.expressions.unknowns import UNKNOWN, Size, Truth
from engine.language.expressions.vocabulary import by_name

_LARGEST_DENOMINATOR = 100


def per_axis(frame: Frame, sizes: list[Any], count: int) -> list[Any]:
    """One size for each of `count` axes. torch takes a list of one size for all of them."""
    frame.spend(max(count, 0))
    return sizes * (count // len(sizes))


def dim_list(frame: Frame, dims: int | list[int] | None, rank: int) -> list[int]:
    """A dim or a list of dims, as a list that counts from the front. None stands for every dim."""
    frame.spend(max(rank, 0))
    return list(range(rank)) if dims is None else [dim % rank for dim in (dims if isinstance(dims, list) else [dims])]


def argmax(numbers: list[Any]) -> Any:
    """The position of the first largest number."""
    is_known = not any(number is UNKNOWN or isinstance(number, Size) for number in numbers)
    return numbers.index(max(numbers)) if is_known else UNKNOWN


def is_plain_fraction(factor: Any) -> Truth:
    """Whether a size times this scale factor, rounded down, can be computed with small integers."""
    return UNKNOWN if isinstance(factor, Size) else as_fraction(factor) is not None


def as_fraction(factor: float) -> tuple[int, int] | None:
    """A numerator and a denominator for which `size * numerator // denominator` is torch's `int(size * factor)`.

    The float product may fall just short of a whole number. So the multiples of the denominator are tried, where that
    shows, and the sizes right after the first few.
    """
    if not math.isfinite(factor):
        return None
    for denominator in range(1, _LARGEST_DENOMINATOR + 1):
        numerator = int(denominator * factor)
        first_sizes = (k * denominator + extra for k in range(1, 9) for extra in (0, 1))
        if numerator == denominator * factor and all(
            int(n * factor) == n * numerator // denominator for n in first_sizes
        ):
            is_exact = all(int(k * denominator * factor) == k * numerator for k in range(1, 200))
            return (numerator, denominator) if is_exact else None
    return None


SHAPE_FUNCTIONS = (
    by_name(per_axis, dim_list, kind="list[number]")
    | by_name(argmax, kind="number")
    | by_name(is_plain_fraction, kind="bool")
)
