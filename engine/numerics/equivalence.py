"""Tests that a rewrite computes what it replaces, by running both on generated inputs.

The rewrite may refine the original: where that gives NaN, any result will do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.errors import LimitError, first_line
from engine.facts.tensors import FLOAT16_MAX, dtype_name, short_dtype
from engine.numerics import thresholds
from engine.numerics.comparison import CachedReruns, Comparison
from engine.numerics.distributions import ORDINARY, Distribution, Operand, draw_operands
from engine.numerics.perturbation import Float16Rounding, Perturbation
from engine.numerics.tolerance import Tolerance

# Takes the operands' values, and how to round on the way, if at all.
Run = Callable[[list[Any], Perturbation | None], list[Any]]
_LISTED_VALUES = 8
# Above this many elements in one tensor, a rewrite is tried on one set of values only.
_LARGE = 1 << 20


class CannotRun(Exception):
    """We have no way to compute this, which says nothing of the rewrite."""


@dataclass(frozen=True)
class Rewrite:
    """The two sides, at one choice of any dynamic sizes."""

    operands: list[Operand]
    original: Run
    replacement: Run
    # The number of elements in its largest tensor.
    elements: int = 0
    # What float16 would make of it without the rewrite, if that is not `original` with rounding.
    unrepaired: Run | None = None
    # Whether complex numbers are involved, for which torch's infinities have no one meaning.
    is_complex: bool = False


@dataclass(frozen=True)
class Mismatch:
    problem: str
    # The kind of values, and the values by the operand's name.
    kind: str
    inputs: dict[str, Tensor] = field(default_factory=dict)
    in_float16: bool = False
    # Whether the rewrite raised, and gave no values at all.
    is_error: bool = False

    @property
    def summary(self) -> str:
        return f"{f'on {self.kind}, ' * bool(self.inputs)}{'in float16, ' * self.in_float16}it gives {self.problem}"

    def __str__(self) -> str:
        shown = ", ".join(f"{name} = {_describe(value)}" for name, value in self.inputs.items())
        return f"{self.summary} ({shown})" if shown else self.summary


def _describe(value: Tensor) -> str:
    form = f"{short_dtype(dtype_name(value.dtype))}[{','.join(map(str, value.shape))}]"
    listed = [f"{number:.4g}" for number in value.flatten()[:_LISTED_VALUES].tolist()]
    return f"{form} [{', '.join(listed + ['...'] * (value.numel() > _LISTED_VALUES))}]"


class EquivalenceCheck:
    def __init__(
        self, precision: str, kinds: Sequence[Distribution] = ORDINARY, seed: int = 0, finds_harm: bool = False
    ) -> None:
        """With `finds_harm`, at fp16, it also asks whether float16 does more harm with the rewrite than without."""
        self._tolerance = Tolerance(precision, reference="the original")
        self._all_kinds, self._seed, self._finds_harm = kinds, seed, finds_harm and precision == "fp16"
        # How many sets of values both sides have been compared on.
        self.compared = 0

    def mismatch(self, variants: Sequence[Rewrite]) -> Mismatch | None:
        """The first variant gets every kind of values, and those at other sizes one kind."""
        generator = torch.Generator().manual_seed(self._seed)
        for position, rewrite in enumerate(variants):
            for kind in self._kinds(rewrite) if position == 0 else self._all_kinds[:1]:
                if found := self.on_values(rewrite, draw_operands(rewrite.operands, kind, generator), kind.name):
                    return found
        return None

    def _kinds(self, rewrite: Rewrite) -> Sequence[Distribution]:
        if not rewrite.operands or (rewrite.elements > _LARGE and not self._finds_harm):
            return self._all_kinds[:1]
        return [kind for kind in self._all_kinds if not (kind.one_operand and rewrite.is_complex)]

    def on_values(self, rewrite: Rewrite, candidates: Iterator[list[Any]], kind: str) -> Mismatch | None:
        """On the first of the candidates that the original accepts."""
        for values in candidates:
            if (want := _attempt(rewrite.original, values)) is None:
                continue
            inputs = {operand.name: value for operand, value in zip(rewrite.operands, values, strict=True)}
            try:
                got = rewrite.replacement(values, None)
            except CannotRun:
                return None
            except LimitError:
                raise
            except Exception as error:
                return Mismatch(f"an error ({first_line(error, 160)})", kind, inputs, is_error=True)
            self.compared += 1
            if problem := self._compare(rewrite, values, got, want).problem:
                return Mismatch(problem, kind, inputs)
            if self._finds_harm and (harm := self._harm(rewrite, values, want)):
                return Mismatch(harm, kind, inputs, in_float16=True)
            return None
        return None

    def _compare(
        self, rewrite: Rewrite, values: list[Any], got: list[Any], want: list[Any], min_snr_db: int | None = None
    ) -> Comparison:
        """With `min_snr_db`, `got` was computed in float16, and its errors are known to be rounding."""

        def perturbed(perturbation: Perturbation) -> dict[int, Any] | None:
            results = _attempt(rewrite.original, [perturbation.stored(value) for value in values], perturbation)
            return None if results is None else dict(enumerate(results))

        wanted = dict(enumerate(want))
        has_infinity = any(value.is_floating_point() and bool(value.isinf().any()) for value in values)
        found = {n: self._refined(own, want[n], has_infinity) for n, own in enumerate(got)}
        reruns = CachedReruns(perturbed, self._tolerance.precision, wanted.copy if min_snr_db else dict)
        return Comparison(found, wanted, self._tolerance, reruns, min_snr_db)

    def _refined(self, got: Any, want: Any, from_infinity: bool) -> Any:
        """`got`, made equal to `want` wherever it need not be."""
        if not (torch.is_tensor(got) and torch.is_tensor(want)) or got.shape != want.shape:
            return got
        if not (want.is_floating_point() or want.is_complex()):
            return got
        got, free = got.to(want.dtype), want.isnan()
        if want.is_complex():
            return torch.where(free | want.isinf(), want, got)
        # Values beyond the format's range are as good as infinite, and what an infinite input spoils need only not
        # be NaN, which would spread.
        limit = FLOAT16_MAX / 2 if self._tolerance.precision == "fp16" else torch.finfo(want.dtype).max / 2
        beyond = want.isinf() | (want.abs() > 2 * limit)
        free |= beyond & (got.abs() >= limit) & (got.sign() == want.sign())
        if from_infinity:
            free |= want.isinf() & ~got.isnan()
        return torch.where(free, want, got)

    def _harm(self, rewrite: Rewrite, values: list[Any], want: list[Any]) -> str | None:
        """What is grossly wrong in float16 with the rewrite, and right in float16 without it."""
        rounding = Float16Rounding()
        values = [rounding.stored(value) for value in values]
        exact, got = _attempt(rewrite.original, values), _attempt(rewrite.replacement, values, rounding)
        if exact is None or got is None:
            return None
        after = self._compare(rewrite, values, got, exact, thresholds.HARMED_BELOW_DB)
        if not after.missed or after.snr_db >= thresholds.HARMED_BELOW_DB or math.isnan(after.snr_db):
            return None
        unrepaired = _attempt(rewrite.unrepaired or rewrite.original, values, rounding)
        if unrepaired is None or self._compare(rewrite, values, unrepaired, exact, thresholds.MIN_SNR_DB).missed:
            return None
        return after.problem


def _attempt(run: Run, values: list[Any], rounding: Perturbation | None = None) -> list[Any] | None:
    """None if it fails, as it does for an index that is out of range."""
    try:
        return run(values, rounding)
    except LimitError:
        raise
    except Exception:
        return None
