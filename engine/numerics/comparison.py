"""Compares results with their reference. `verify`, pass validation and the float16 measurement all use this.

An error is accepted if rounding explains it: the reference is run again with exaggerated rounding, and each element may
be off by about as much as that changes it. At float16, the signal-to-noise ratio must also be high enough. Ties
must be few: a result in which rounding decides many elements is wrong, however well that explains each of them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from engine.numerics import thresholds
from engine.numerics.perturbation import Perturbation, perturbations
from engine.numerics.statistics import are_few, as_rows, distance
from engine.numerics.tolerance import Difference, ElementErrors, Tolerance, plain_difference

# The results of one run, by any key.
Results = Mapping[Any, Any]
# A result with fewer elements than this always gets all perturbed runs.
_MANY_ELEMENTS = 64


class Reruns(Protocol):
    """Further runs, which a comparison asks for only when an error is not negligible."""

    def perturbed(self, strong: bool = False) -> Iterator[Results]:
        """Yields the reference's results under each perturbation in turn."""

    def unrounded(self) -> Results:
        """Runs the program under test without rounding to float16. Returns no results if that is not possible."""


class CachedReruns:
    """Reruns of a stateless reference. Each is computed once, and can serve many comparisons."""

    def __init__(
        self, run: Callable[[Perturbation], Results | None], precision: str, unrounded: Callable[[], Results] = dict
    ) -> None:
        """`run` returns None if the perturbed values make the reference fail."""
        self._run, self._precision, self.unrounded = run, precision, unrounded
        self._results: dict[int, Results | None] = {}

    def perturbed(self, strong: bool = False) -> Iterator[Results]:
        for perturbation in perturbations(self._precision, strong):
            if perturbation.number not in self._results:
                self._results[perturbation.number] = self._run(perturbation)
            if results := self._results[perturbation.number]:
                yield results

    def precomputed(self) -> CachedReruns:
        """Computes every run now, because the reference is about to change."""
        for strong in (False, True):
            list(self.perturbed(strong))
        return self


class ErrorBound:
    """The error allowed for each element of one result, based on the perturbed runs so far."""

    def __init__(self, errors: ElementErrors) -> None:
        self.errors, self.runs = errors, 0
        self._farthest, self._squares = torch.zeros_like(errors.error), torch.zeros_like(errors.error)
        # For each element, how many perturbed runs came close to the result under test, and how many to the reference.
        self._agreeing = torch.zeros_like(errors.error, dtype=torch.uint8)
        self._staying = torch.zeros_like(self._agreeing)
        # A bit for each perturbed run that was nearer to the result under test than to the reference.
        self._sides = torch.zeros_like(errors.error, dtype=torch.int32)
        self.allowed = errors.negligible

    def add(self, perturbed: Any) -> None:
        errors, perturbed = self.errors, torch.as_tensor(perturbed)
        if perturbed.shape != errors.want.shape:
            return
        moved, from_result = distance(perturbed, errors.want).nan_to_num(0, 0), distance(perturbed, errors.got)
        self._sides.add_(from_result < moved, alpha=1 << self.runs)
        self.runs += 1
        self._farthest = torch.maximum(self._farthest, moved)
        self._squares += moved.square()
        near = thresholds.SAME_SIDE_OF_TIE * errors.error.nan_to_num(0, 0)
        self._agreeing += from_result <= near
        self._staying += moved <= near
        if errors.discrete:
            self.allowed = thresholds.INDEX_SLACK * self._farthest
        else:
            pooled = errors.scales.pooled(self._squares / self.runs)
            self.allowed = errors.negligible + thresholds.FLOAT_SLACK * torch.maximum(self._farthest, pooled)

    @property
    def is_met(self) -> bool:
        return bool((self.errors.error <= self.allowed).all())

    @property
    def clearly_exceeded(self) -> bool:
        """Whether further runs cannot change the answer."""
        error = self.errors.error
        if error.isinf().any():
            return True
        enough = error.numel() >= _MANY_ELEMENTS and self.runs >= thresholds.RUNS_BEFORE_GIVING_UP
        return enough and float((error > 2 * self.allowed).double().mean()) > thresholds.CLEARLY_WRONG_SHARE

    @property
    def ties(self) -> Tensor:
        """The elements that differ only because the reference is close to a threshold or a tie."""
        if self.errors.discrete:
            return (self.errors.error > 0) & (self.errors.error <= self.allowed)
        # At a jump the runs end on one side or the other. Under plain rounding they spread, and meet either by chance.
        on_a_side = self._agreeing + self._staying >= thresholds.RUNS_AT_A_TIE * self.runs
        return (self._agreeing >= 2) & (self._staying >= 1) & on_a_side & (self.errors.error > self.errors.tolerable)

    def has_few_ties(self, share: float) -> bool:
        """Whether the ties are within `share` of the result, or all come from one or two flips."""
        ties = self.ties
        if are_few(int(ties.sum()), ties.numel(), share):
            return True
        # The elements that one flip changes, such as the row that an index picks, change sides in the same runs.
        sides = self._sides[ties]
        flips = len(sides[sides != 0].unique()) + int((sides == 0).sum())
        return self.runs >= len(thresholds.GAINS) and flips <= thresholds.FEW_FLIPS

    @property
    def snr_db(self) -> float:
        """The signal-to-noise ratio, ignoring ties and the rounding of the result's storage format."""
        if self.errors.discrete or self._is_zero:
            return math.inf
        beyond = (self.errors.error - self.errors.storage).clamp(min=0)
        return self.errors.scales.decibels(beyond.masked_fill(self.ties, 0))

    @property
    def _is_zero(self) -> bool:
        """Whether the reference has cancelled to zero, and holds only float32's own rounding. That is no signal."""
        return float(self.errors.scales.size.max()) < thresholds.CANCELLED_TO_ZERO * float(self._farthest.median())


