"""What the operators of an expression do at evaluation."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from engine import limits
from engine.language.expressions.frame import Frame, OutOfSteps
from engine.language.expressions.unknowns import UNKNOWN, Size, calculate, contains, equal, negate, ordered
from engine.language.expressions.vocabulary import Facts

ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


def _differ(left: Any, right: Any) -> Any:
    same = equal(left, right)
    # Inside `convert:`, comparing tensors gives a tensor.
    return left != right if isinstance(same, Facts) else negate(same)


def _identical(left: Any, right: Any) -> Any:
    return UNKNOWN if left is UNKNOWN else left is right


COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: equal,
    ast.NotEq: _differ,
    ast.Lt: functools.partial(ordered, operator.lt),
    ast.LtE: functools.partial(ordered, operator.le),
    ast.Gt: functools.partial(ordered, operator.gt),
    ast.GtE: functools.partial(ordered, operator.ge),
    ast.In: contains,
    ast.NotIn: lambda item, container: negate(contains(item, container)),
    ast.Is: _identical,
    ast.IsNot: lambda left, right: negate(_identical(left, right)),
}


def arithmetic(frame: Frame, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Applies an operator. A result that would be too large is rejected before it is built."""
    if operation is operator.mul:
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, list | str) and isinstance(count, int):
                frame.spend(max(count, 0) * max(len(repeated), 1))
    elif operation is operator.pow and isinstance(left, int) and isinstance(right, int):
        if abs(left) > 1 and right > limits.INTEGER_BITS:
            raise OutOfSteps(f"a number has more than {limits.INTEGER_BITS} bits")
    elif operation is operator.mod and isinstance(left, str):
        raise TypeError("% does not format text here")
    return frame.charge_for(calculate(operation, left, right))


def subscript(items: Any, index: Any) -> Any:
    parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    if items is UNKNOWN or any(part is UNKNOWN or isinstance(part, Size) for part in parts):
        return UNKNOWN
    if not isinstance(items, list | str):
        raise TypeError(f"{items} is not a list")
    return items[index]
