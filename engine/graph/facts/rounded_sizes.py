"""Finds the integer arithmetic behind a size that a model computes through floats, such as ceil(n / 4)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_SIZES_TRIED = 1 << 14
_LARGEST_DENOMINATOR = 1 << 12
# By the name of torch's class for the expression.
_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
    "TruncToInt": math.trunc,
}


@dataclass(frozen=True)
class IntegerForm:
    """(size * factor + offset) // divisor"""

    size: Any
    factor: int
    offset: int
    divisor: int


@functools.lru_cache(maxsize=256)
def integer_form(expression: Any) -> IntegerForm | None:
    """None unless the expression rounds a multiple of a size, and a fraction gives what the floats give."""
    rounded = _ROUNDINGS.get(type(expression).__name__)
    if rounded is None or (multiple := _as_multiple(expression.args[0])) is None:
        return None
    size, times, over = multiple
    fraction = Fraction(times / over).limit_denominator(_LARGEST_DENOMINATOR)
    factor, divisor = fraction.as_integer_ratio()
    offset = divisor - 1 if rounded is math.ceil else 0
    tried = range(0 if size.is_nonnegative else -_SIZES_TRIED, _SIZES_TRIED)
    is_exact = factor > 0 and all(rounded(n * times / over) == (n * factor + offset) // divisor for n in tried)
    return IntegerForm(size, factor, offset, divisor) if is_exact else None


def _as_multiple(expression: Any) -> tuple[Any, float, float] | None:
    """An integer size, the number that it is multiplied by, and the number that it is then divided by."""
    over = 1.0
    if type(expression).__name__ in ("IntTrueDiv", "FloatTrueDiv"):
        expression, divisor = expression.args
        if not divisor.is_number or divisor <= 0:
            return None
        over = float(divisor)
    if expression.is_integer:
        return expression, 1.0, over
    times, rest = expression.as_coeff_Mul()
    return (rest.args[0], float(times), over) if type(rest).__name__ == "ToFloat" else None