class Comparison:
    """Compares each result in `got` with the one under the same key in `want`."""

    def __init__(
        self,
        got: Results,
        want: Results,
        tolerance: Tolerance,
        reruns: Reruns,
        min_snr_db: float | None = None,
        generated: bool = False,
        quantized: bool = False,
        tie_share: float = thresholds.TIE_SHARE,
    ) -> None:
        """min_snr_db: the signal-to-noise ratio that each float result must reach.
        generated: the inputs are not the user's, so an explicit tolerance is extended by what rounding explains.
        quantized: the reference has unquantized weights, so only the signal-to-noise ratio is checked.
        tie_share: the share of a result's elements that may differ at ties.
        """
        self._want, self._tolerance, self._reruns = want, tolerance, reruns
        self._min_snr_db, self._generated, self._quantized = min_snr_db, generated, quantized
        self._tie_share = tie_share
        decided = {key: plain_difference(value, want[key], tolerance.reference) for key, value in got.items()}
        self._bounds = {
            key: ErrorBound(ElementErrors(got[key], want[key], tolerance)) for key in got if not decided[key]
        }
        self._add_perturbed_runs()
        self.differences = {key: known or self._difference(key) for key, known in decided.items()}
        self.missed = [key for key, difference in self.differences.items() if not difference.passed]

    @property
    def problem(self) -> str | None:
        """Describes the first mismatch, if there is one."""
        return self.differences[self.missed[0]].problem if self.missed else None

    @property
    def snr_db(self) -> float:
        """The signal-to-noise ratio of the worst float result, which is what `min_snr_db` limits."""
        return min((bound.snr_db for bound in self._bounds.values()), default=math.inf)

    @cached_property
    def only_float16(self) -> bool:
        """Whether there are mismatches, and all of them disappear without rounding to float16."""
        return bool(self.missed) and all(map(self._is_right_unrounded, self.missed))

    def _uses_reruns(self, errors: ElementErrors) -> bool:
        return errors.discrete or (self._generated if self._tolerance.explicit else not self._quantized)

    def _add_perturbed_runs(self) -> None:
        """Adds perturbed runs for as long as one may still change a verdict."""
        keys = [key for key, bound in self._bounds.items() if self._uses_reruns(bound.errors)]
        self._add_runs(keys, self._reruns.perturbed())
        self._add_runs([key for key in keys if self._bounds[key].errors.discrete], self._reruns.perturbed(strong=True))

    def _add_runs(self, keys: list[Any], runs: Iterator[Results]) -> None:
        while keys := [key for key in keys if not (self._is_accepted(key) or self._bounds[key].clearly_exceeded)]:
            if (results := next(runs, None)) is None:
                return
            for key in keys:
                self._bounds[key].add(results[key])

    def _is_accepted(self, key: Any) -> bool:
        bound = self._bounds[key]
        # A first perturbed run explains most results, and is cheaper than an unrounded run and then one.
        is_met = bound.is_met or (bound.runs > 0 and self._is_rounding(key))
        return is_met and self._meets_snr(bound) and bound.has_few_ties(self._tie_share)

    def _meets_snr(self, bound: ErrorBound) -> bool:
        return self._min_snr_db is None or bound.snr_db >= self._min_snr_db

    def _is_rounding(self, key: Any) -> bool:
        """The converted ops round more often than the reference's, so a larger error may still be rounding alone."""
        bound = self._bounds[key]
        if bound.errors.discrete or self._tolerance.explicit:
            return False
        within = bool((bound.errors.error <= bound.allowed + bound.errors.tolerable).all())
        return within and self._is_right_unrounded(key)

    def _difference(self, key: Any) -> Difference:
        bound = self._bounds[key]
        errors, allowed = bound.errors, bound.allowed
        if self._tolerance.explicit and not errors.discrete:
            return errors.within(torch.maximum(errors.asked, allowed) if self._generated else errors.asked)
        if self._quantized and not errors.discrete:
            allowed = torch.full_like(errors.error, float(errors.error.nan_to_num(0, 0).max()))
        elif not (errors.discrete or bound.is_met) and self._is_right_unrounded(key):
            allowed = allowed + errors.tolerable
        difference = dataclasses.replace(errors.within(allowed), near_ties=int(bound.ties.sum()))
        if difference.passed and not bound.has_few_ties(self._tie_share):
            worst = errors.within(errors.negligible)
            count = f"{difference.near_ties:,} of {errors.error.numel():,} elements differ"
            return dataclasses.replace(worst, problem=f"{worst.problem}, and {count}, which is too many for ties")
        if difference.passed and not self._meets_snr(bound):
            worst = errors.within(errors.negligible)
            problem = f"{worst.problem}, and the signal is less than {self._min_snr_db} dB above the noise"
            return dataclasses.replace(worst, passed=False, problem=problem)
        return difference

    def _is_right_unrounded(self, key: Any) -> bool:
        if self._tolerance.precision != "fp16" or key not in self._unrounded:
            return False
        got, want, bound = self._unrounded[key], self._want[key], self._bounds.get(key)
        if decided := plain_difference(got, want, self._tolerance.reference):
            return decided.passed
        errors = ElementErrors(got, want, self._tolerance, bound.errors.scales if bound else None)
        if self._quantized and not (errors.discrete or self._tolerance.explicit):
            return ErrorBound(errors).snr_db >= thresholds.MIN_SNR_DB
        if bound and not bound.has_few_ties(self._tie_share):
            remaining = bound.ties & (errors.error > errors.tolerable)
            if not are_few(int(remaining.sum()), remaining.numel(), self._tie_share):
                return False
        allowed = bound.allowed if bound else errors.negligible
        return bool((errors.error <= (allowed if self._uses_reruns(errors) else errors.asked)).all())

    @cached_property
    def _unrounded(self) -> Results:
        return self._reruns.unrounded()


def is_all_nan(value: Any) -> bool:
    """Whether the value is all NaN. NaN equals NaN here, so comparing with it checks nothing."""
    if isinstance(value, Tensor):
        return value.numel() > 0 and bool(as_rows(value).isnan().all())
    return isinstance(value, float) and math.isnan(value)
