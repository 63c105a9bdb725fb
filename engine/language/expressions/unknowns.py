"""Three-valued logic, and the sizes that need it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


class Unknown:
    """The answer to a question that depends on a dynamic size or on data."""

    def __repr__(self) -> str:
        return "unknown"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the model runs")


UNKNOWN = Unknown()
Truth = bool | Unknown


@dataclass(frozen=True, eq=False)
class Size:
    """A number known only by its range until run time. Sizes with equal `symbol`s are equal."""

    low: float
    high: float
    example: float
    symbol: Any = None

    def __repr__(self) -> str:
        return f"{self.low:.10g}..{self.high:.10g}"

    def __bool__(self) -> bool:
        raise TypeError("a size is not known until the model runs")


def as_size(number: Any) -> Any:
    return number if isinstance(number, Size | Unknown) else Size(number, number, number, number)


def calculate(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Applies an arithmetic operation, propagating ranges and unknowns."""
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if not isinstance(left, Size) and not isinstance(right, Size):
        return operation(left, right)
    a, b = as_size(left), as_size(right)
    divides = operation in (operator.floordiv, operator.truediv)
    if operation in (operator.mod, operator.pow) or (divides and b.low <= 0 <= b.high):
        return UNKNOWN
    corners = [operation(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = (-math.inf, math.inf) if any(math.isnan(c) for c in corners) else (min(corners), max(corners))
    if operation is operator.mul and min(a.low, b.low) >= 0:  # An unbounded size times 0 is 0, not NaN.
        low, high = a.low * b.low, a.high * b.high if a.high and b.high else 0
    if low == high:
        return low
    symbol = None if a.symbol is None or b.symbol is None else operation(a.symbol, b.symbol)
    return Size(low, high, operation(a.example, b.example), symbol)


def truth(value: Any) -> Truth:
    if value is False or value is True or value is UNKNOWN:
        return value
    return negate(equal(value, 0)) if isinstance(value, Size) else bool(value)


def negate(value: Any) -> Truth:
    known = truth(value)
    return UNKNOWN if known is UNKNOWN else not known


def any_of(values: Iterable[Any]) -> Truth:
    answer: Truth = False
    for value in values:
        known = truth(value)
        if known is True:
            return True
        if known is UNKNOWN:
            answer = UNKNOWN
    return answer


def all_of(values: Iterable[Any]) -> Truth:
    return negate(any_of(map(negate, values)))


def equal(left: Any, right: Any) -> Any:
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all_of(map(equal, left, right))
    if not isinstance(left, Size) and not isinstance(right, Size):
        return left == right
    if not all(isinstance(side, Size | int | float) for side in (left, right)):
        return False
    a, b = as_size(left), as_size(right)
    if a.symbol is not None and a.symbol == b.symbol:
        return True
    return False if a.high < b.low or b.high < a.low else UNKNOWN


def ordered(comparison: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Evaluates <, <=, > or >=. For ranges, the result is unknown unless all four pairs of bounds agree."""
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if not isinstance(left, Size) and not isinstance(right, Size):
        return comparison(left, right)
    if equal(left, right) is True:
        return comparison(0, 0)
    a, b = as_size(left), as_size(right)
    corners = {comparison(x, y) for x in (a.low, a.high) for y in (b.low, b.high)}
    return corners.pop() if len(corners) == 1 else UNKNOWN


def contains(item: Any, container: Any) -> Truth:
    if container is UNKNOWN or item is UNKNOWN:
        return UNKNOWN
    return item in container if isinstance(container, str) else any_of(equal(item, other) for other in container)


def show(value: Any, depth: int = 0) -> str:
    """Formats a value for a rule's reason."""
    if isinstance(value, list):
        if depth > 2:
            return "[...]"
        items = [show(item, depth + 1) for item in value[:12]] + ["..."] * (len(value) > 12)
        return f"[{', '.join(items)}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:1000]
