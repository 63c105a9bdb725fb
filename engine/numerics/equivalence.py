"""Tests that a rewrite computes what it replaces, by running both on generated inputs."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engine.errors import LimitError, first_line
from engine.facts.tensors import dtype_name, short_dtype
from engine.numerics import thresholds
from engine.numerics.comparison import CachedReruns, Comparison
from engine.numerics.distributions import ORDINARY, Distribution, Operand, draw_operands
from engine.numerics.perturbation import Float16Rounding, Perturbation
from engine.numerics.refinement import Run, attempt, refined, with_nans_of
from engine.numerics.tolerance import Tolerance

_LISTED_VALUES = 8
_FLOAT16_STEP = torch.finfo(torch.float16).eps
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
        self, precision: str, kinds: Sequence[Distribution] = ORDINARY, seed: int = 0, harm_on: Container[Any] = ()
    ) -> None:
        """At fp16, on the kinds in `harm_on`, it also asks whether float16 does more harm with the rewrite."""
        self._tolerance = Tolerance(precision, reference="the original")
        self._all_kinds, self._seed, self._harm_on = kinds, seed, harm_on if precision == "fp16" else ()
        # How many sets of values both sides have been compared on.
        self.compared = 0

    def mismatch(self, variants: Sequence[Rewrite]) -> Mismatch | None:
        """The first variant gets every kind of values, and those at other sizes one kind."""
        generator = torch.Generator().manual_seed(self._seed)
        for position, rewrite in enumerate(variants):
            for kind in self._kinds(rewrite) if position == 0 else self._all_kinds[:1]:
                if found := self.on_values(rewrite, draw_operands(rewrite.operands, kind, generator), kind):
                    return found
        return None

    def _kinds(self, rewrite: Rewrite) -> Sequence[Distribution]:
        if not rewrite.operands or (rewrite.elements > _LARGE and not self._harm_on):
            return self._all_kinds[:1]
        return [kind for kind in self._all_kinds if not (kind.one_operand and rewrite.is_complex)]

    def on_values(self, rewrite: Rewrite, candidates: Iterator[list[Any]], kind: Distribution) -> Mismatch | None:
        """On the first of the candidates that the original accepts."""
        for values in candidates:
            if (want := attempt(rewrite.original, values)) is None:
                continue
            inputs = {operand.name: value for operand, value in zip(rewrite.operands, values, strict=True)}
            try:
                got = rewrite.replacement(values, None)
            except CannotRun:
                return None
            except LimitError:
                raise
            except Exception as error:
                return Mismatch(f"an error ({first_line(error, 160)})", kind.name, inputs, is_error=True)
            self.compared += 1
            if kind.is_infinite and rewrite.unrepaired:
                want = with_nans_of(want, attempt(rewrite.unrepaired, values) or want)
            problem = self._compare(rewrite, values, got, want, kind).problem
            # A repair for float16 may give up what float16 could not have computed without it either.
            is_faint = self._tolerance.precision == "fp16" and (kind.is_small or kind.has_zeros)
            if problem and not (is_faint and self._fails_anyway(rewrite, values, kind)):
                return Mismatch(problem, kind.name, inputs)
            if kind in self._harm_on and (harm := self._harm(rewrite, values, kind)):
                return Mismatch(harm, kind.name, inputs, in_float16=True)
            return None
        return None

    def _compare(
        self,
        rewrite: Rewrite,
        values: list[Any],
        got: list[Any],
        want: list[Any],
        kind: Distribution,
        min_snr_db: int | None = None,
    ) -> Comparison:
        """With `min_snr_db`, `got` was computed in float16, and its errors are known to be rounding."""

        def perturbed(perturbation: Perturbation) -> dict[int, Any] | None:
            results = attempt(rewrite.original, [perturbation.stored(value) for value in values], perturbation)
            return None if results is None else dict(enumerate(results))

        precision, wanted = self._tolerance.precision, dict(enumerate(want))
        found = dict(enumerate(refined(got, want, rewrite.original, values, kind, precision, rewrite.is_complex)))
        reruns = CachedReruns(perturbed, precision, wanted.copy if min_snr_db else dict)
        return Comparison(found, wanted, self._tolerance, reruns, min_snr_db)

    def _harm(self, rewrite: Rewrite, values: list[Any], kind: Distribution) -> str | None:
        """What is grossly wrong in float16 with the rewrite, and right in float16 without it."""
        after = self._in_float16(rewrite, rewrite.replacement, values, kind, thresholds.HARMED_BELOW_DB)
        if after is None or not after.missed or not after.snr_db < thresholds.HARMED_BELOW_DB:
            return None
        return None if self._fails_anyway(rewrite, values, kind) else after.problem

    def _fails_anyway(self, rewrite: Rewrite, values: list[Any], kind: Distribution) -> bool:
        """Also true where the rounding of the inputs alone spoils the result, as it does for the cosine of 60,000."""
        unrepaired = rewrite.unrepaired or rewrite.original

        def on_rounded(given: list[Any], rounding: Perturbation | None) -> list[Any]:
            return unrepaired([v * (1 + _FLOAT16_STEP) if v.is_floating_point() else v for v in given], rounding)

        before = self._in_float16(rewrite, on_rounded, values, kind, thresholds.MIN_SNR_DB)
        return before is None or bool(before.missed)

    def _in_float16(
        self, rewrite: Rewrite, run: Run, values: list[Any], kind: Distribution, min_snr_db: int
    ) -> Comparison | None:
        rounding = Float16Rounding()
        values = [rounding.stored(value) for value in values]
        exact, got = attempt(rewrite.original, values), attempt(run, values, rounding)
        return None if exact is None or got is None else self._compare(rewrite, values, got, exact, kind, min_snr_db)
