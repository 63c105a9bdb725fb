"""The functions that every expression may call."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from engine.language.expressions.frame import Frame
from engine.language.expressions.unknowns import UNKNOWN, Size, all_of, any_of, as_size, calculate, equal, ordered
from engine.language.expressions.vocabulary import COMPLEX_DTYPES, FLOAT_DTYPES, INT_DTYPES, Entry, Facts, Function

CONSTANTS: dict[str, tuple[Any, Entry]] = {
    "inf": (math.inf, Entry("number", "Infinity.")),
    "nan": (math.nan, Entry("number", "Not a number.")),
    "pi": (math.pi, Entry("number", "The circle constant.")),
    "FLOATS": (list(FLOAT_DTYPES), Entry("list[dtype]", "Every floating-point dtype.")),
    "INTS": (list(INT_DTYPES), Entry("list[dtype]", "Every integer dtype.")),
    "COMPLEX": (list(COMPLEX_DTYPES), Entry("list[dtype]", "Every complex dtype.")),
}


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        items = arguments[0] if len(arguments) == 1 else arguments
        if any(item is UNKNOWN for item in items):
            return UNKNOWN
        if len(items) == 1 or not any(isinstance(item, Size) for item in items):
            return choose(items)
        low, high, example = (choose(getattr(as_size(i), end) for i in items) for end in ("low", "high", "example"))
        return low if low == high else Size(low, high, example)

    return run


def _fold(operation: Callable[[Any, Any], Any], start: int) -> Callable[[Frame, list[Any]], Any]:
    def run(frame: Frame, items: list[Any]) -> Any:
        if any(isinstance(item, list | str) for item in items):
            raise TypeError("only numbers can be summed or multiplied")
        return functools.reduce(lambda a, b: frame.charge_for(calculate(operation, a, b)), items, start)

    return run


def _abs(number: Any) -> Any:
    if isinstance(number, Size):
        return number if ordered(operator.ge, number, 0) is True else UNKNOWN
    return abs(number)


def _range(frame: Frame, *bounds: Any) -> Any:
    if any(isinstance(bound, Size) for bound in bounds):
        return UNKNOWN
    numbers = range(*bounds)
    frame.spend(max(0, (numbers.stop - numbers.start) // numbers.step))
    return list(numbers)


def _static(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_static, value))
    return value is not UNKNOWN and not isinstance(value, Size | Facts)


def _sorted(items: list[Any]) -> Any:
    return UNKNOWN if any(item is UNKNOWN or isinstance(item, Size) for item in items) else sorted(items)


def _broadcasts(shape: list[Any], target: list[Any]) -> Any:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all_of(any_of([equal(a, 1), equal(a, b)]) for a, b in pairs)


def _of_known(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda number: UNKNOWN if isinstance(number, Size) else convert(number)


def _is_int(value: Any) -> bool:
    return type(value.example if isinstance(value, Size) else value) is int


def _is_float(value: Any) -> bool:
    return type(value.example if isinstance(value, Size) else value) is float


def _bits(dtype: str) -> int:
    return int(match[0]) if (match := re.search(r"\d+", dtype)) else 1


def _factors(frame: Frame, number: Any) -> Any:
    if isinstance(number, Size):
        return UNKNOWN
    found, factor = [], 2
    while factor * factor <= number:
        frame.spend(1)
        if number % factor:
            factor += 1
        else:
            found.append(factor)
            number //= factor
    return [*found, number]


def _zip(*lists: list[Any]) -> list[list[Any]]:
    return [list(row) for row in zip(*lists, strict=False)]


FUNCTIONS = {
    "any": Function(any_of, "bool", "any(items)", "Whether some item is true."),
    "all": Function(all_of, "bool", "all(items)", "Whether every item is true."),
    "len": Function(len, "number", "len(items)", "The length of a list or a string."),
    "min": Function(_extreme(min), "number", "min(items)", "The smallest item, or argument."),
    "max": Function(_extreme(max), "number", "max(items)", "The largest item, or argument."),
    "sum": Function(_fold(operator.add, 0), "number", "sum(items)", "The sum of numbers.", takes_frame=True),
    "prod": Function(_fold(operator.mul, 1), "number", "prod(items)", "The product of numbers.", takes_frame=True),
    "factors": Function(_factors, "list[number]", "factors(n)", "The prime factors, ascending.", takes_frame=True),
    "abs": Function(_abs, "number", "abs(number)", "The magnitude."),
    "int": Function(_of_known(int), "number", "int(number)", "The number without its fraction."),
    "float": Function(_of_known(float), "number", "float(number)", "The number as a float."),
    "range": Function(_range, "list[number]", "range(start, stop, step)", "As Python's, as a list.", takes_frame=True),
    "zip": Function(_zip, "list[any]", "zip(a, b)", "Pairs of items, up to the end of the shorter list."),
    "sorted": Function(_sorted, "list[any]", "sorted(items)", "The items in ascending order."),
    "distinct": Function(
        lambda items: list(dict.fromkeys(items)), "list[any]", "distinct(items)", "The items without duplicates."
    ),
    "static": Function(
        _static, "bool", "static(x)", "Whether a number, or all of a list, is known at export.", takes_unknown=True
    ),
    "largest": Function(
        lambda size: as_size(size).high, "number", "largest(size)", "A size's upper bound, which may be `inf`."
    ),
    "broadcasts": Function(_broadcasts, "bool", "broadcasts(shape, to)", "Whether `shape` can be expanded to `to`."),
    "bits": Function(_bits, "number", "bits(dtype)", "How many bits a dtype has; 1 for bool."),
    "is_int": Function(_is_int, "bool", "is_int(x)", "Whether `x` is a plain integer: `0`, but not `0.0`."),
    "is_float": Function(_is_float, "bool", "is_float(x)", "Whether `x` is a plain float."),
    "is_list": Function(lambda x: isinstance(x, list), "bool", "is_list(x)", "Whether `x` is a list."),
    "is_tensor": Function(
        lambda x: isinstance(x, Facts), "bool", "is_tensor(x)", "Whether `x` is a tensor and not a plain number."
    ),
}
