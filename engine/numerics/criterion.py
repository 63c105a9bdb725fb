"""The one criterion that decides whether a rewrite's results are right.

The reference is the original in float64, and all results are clamped to the target's range. An element may be off by a
fixed multiple of three things together: the original's own error, how far one rounding step in the inputs of its ops
moves the reference, and one step of the result. Only an undefined element is exempt.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.errors import LimitError
from engine.numerics import thresholds
from engine.numerics.perturbation import Float64, Perturbation

# Takes the operands' values, and how to round on the way, if at all.
Run = Callable[[list[Any], Perturbation | None], list[Any]]
_INT32_LIMIT = 2.0**31
# The share of a step that is only enough to break a tie.
_TIE_BREAK = 2.0**-12
# Inputs of up to this size keep an exponential within float64.
_SMALL = 16


def attempt(run: Run, values: list[Any], rounding: Perturbation | None = None) -> list[Any] | None:
    """None if it fails, as it does for an index that is out of range."""
    try:
        return run(values, rounding)
    except LimitError:
        raise
    except Exception:
        return None


@dataclass(frozen=True)
class Criterion:
    # The largest float of the target, and the relative size of a rounding step.
    limit: float
    step: float
    # The magnitude from which the rule declares that it clamps a result.
    clamps_from: float | None = None
    # Whether the rule declares that every element has the rounding step of the largest.
    rounds_at_peak: bool = False

    def problem(self, got: list[Any], own: list[Any], original: Run, values: list[Any]) -> str | None:
        """Describes the worst element that is wrong. `own` is what the original gives without the rewrite."""
        for result, wanted in zip(got, own, strict=True):
            if result.shape != wanted.shape:
                return f"shape {list(result.shape)} where the original has {list(wanted.shape)}"
        results = [_Result(self, result, wanted) for result, wanted in zip(got, own, strict=True)]
        # Each term only adds to what is allowed, so the next is computed only while an element is still wrong.
        if not any(result.is_wrong for result in results):
            return None

        def in_float64(given: list[Any], step: float = 0.0, direction: int = 0) -> list[Any]:
            """Where that cannot be run, the original's own results stand in, which allows less."""
            rounding = Float64(step, direction)
            found = attempt(original, [rounding.stored(value) for value in given], rounding) or own
            return [a if a.shape == b.shape else b for a, b in zip(found, own, strict=True)]

        for result, reference in zip(results, in_float64(values), strict=True):
            result.set_reference(reference)
        if any(result.is_wrong_at_infinity for result in results):
            for result, reference in zip(results, in_float64(list(map(_shrunk, values))), strict=True):
                result.exempt_overflow(reference)
        for direction in range(thresholds.REWRITE_DIRECTIONS):
            if not any(result.is_wrong for result in results):
                break
            # A jump right at the input, as `round` has at 0.5, shows in both runs, and so excuses nothing.
            near, far = (in_float64(values, share * self.step, direction) for share in (_TIE_BREAK, 1))
            for result, start, end in zip(results, near, far, strict=True):
                result.add_movement(start, end)
        return next((result.describe() for result in results if result.is_wrong), None)


class _Result:
    """One result of the rewrite, and what is known so far of the error that its elements may have."""

    def __init__(self, criterion: Criterion, got: Tensor, own: Tensor) -> None:
        self._criterion, self._is_discrete = criterion, not (own.is_floating_point() or own.is_complex())
        self._got, self._own = _numbers(got.to(own.dtype) if own.is_complex() else got), _numbers(own)
        self._movement: Tensor | float = 0.0
        self._reference = self._own
        self._wrong = torch.zeros((), dtype=torch.bool)
        if not torch.equal(self._got.to(self._own.dtype), self._own):
            self.set_reference(own)

    @property
    def is_wrong(self) -> bool:
        return bool(self._wrong.any())

    @property
    def is_wrong_at_infinity(self) -> bool:
        return bool((self._wrong & self._reference.isinf()).any())

    def set_reference(self, reference: Tensor) -> None:
        self._reference = exact = _numbers(reference)
        self._error = self._distance(self._got, exact)
        self._allowed = self._distance(self._own, exact)
        # Core ML's integers have 32 bits.
        undefined = exact.abs() >= _INT32_LIMIT if self._is_discrete else exact.isnan()
        if not self._is_discrete:
            size = exact.abs().nan_to_num(0, 0).max() if self._criterion.rounds_at_peak else exact.abs()
            self._allowed += self._criterion.step * size.clamp(thresholds.FINEST_STEP_AT, self._criterion.limit)
        if self._criterion.clamps_from:
            undefined |= (exact.abs() >= self._criterion.clamps_from) & (self._got.sign() == exact.sign())
        self._wrong = ~undefined
        self._judge()

    def exempt_overflow(self, on_smaller_inputs: Tensor) -> None:
        """An infinity that smaller inputs do not give is float64's own overflow, and so no reference."""
        self._wrong &= ~(self._reference.isinf() & _numbers(on_smaller_inputs).isfinite())

    def add_movement(self, start: Tensor, end: Tensor) -> None:
        moved = self._distance(_numbers(end), _numbers(start)).nan_to_num(0, 0, 0)
        self._movement = moved.clamp(min=self._movement)
        self._judge()

    def describe(self) -> str:
        worst = int(self._error.masked_fill(~self._wrong, 0).argmax())
        got, wanted = (float(values.flatten()[worst]) for values in (self._got, self._reference))
        digits = 10 if self._is_discrete else 7
        return f"{got:.{digits}g} where the original has {wanted:.{digits}g}"

    def _judge(self) -> None:
        self._wrong &= self._error > thresholds.REWRITE_MULTIPLE * (self._allowed + self._movement)

    def _distance(self, first: Tensor, second: Tensor) -> Tensor:
        limit = math.inf if self._is_discrete else self._criterion.limit
        return (first.clamp(-limit, limit) - second.clamp(-limit, limit)).abs().nan_to_num(math.inf, math.inf)


def _shrunk(value: Tensor) -> Tensor:
    if value.is_complex() or not value.numel():
        return value
    peak = float(value.double().abs().nan_to_num(0, 0, 0).max())
    return (value.double() * (_SMALL / peak)).to(value.dtype) if peak > _SMALL else value


def _numbers(value: Tensor) -> Tensor:
    real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return real if real.dtype == torch.float32 else real.double()
