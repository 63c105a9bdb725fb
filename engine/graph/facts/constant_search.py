"""Finds out whether a value is computed from a constant that holds a certain kind of number."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from engine.graph import ops

# Whether a tensor has an element that stands in some relation to a number.
NumberTest = Callable[[torch.Tensor, float], bool]


def contains(data: torch.Tensor, number: float) -> bool:
    return bool((data == number).any())


def reaches(data: torch.Tensor, magnitude: float) -> bool:
    """Whether a finite float has at least this magnitude."""
    return data.is_floating_point() and bool(((sizes := data.abs()) >= magnitude).logical_and(sizes < math.inf).any())


class ConstantSearch:
    """Follows a value back through some ops, and tests the stored tensors and the floats that are written in the ops.

    It remembers each answer, since every sum of a residual stream would otherwise walk the whole stream.
    """

    def __init__(self, test: NumberTest, number: float, through: Iterable[str]) -> None:
        self._test, self._number = test, number
        self._passing = {op for name in through for op in ops.resolve(name)}
        self._answers: dict[Any, bool] = {}

    def __call__(self, value: Any) -> bool:
        answers, pending = self._answers, [value]
        while value not in answers:
            call = pending[-1].made_by
            sources = call.reads if call and call.target_name in self._passing else []
            if unanswered := [source for source in sources if source not in answers]:
                pending += unanswered
            elif (last := pending.pop()) not in answers:
                answers[last] = any(map(answers.get, sources)) or self._starts_at(last)
        return answers[value]

    def _starts_at(self, value: Any) -> bool:
        if value.made_by is None:
            data = value.stored
            return data is not None and not data.is_meta and self._test(data, self._number)
        written = value.made_by.written.values() if value.made_by.target_name in self._passing else ()
        floats = [number for number in written if isinstance(number, float)]
        return bool(floats) and self._test(torch.tensor(floats, dtype=torch.float64), self._number)
